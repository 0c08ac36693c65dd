// One remembered string. Where a browser has storage turned off, it lasts until a reload.

export function remembered(area, name) {
  const key = `queue-service.${name}`;
  let value = attempt(() => window[area].getItem(key));
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt(() => (next ? window[area].setItem(key, next) : window[area].removeItem(key)));
    },
  };
}

function attempt(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
