// One signed-in WebSocket, which reconnects until it is closed or refused.

const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 5000;
const HANDSHAKE_MS = 15_000;

/** The request was not sent, or no answer came. In the second case it may have taken effect. */
export class Offline extends Error {}

/** The gateway answered with an error. */
export class Refusal extends Error {
  /** @param {{message: string, code: string}} error */
  constructor({ message, code }) {
    super(message);
    this.isPassing = code === "UNAVAILABLE";
  }
}

/**
 * @typedef {object} Listener
 * @property {(hello: Hello) => void} up
 * @property {() => void} down
 * @property {(why: string) => void} refused The secret was refused, and the connection is closed.
 * @property {(event: SessionEvent) => void} event
 */

/** An approval must show its arguments exactly, so an integer too large for a number keeps its digits.
 * @param {string} text */
function parseFrame(text) {
  const keepDigits = (/** @type {string} */ _name, /** @type {unknown} */ value, { source = "" } = {}) =>
    /^-?\d{16,}$/.test(source) && !Number.isSafeInteger(value) ? Reflect.get(JSON, "rawJSON")(source) : value;
  return JSON.parse(text, /\d{16}/.test(text) ? keepDigits : undefined);
}

export class Gateway {
  isUp = false;
  #secret;
  #listener;
  /** @type {WebSocket | undefined} */
  #socket;
  /** @type {Map<string, {resolve: (payload: any) => void, reject: (error: Error) => void}>} */
  #waiting = new Map();
  #lastId = 0;
  #timer = 0;
  #pauseMs = FIRST_PAUSE_MS;
  #patienceMs = HANDSHAKE_MS;

  /** @param {string} secret @param {Listener} listener */
  constructor(secret, listener) {
    this.#secret = secret;
    this.#listener = listener;
    this.#connect();
  }

  /**
   * Rejects with `Offline` or `Refusal`.
   * @template {keyof Results} M
   * @param {M} method
   * @param {object} params
   * @returns {Promise<Results[M]>}
   */
  call(method, params = {}) {
    if (!this.isUp && method !== "connect") return Promise.reject(new Offline());
    const id = String(++this.#lastId);
    this.#socket?.send(JSON.stringify({ type: "req", id, method, params }));
    return new Promise((resolve, reject) => this.#waiting.set(id, { resolve, reject }));
  }

  /** After this, the listener hears nothing more. */
  close() {
    clearTimeout(this.#timer);
    if (this.#socket) Object.assign(this.#socket, { onclose: null, onmessage: null }).close();
    this.isUp = false;
    for (const { reject } of this.#waiting.values()) reject(new Offline());
    this.#waiting.clear();
  }

  #connect() {
    const url = new URL(".", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#socket = new WebSocket(url);
    this.#socket.onclose = () => this.#reconnect();
    this.#socket.onmessage = ({ data }) => this.#receive(parseFrame(data));
    this.#patienceMs = HANDSHAKE_MS;
    this.#expectMore();
  }

  #reconnect() {
    this.close();
    this.#timer = setTimeout(() => this.#connect(), this.#pauseMs * (0.5 + Math.random() / 2));
    this.#pauseMs = Math.min(this.#pauseMs * 2, LONGEST_PAUSE_MS);
    this.#listener.down();
  }

  /** A phone that changes network is told of no close, so missing ticks count as one. */
  #expectMore() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#reconnect(), this.#patienceMs);
  }

  /** @param {{type: string, event: string, id: string, ok: boolean, payload: any, error: any}} frame */
  #receive({ type, event, id, ok, payload, error }) {
    this.#expectMore();
    if (event === "connect.challenge") this.#logIn();
    else if (type === "event") this.#listener.event({ ...payload, name: event });
    else if (ok) this.#waiting.get(id)?.resolve(payload);
    else this.#waiting.get(id)?.reject(new Refusal(error));
    this.#waiting.delete(id);
  }

  async #logIn() {
    let hello;
    try {
      hello = await this.call("connect", {
        minProtocol: 4,
        maxProtocol: 4,
        client: { id: "turnkeeper-console", version: "1", platform: "web", mode: "ui" },
        scopes: ["operator.admin"],
        caps: ["session-scoped-events"],
        auth: { token: this.#secret, password: this.#secret },
      });
    } catch (error) {
      if (!(error instanceof Refusal) || error.isPassing) return;
      this.close(); // Trying a wrong secret again would only get this address locked out.
      this.#listener.refused(error.message);
      return;
    }
    this.isUp = true;
    this.#pauseMs = FIRST_PAUSE_MS;
    this.#patienceMs = 2.5 * hello.policy.tickIntervalMs;
    this.#expectMore();
    this.#listener.up(hello);
  }
}
