// All that the page knows. Files in actions/ change it and call `changed`; files in views/ draw it.
//
//     page ──▶ Account ──▶ Chat
//
// - Whatever came from a token is inside its `Account`, and whatever came from a session is inside
//   its `Chat`. Signing in or opening a session replaces that object whole, so nothing is left over.
// - An action holds the object that it began with. An answer that comes late therefore changes an
//   object that is no longer drawn, and never another person's.
// - The document holds no state of its own but the focus, scroll positions and open <details>.

/** @import { Gateway } from "./gateway.js" */

/**
 * @typedef {object} Unsent A message that the gateway has not acknowledged.
 * @property {string} runId Its idempotency key, so sending it again is safe.
 * @property {string} key
 * @property {string} text
 * @property {"chat.send" | "chat.say"} method
 *
 * @typedef {object} Question
 * @property {string} title
 * @property {string} yes The label of the button that confirms.
 * @property {string} [text]
 * @property {string} [value] The text in its field, if it has one.
 * @property {boolean} [isLong] Whether that field takes several lines.
 * @property {string} [option] The label of its checkbox, if it has one.
 * @property {boolean} [isChecked]
 *
 * @typedef {object} Aside Something that the chat shows and no transcript holds, such as a command.
 * @property {string} id
 * @property {string | undefined} after The id of the message that it follows.
 * @property {"user" | "note" | "bad"} kind
 * @property {string} text
 */

/** @typedef {ReturnType<typeof readRoute>} Route */

/** What the address bar says. */
export function readRoute() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const session = fields.get("session") ?? "";
  return {
    session,
    /** `chat`, `list`, `inspector`, `inbox` or `usage`. */
    view: fields.get("view") ?? (session ? "chat" : "list"),
    /** The message to jump to. */
    message: fields.get("message") ?? "",
    /** An earlier conversation of the session, to read in place of the current one. */
    past: fields.get("past") ?? "",
  };
}

export class Account {
  /** @type {Hello | undefined} Missing until the gateway has admitted the secret. */
  hello;
  hasLostConnection = false;
  /** @type {Chat | undefined} */
  chat;
  list = new SessionList();
  inbox = new Inbox();
  usage = new Usage();
  /** @type {Activity | undefined} */
  activity;
  /** The inspector's tab. */
  tab = "context";
  /** @type {Set<string>} The names of the actions under way. */
  doing = new Set();
  /** @type {(Question & {answer: (isYes: boolean) => void}) | undefined} */
  question;
  toast = "";

  /** @param {string} secret @param {Gateway} gateway */
  constructor(secret, gateway) {
    this.secret = secret;
    this.gateway = gateway;
    const kept = readKept();
    const isOurs = kept?.secret === secret;
    /** @type {Map<string, string>} By session key. */
    this.drafts = new Map(isOurs ? kept.drafts : []);
    /** @type {Unsent[]} Oldest first. */
    this.outbox = isOurs ? kept.outbox : [];
  }

  get isOperator() {
    return Boolean(this.hello && !this.hello.auth.sessions);
  }
}

