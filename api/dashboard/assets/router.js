// The current route. It is all in the URL's fragment, so a link can be shared.

export function currentRoute() {
  const [, place, search] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  const [section, id] = place.split("/").map(decoded);
  return { place, section, id, query: Object.fromEntries(new URLSearchParams(search)) };
}

/** Blank values are left out of the query. */
export function href(section, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${section}${search.size ? `?${search}` : ""}`;
}

export const requestHref = (id) => href(`requests/${encodeURIComponent(id)}`);
export const batchHref = (id) => href(`batches/${encodeURIComponent(id)}`);

export function go(target) {
  location.hash = target;
}

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
