// Builds elements, and updates the page without disturbing what the reader has selected.

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
export function element(tag, attributes = {}, ...children) {
  const isDrawn = ["path", "rect"].includes(tag);
  const made = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/** @param {Node | string} node */
const keyOf = (node) => (node instanceof HTMLElement ? node.dataset.key : undefined);

/**
 * Puts each child that has a `data-key` at its place, so that one item's text never lands in another.
 * @param {Element} parent
 * @param {(Node | string)[]} children
 */
function alignByKey(parent, children) {
  const keys = new Set(children.map(keyOf));
  [...parent.children].filter((old) => keyOf(old) && !keys.has(keyOf(old))).forEach((old) => old.remove());
  children.forEach((child, index) => {
    if (typeof child === "string" || !keyOf(child) || keyOf(parent.childNodes[index]) === keyOf(child)) return;
    const same = [...parent.children].slice(index).find((old) => keyOf(old) === keyOf(child));
    parent.insertBefore(same ?? child.cloneNode(true), parent.childNodes[index] ?? null);
  });
}

/**
 * Gives `parent` these children, and touches only what differs. Selected text stays as it is.
 * @param {Element} parent
 * @param {(Node | string)[]} children
 */
export function update(parent, children) {
  alignByKey(parent, children);
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const [before, after] = [old[index], typeof child === "string" ? new Text(child) : child];
    if (!before) parent.append(after);
    else if (before.isEqualNode(after)) return;
    else if (before instanceof Element && after instanceof Element && before.cloneNode().isEqualNode(after.cloneNode())) {
      update(before, [...after.childNodes]);
    } else if (!isSelected(before)) before.replaceWith(after);
  });
  old.slice(children.length).filter((node) => !isSelected(node)).forEach((node) => node.remove());
}

/**
 * A time of day, with the date if that is not today.
 * @param {number} seconds Since 1970.
 */
export function clock(seconds) {
  const date = new Date(seconds * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}
