// Small parts that several views use.

import { h } from "../dom.js";

/** @import { Content, Props } from "../dom.js" */

const ICONS = {
  plus: "M10 4v12M4 10h12",
  left: "m12 4-6 6 6 6",
  right: "m8 4 6 6-6 6",
  up: "M10 16V4M5 9l5-5 5 5",
  stop: "M6 6h8v8H6z",
  pin: "M10 13v5M7 3h6v5l2.5 5h-11L7 8z",
  chart: "m3 15 6-9v8l8-9",
  more: "M4.5 9.5v1M10 9.5v1M15.5 9.5v1",
  theme: "M16.5 11.5A6.5 6.5 0 1 1 8.5 3.5a5.5 5.5 0 0 0 8 8z",
  out: "M8 4H4v12h4M12 6l4 4-4 4M16 10H8",
  file: "M5 3h6l4 4v10H5zM11 3v4h4",
};

/** @param {keyof typeof ICONS} name */
export const icon = (name) => h("svg", { class: `glyph ${name}`, viewBox: "0 0 20 20", "aria-hidden": true }, h("path", { d: ICONS[name] }));

/** A link if `props` has an `href`. @param {keyof typeof ICONS} name @param {string} title @param {Props} props */
export const iconButton = (name, title, props) =>
  h(props.href ? "a" : "button", { ...props, class: `icon ${props.class ?? ""}`, title, "aria-label": title }, icon(name));

/** @param {string} label @param {() => unknown} onclick @param {Props} props */
export const button = (label, onclick, props = {}) =>
  h("button", { type: "button", key: label, onclick: () => void onclick(), ...props }, label);

/** @param {string} key @param {Content} label @param {Content} aside @param {Content[]} body */
export const folded = (key, label, aside, ...body) =>
  h("details", { key, "data-id": key },
    h("summary", {}, h("span", { class: "grow" }, label), h("small", {}, aside)), body);

/** @param {string | undefined} text */
export const verbatim = (text) => h("pre", { dir: "auto", tabindex: 0 }, text);

/** @param {Content[]} content */
export const nothing = (...content) => h("p", { class: "none", key: "none" }, content);

/**
 * A row of buttons, of which one is chosen.
 * @template {string | number} T
 * @param {string} label
 * @param {[T, string][]} options Each value with its name.
 * @param {T} chosen
 * @param {(value: T) => void} choose
 */
export const choices = (label, options, chosen, choose) =>
  h("div", { class: "choices", role: "group", "aria-label": label, key: label },
    options.map(([value, name]) => button(name, () => choose(value), { "aria-pressed": String(value === chosen) })));

/** @param {[string, string, string][]} figures Each with its name, its value and a remark. */
export const tiles = (figures) =>
  h("dl", { class: "tiles" }, figures.map(([name, value, remark]) =>
    h("div", {}, h("dt", {}, name), h("dd", {}, h("b", {}, value), h("small", {}, remark)))));
