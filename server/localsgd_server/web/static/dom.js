// All content reaches the page through these, as text nodes. Nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, { style, dataset, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  Object.assign(node.style, style);
  Object.assign(node.dataset, dataset);
  node.append(...children);
  return node;
}

/** Touch the node only on a change, so that a selection in it survives. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Set one of the coordinator's messages, in which backticks mark a setting or a command. */
export function setProse(node, text) {
  const parts = text.split(/`([^`]+)`/);
  if (node.textContent !== parts.join("")) node.replaceChildren(...parts.map((part, i) => (i % 2 ? element("code", {}, part) : part)));
  return node;
}

/** Show the node with this message, or hide it if there is none. */
export function showText(node, text) {
  setProse(node, text ?? "");
  node.hidden = !text;
}

/** Look up a name that a client chose, which may well be "constructor". */
export const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);
