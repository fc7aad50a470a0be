// Views describe elements with `h`, and `draw` makes the document match the description.
//
// - A string always becomes a text node, and never markup.
// - An element with the same `key`, or else the same place and tag, is changed and not replaced.
//   So a selection, the focus, a scroll position and an open <details> outlast a redraw.

/**
 * @typedef {Record<string, any>} Props Attributes, `on…` handlers, `key`, `value` and `style`.
 *   `onmount` is given the element once it is in the document.
 * @typedef {{tag: string, props: Props, children: Shape[]}} ElementShape
 * @typedef {ElementShape | string} Shape
 * @typedef {Shape | false | null | undefined | 0 | Content[]} Content
 */

const SVG = "http://www.w3.org/2000/svg";

/** @type {WeakMap<Node, ElementShape>} What each element was last drawn from. */
const drawnFrom = new WeakMap();

/**
 * @param {string} tag
 * @param {Props} props
 * @param {Content[]} content Nested lists are flattened, and falsy items are left out.
 * @returns {ElementShape}
 */
export function h(tag, props = {}, ...content) {
  const children = /** @type {unknown[]} */ (content).flat(Infinity).filter(Boolean);
  return { tag, props, children: /** @type {Shape[]} */ (children) };
}

/** @param {Element} parent @param {Shape[]} shapes */
export function draw(parent, shapes) {
  const old = new Map(identified([...parent.childNodes], (node) => drawnFrom.get(node) ?? ""));
  const wanted = identified(shapes, (shape) => shape);
  const kept = new Set(wanted.map(([identity]) => identity));
  for (const [identity, node] of old) if (!kept.has(identity)) node.remove();

  let next = parent.firstChild;
  for (const [identity, shape] of wanted) {
    const node = old.get(identity) ?? create(parent, shape);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (typeof shape === "string") updateText(/** @type {Text} */ (node), shape);
    else updateElement(/** @type {HTMLElement} */ (node), shape);
  }
}

/**
 * Name each item by its tag and key, and by how many like it came before.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => Shape} shapeOf
 * @returns {[string, T][]}
 */
function identified(items, shapeOf) {
  const counts = new Map();
  return items.map((item) => {
    const shape = shapeOf(item);
    const name = typeof shape === "string" ? "" : `${shape.tag} ${shape.props.key ?? shape.props.id}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${counts.get(name)} ${name}`, item];
  });
}

/** @param {Element} parent @param {Shape} shape */
function create(parent, shape) {
  if (typeof shape === "string") return document.createTextNode("");
  const isSvg = shape.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, shape.tag) : document.createElement(shape.tag);
}

/** Appending keeps a selection in the text, which assigning would not.
 * @param {Text} node @param {string} text */
function updateText(node, text) {
  if (node.data === text) return;
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

/** @param {HTMLElement} element @param {ElementShape} shape */
function updateElement(element, shape) {
  const before = drawnFrom.get(element);
  if (before === shape) return;
  drawnFrom.set(element, shape);
  const { key: _key, onmount, value, style, ...props } = shape.props;
  for (const name of Object.keys({ ...before?.props, ...props })) {
    const wanted = props[name];
    if (["key", "onmount", "value", "style"].includes(name) || wanted === before?.props[name]) continue;
    if (name.startsWith("on")) Reflect.set(element, name, wanted || null);
    else if (wanted === undefined || wanted === null || wanted === false) element.removeAttribute(name);
    else element.setAttribute(name, wanted);
  }
  Object.assign(element.style, style); // The content security policy forbids the attribute.
  draw(element, shape.children);
  if (value !== undefined && Reflect.get(element, "value") !== value) Reflect.set(element, "value", value);
  if (!before) onmount?.(element);
}
