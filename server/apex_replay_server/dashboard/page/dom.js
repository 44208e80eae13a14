// Builds elements. Strings become text nodes, so a user's names are never read as markup.

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const find = (selector) => document.querySelector(selector);

// What has not changed is left alone, so that it keeps its focus and its selection.
export function show(selector, ...children) {
  const element = find(selector);
  const next = element.cloneNode();
  next.append(...children);
  next.normalize();
  if (!next.isEqualNode(element)) element.replaceChildren(...next.childNodes);
}

export function bar(share, tone = "") {
  const full = html("i");
  full.style.width = `${100 * Math.min(share || 0, 1)}%`;
  return html("div", { class: `bar ${tone}` }, full);
}

// A browser may forbid storage. What would go there then lasts until the page is loaded again.
export function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
