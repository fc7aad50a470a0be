// Numbers, times, names and addresses, as the page writes them. All pure.

/** @param {number} number */
export const count = (number) => number.toLocaleString("en");

export const short = new Intl.NumberFormat("en", { notation: "compact" }).format;

/** @param {number} number @param {string} noun */
export const several = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} usd */
export function dollars(usd) {
  const digits = usd && usd < 0.1 ? 4 : 2;
  return `$${usd.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

/** @param {unknown[]} facts Those that are falsy are left out. */
export const dotted = (...facts) => facts.filter(Boolean).join(" · ");

const TIME = new Intl.DateTimeFormat([], { timeStyle: "short" });
const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });

/** @param {number | undefined} ms */
export function moment(ms) {
  if (!ms || !new Date(ms).getTime()) return "";
  const isToday = new Date(ms).toDateString() === new Date().toDateString();
  return isToday ? TIME.format(ms) : `${DAY.format(ms)}, ${TIME.format(ms)}`;
}

/** @type {[string, number][]} */
const UNITS = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000]];

/** @param {number} ms */
export function duration(ms) {
  const [unit, size] = UNITS.find(([, each]) => ms >= each) ?? ["s", 1000];
  return `${Math.floor(Math.max(ms, 0) / size)} ${unit}`;
}

/** @param {number | undefined} ms */
export function age(ms) {
  if (!ms) return "";
  return Date.now() - ms < 60_000 ? "now" : duration(Date.now() - ms);
}

/** @param {Record<string, string | undefined>} fields Those of a `Route`. */
export function link(fields) {
  const given = Object.entries(fields).flatMap(([name, value]) => (value ? [[name, value]] : []));
  return `#${new URLSearchParams(given)}`;
}

const GENERATED = /:(?:dashboard:)?([0-9a-f]{8})[0-9a-f-]{8,}$/;

/** @param {Row} row */
export const hasRandomKey = ({ key }) => GENERATED.test(key);

/** The session's name. One without a name goes by its key, or by its first words if that is random.
 * @param {Row} row */
export function titleOf(row) {
  const name = row.label || row.title || row.displayName || row.subject;
  const random = GENERATED.exec(row.key)?.[1];
  if (name || !random) return name || row.key.replace(/^agent:main:|^agent:/, "");
  return row.derivedTitle || `Chat ${random}`;
}

/** The wire's `unread` is false for a session that nobody has read yet, as OpenClaw's is.
 * @param {Row} row */
export const isUnread = (row) =>
  Boolean(row.unread || (!row.lastReadAt && (row.lastInteractionAt || row.lastActivityAt)));

/** @param {Message} message @returns {Block[]} */
export const blocksOf = ({ content }) =>
  typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []);

/** @param {Message} message */
export const textOf = (message) => blocksOf(message).map((block) => block.text ?? "").join("");

/** @param {Message} message */
export const idOf = (message) => message.__openclaw.id;

/** The people's messages that no reply, error or stop follows before the next. @param {Message[]} messages */
export function unanswered(messages) {
  const turns = messages.filter(({ role, stopReason }) => role === "user" || (role === "assistant" && stopReason !== "toolUse"));
  return new Set(turns.filter(({ role }, at) => role === "user" && turns[at + 1]?.role !== "assistant"));
}

/** JSON to read. Characters that are unseen, or that turn text round, are spelled out. @param {unknown} value */
export const json = (value) =>
  JSON.stringify(value, null, 2).replace(/\p{Cf}/gu, (found) =>
    found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join(""));
