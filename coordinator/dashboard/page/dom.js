// Builds elements. A string always becomes a text node or an attribute's value, never markup.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number>} attributes
 * @param {...Child} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} id */
export const getElement = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Updates `parent` to match `children`, reusing its nodes to preserve focus and selection.
 * Event listeners of `children` are not copied to reused nodes.
 * @param {Element} parent
 * @param {...Child} children
 */
export function patch(parent, ...children) {
  const newNodes = [...h('div', {}, ...children).childNodes];
  while (parent.childNodes.length > newNodes.length) parent.lastChild?.remove();
  newNodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (old) patchNode(old, node);
    else parent.append(node);
  });
}

/**
 * @param {ChildNode} old
 * @param {ChildNode} node
 */
function patchNode(old, node) {
  if (old.isEqualNode(node)) return;
  if (!(old instanceof Element && node instanceof Element) || old.tagName !== node.tagName) {
    return old.replaceWith(node);
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  patch(old, ...node.childNodes);
}

/**
 * @param {string} label
 * @param {() => unknown} onClick
 */
export function makeButton(label, onClick, style = '') {
  const element = h('button', { type: 'button', class: style }, label);
  element.addEventListener('click', onClick);
  return element;
}

/**
 * Isolates user-supplied `text`, so that its direction cannot reorder the text around it.
 * @param {string} text
 */
export const makeLiteral = (text) => h('bdi', {}, text);

/** @param {...Child} text */
export const makeNote = (...text) => h('p', { class: 'muted' }, ...text);

/** @param {Coverage} coverage */
export const makeGapsNotice = ({ gaps }) =>
  gaps && h('p', { class: 'notice' }, `The figures are partial: ${gaps.join('; ')}.`);

/** @param {string} text */
export const makeBadge = (text, style = 'muted') => h('span', { class: `badge ${style}` }, text);

/**
 * @param {number} value
 * @param {number} max
 * @param {string} label
 */
export const makeBar = (value, max, label, style = 'allowed') =>
  h('progress', { value, max: max || 1, class: style, 'aria-label': label });

/**
 * @param {string} title
 * @param {Child} aside
 * @param {...Child} body
 */
export const makeCard = (title, aside, ...body) =>
  h('section', { class: 'card' },
    h('div', { class: 'heading' }, h('h2', {}, title), aside), ...body);

/** @param {[label: string, value: string, style?: string][]} items */
export const makeStats = (items) =>
  h('dl', { class: 'stats' }, ...items.map(([label, value, style = '']) =>
    h('div', {}, h('dt', {}, label), h('dd', { class: style }, value))));

/**
 * @param {string[]} columns
 * @param {Child[][]} rows
 * @param {string} emptyText
 */
export function makeTable(columns, rows, emptyText) {
  if (rows.length === 0) return makeNote(emptyText);
  const head = h('tr', {}, ...columns.map((name) => h('th', { scope: 'col' }, name)));
  const body = rows.map((cells) => h('tr', {}, ...cells.map((cell) => h('td', {}, cell))));
  return h('div', { class: 'scroll' },
    h('table', {}, h('thead', {}, head), h('tbody', {}, ...body)));
}
