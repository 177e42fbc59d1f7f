// Elements from data. Strings become text nodes, so nothing that a user wrote can become markup.

export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** An element that draws its own children from `data`, and keeps its state over a `patch`. */
export class Widget extends HTMLElement {
  connectedCallback() {
    this.draw();
  }
}

/** Make the children of `parent` like `content`, keeping the elements that are there already. */
export function patch(parent, content) {
  const fresh = nodesOf(content);
  const keys = new Set(fresh.map(keyOf));
  let old = parent.firstChild;
  for (const node of fresh) {
    while (old && keyOf(old) !== undefined && !keys.has(keyOf(old))) old = removeAndAdvance(old);
    if (old?.nodeName === node.nodeName && keyOf(old) === keyOf(node)) {
      update(old, node);
      old = old.nextSibling;
    } else {
      if (old && keyOf(old) === undefined && keyOf(node) === undefined) old = removeAndAdvance(old);
      parent.insertBefore(node, old);
    }
  }
  while (old) old = removeAndAdvance(old);
}

const keyOf = (node) => node.dataset?.key;

function removeAndAdvance(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function nodesOf(content) {
  return [content]
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));
}

function fill(element, attributes, children) {
  element.assigned = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "data" || name.startsWith("on")) element[name] = element.assigned[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of nodesOf(children)) element.append(child);
  return element;
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // The reader opens and closes a <details>.
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value;
    else if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name in old.assigned) old[name] = null;
  Object.assign(old, fresh.assigned, { assigned: fresh.assigned });
  if (old instanceof Widget) old.draw();
  else patch(old, [...fresh.childNodes]);
}
