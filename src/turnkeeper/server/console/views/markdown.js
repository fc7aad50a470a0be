// The gateway's tree of Markdown, as elements. Only the tags named here can come of it.

import { h } from "../dom.js";

/** @import { Content } from "../dom.js" */

const SIMPLE = new Set(["p", "blockquote", "ul", "li", "thead", "tbody", "tr", "strong", "em", "s", "code", "br", "hr"]);
const LINKABLE = /^(https?:\/\/|mailto:)/i;

/** @type {WeakMap<MarkdownNode[], Content>} A draw skips a shape that it has drawn before. */
const shapes = new WeakMap();

/** @param {MarkdownNode[]} tree */
export function markdown(tree) {
  if (!shapes.has(tree)) shapes.set(tree, h("div", { class: "text markdown", dir: "auto" }, tree.map(element)));
  return shapes.get(tree);
}

/** @param {MarkdownNode} node @returns {Content} */
function element(node) {
  if (typeof node === "string") return node;
  const [tag, attribute, nodes] = node;
  const children = nodes.map(element);
  switch (tag) {
    case "a":
      return outwardLink(attribute, children);
    case "img": // Loading it would tell its host who read the message, and whatever its address holds.
      return outwardLink(attribute, ["Picture: ", children.length ? children : attribute]);
    case "pre":
      return h("pre", { "data-language": attribute || undefined, dir: "ltr", tabindex: 0 }, h("code", {}, children));
    case "ol":
      return h("ol", { start: attribute }, children);
    case "table":
      return h("div", { class: "wide", tabindex: 0 }, h("table", {}, children));
    case "th":
    case "td":
      return h(tag, { style: { textAlign: attribute ?? "" } }, children);
    default:
      if (/^h[1-6]$/.test(tag)) return h(tag < "h3" ? "h3" : "h4", {}, children); // Below the page's own.
      return SIMPLE.has(tag) ? h(tag, {}, children) : children;
  }
}

/** @param {string | null} address @param {Content} label */
const outwardLink = (address, label) =>
  LINKABLE.test(address ?? "") ? h("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, label) : label;
