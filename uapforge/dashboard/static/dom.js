// Builds and updates elements. Strings only ever become text nodes, so no name or tag can be markup.

const SVG = "http://www.w3.org/2000/svg";

function nodesOf(children) {
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  return shown.map((child) => (child instanceof Node ? child : new Text(child)));
}

function built(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodesOf(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) => built(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) => built(document.createElementNS(SVG, tag), attributes, children);

/** Replaces the children. */
export function fill(element, ...children) {
  element.replaceChildren(...nodesOf(children));
  return element;
}

const keyOf = (node) => node.dataset?.key;

/**
 * Makes the children look like these new ones, and touches only what differs: focus, a selection and a click under
 * way all survive. Siblings are matched by `data-key`, or else in order. An element with `data-stateful` is left as it is.
 */
export function update(parent, ...children) {
  const wanted = nodesOf(children);
  const keys = new Set(wanted.map(keyOf));
  for (const child of [...parent.children]) if (keyOf(child) && !keys.has(keyOf(child))) child.remove();
  const keyed = new Map([...parent.children].map((child) => [keyOf(child), child]));
  let cursor = parent.firstChild;
  for (const next of wanted) {
    const candidate = keyOf(next) ? keyed.get(keyOf(next)) : cursor && !keyOf(cursor) && cursor;
    const old = candidate?.nodeName === next.nodeName && candidate;
    if (old && old === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(old || next, cursor);
    if (old) copy(next, old);
  }
  while (cursor) {
    const stale = cursor;
    cursor = cursor.nextSibling;
    stale.remove();
  }
}

function copy(next, old) {
  if (old instanceof Text) {
    if (old.data !== next.data) old.data = next.data;
  } else if (!("stateful" in old.dataset)) {
    for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    if (old.type === "checkbox") old.checked = next.checked;
    update(old, ...next.childNodes);
  }
}
