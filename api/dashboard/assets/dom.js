// Describe the page with `h`, and `patch` changes only what differs. So a refresh leaves focus,
// selection and typing alone. A string always becomes a text node: nothing here parses markup.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

/** `selector` is a tag with any classes, as in "td.number". `key` names a node across patches. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const props = isProps(children[0]) ? { ...children.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return new Description(tag, props, children);
}

export function patch(parent, ...children) {
  const wanted = identify(children);
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const identity = described.get(node)?.identity;
    if (wanted.has(identity)) kept.set(identity, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [identity, child] of wanted) {
    const node = kept.get(identity) ?? create(child, parent);
    update(node, child);
    described.set(node, { identity, props: child.props });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

class Description {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

const isProps = (value) => value?.constructor === Object;
const isAbsent = (value) => value == null || value === false;

/** A child without a key is matched by its index, which an absent sibling does not shift. */
function identify(children, path = "", found = new Map()) {
  children.forEach((child, index) => {
    const place = `${path}.${index}`;
    if (Array.isArray(child)) identify(child, place, found);
    else if (child instanceof Description) {
      found.set(`${child.tag} ${child.props.key == null ? place : `=${child.props.key}`}`, child);
    } else if (!isAbsent(child) && child !== "") found.set(place, String(child));
  });
  return found;
}

function create(child, parent) {
  if (typeof child === "string") return document.createTextNode("");
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, child) {
  if (typeof child === "string") return setText(node, child);
  const before = described.get(node)?.props ?? {};
  for (const name of Object.keys({ ...before, ...child.props })) {
    if (name !== "key" && before[name] !== child.props[name]) set(node, name, child.props[name]);
  }
  patch(node, ...child.children);
}

function setText(node, text) {
  // Appending keeps a selection in a growing answer.
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function set(node, name, value) {
  if (name.startsWith("on")) node[name] = value ?? null;
  else if (name === "style") setStyle(node, value);
  else if (isAbsent(value)) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}

// The Content-Security-Policy forbids the `style` attribute, and allows this.
function setStyle(node, style = {}) {
  for (const name of [...node.style]) if (!(name in style)) node.style.removeProperty(name);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
}