export class Chat {
  /** @type {"loading" | "open" | "gone" | "refused"} */
  phase = "loading";
  /** Why it was refused. */
  refusal = "";
  /** @type {SessionEvent[] | undefined} While the history is being read, the events that wait. */
  backlog;
  /** @type {Message[]} Oldest first. */
  messages = [];
  hasEarlier = false;
  /**
   * Set while `messages` stop short of the conversation's end, or are of an earlier conversation.
   * `later` is how many follow them. New messages are then not added.
   * @type {{pastId?: string, later: number} | undefined}
   */
  excerpt;
  /** @type {Past[]} Newest first. */
  pasts = [];
  /** @type {Aside[]} */
  asides = [];
  /** @type {{runId: string, text: string, tree?: MarkdownNode[]} | undefined} The reply so far. */
  live;
  /** @type {Pending} */
  pending = { runs: [] };
  /** @type {Map<string, string>} By run id, what was sent from here and is not stored yet. */
  sent = new Map();
  /** @type {Map<string, Ending>} By run id, what became of the messages that have no reply. */
  endings = new Map();
  /** @type {Map<string, Message>} By id, the whole of each message that came cut short. */
  whole = new Map();
  /** @type {Map<string, MarkdownNode[]>} By text. */
  trees = new Map();
  /** @type {Map<string, MarkdownNode[]>} By id, a streamed reply, until its message is parsed. */
  standIns = new Map();
  /** @type {Map<Block, string>} The `blob:` address of each picture and document. */
  files = new Map();
  /** @type {Wait[]} */
  waits = [];
  /** @type {NextRequest | undefined} */
  request;
  /** How many of the next request's messages to show, and how much of each. */
  requestSize = { limit: 100, maxChars: 8000 };
  /** Why there is no next request. */
  requestProblem = "";
  /** @type {TokenHistory | undefined} */
  tokens;
  /** @type {number | undefined} The point of the chart under the pointer. */
  pointed;
  /** Whether the reader is at the conversation's end. Only views/scrolling.js sets it. */
  isFollowed = true;
  /** The row's times when it was last marked as read, so that each change is marked once. */
  seenNews = "";
  /** @type {Set<string>} The names of the actions under way. */
  doing = new Set();

  /**
   * @param {Account} account
   * @param {string} name The session as the address bar names it, which may be short for its key.
   * @param {boolean} wasChosen False after a reload, which must not undo "Mark as unread".
   * @param {{message: string, past: string}} place Where to open it, if not at its end.
   */
  constructor(account, name, wasChosen, place = { message: "", past: "" }) {
    this.place = place;
    /** @type {string | undefined} Where to scroll at the next draw: a message's id, or `end`. */
    this.scrollTo = place.message || "end";
    this.account = account;
    this.gateway = account.gateway;
    this.name = name;
    this.key = name;
    this.wasChosen = wasChosen;
    /** @type {Row} */
    this.row = account.list.page?.sessions.find(({ key }) => key === name) ?? { key: name };
  }

  get isOnScreen() {
    return page.account?.chat === this;
  }

  get isRunning() {
    return this.pending.runs.some(({ status }) => status === "running" || status === "queued");
  }
}

export class SessionList {
  /** `all`, `waiting`, `failed`, `paused` or `archived`. */
  filter = "all";
  offset = 0;
  search = "";
  /** @type {SessionPage | undefined} */
  page;
  /** @type {Map<string, Row>} By key, rows with their first and last words, which are slow to get. */
  described = new Map();
  /** @type {Hits | undefined} Where `search` was said. */
  hits;
}

export class Inbox {
  /** @type {Wait[]} */
  open = [];
  hasMore = false;
  /** @type {Wait[]} */
  settled = [];
  /** @type {Map<string, Preview[]>} By session key, the last things said. */
  previews = new Map();
}

export class Usage {
  by = "day";
  days = 30;
  /** @type {keyof Spend} */
  sortBy = "name";
  isAscending = false;
  /** @type {UsageReport | undefined} */
  report;
  /** @type {Spend[]} */
  daily = [];
}

export const page = {
  /** @type {Account | undefined} */
  account: undefined,
  route: readRoute(),
  /** Why the last secret was refused. */
  refusal: "",
};

/** Fires `change` once for all the changes of one task. */
export const changes = new EventTarget();
let isChangeDue = false;

export function changed() {
  if (isChangeDue) return;
  isChangeDue = true;
  queueMicrotask(() => {
    isChangeDue = false;
    changes.dispatchEvent(new Event("change"));
  });
}

/** @returns {{secret: string, drafts: [string, string][], outbox: Unsent[]} | null} */
export const readKept = () => JSON.parse(sessionStorage.getItem("account") ?? "null");

/** Save what must outlast a reload. It stays in this tab, and goes with its account. */
export function keep() {
  sessionStorage.removeItem("account");
  if (!page.account) return;
  const { secret, drafts, outbox } = page.account;
  sessionStorage.setItem("account", JSON.stringify({ secret, drafts: [...drafts], outbox }));
}
