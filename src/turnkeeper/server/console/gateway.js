// The WebSocket. Besides the gateway's events it emits `up`, `down` and `refused`.

const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 5000;
const HANDSHAKE_MS = 15_000;

/** No answer came. The request may or may not have taken effect. */
export class Offline extends Error {
  message = "The gateway is not connected.";
}

export class Refusal extends Error {}

const events = new EventTarget();
const waiting = new Map();
let socket, retryTimer, silenceTimer;
let lastId = 0;
let pauseMs = FIRST_PAUSE_MS;
let admitted = false;

export const isUp = () => admitted;
export const on = (name, listener) => events.addEventListener(name, (e) => listener(e.detail));
const emit = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

export async function call(method, params = {}) {
  if (!admitted) throw new Offline();
  return request(method, params);
}

export function connect(secret) {
  drop();
  const url = new URL(".", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  socket = new WebSocket(url);
  let patienceMs = HANDSHAKE_MS;

  const retry = () => {
    drop();
    emit("down");
    retryTimer = setTimeout(() => connect(secret), pauseMs * (0.5 + Math.random() / 2));
    pauseMs = Math.min(pauseMs * 2, LONGEST_PAUSE_MS);
  };

  // A phone that changes network is told of no close, so missing ticks count as one.
  const expectMore = () => {
    clearTimeout(silenceTimer);
    silenceTimer = setTimeout(retry, patienceMs);
  };

  const logIn = async () => {
    try {
      const hello = await request("connect", {
        minProtocol: 4,
        maxProtocol: 4,
        client: { id: "turnkeeper-console", version: "1", platform: "web", mode: "ui" },
        scopes: ["operator.admin"],
        caps: ["session-scoped-events"],
        auth: { token: secret, password: secret },
      });
      [admitted, pauseMs, patienceMs] = [true, FIRST_PAUSE_MS, 2.5 * hello.policy.tickIntervalMs];
      expectMore();
      emit("up", hello);
    } catch (error) {
      if (!(error instanceof Refusal) || error.cause.code === "UNAVAILABLE") return;
      drop(); // Trying a wrong secret again would only get this address locked out.
      emit("refused", error.message);
    }
  };

  socket.onclose = retry;
  socket.onmessage = ({ data }) => {
    expectMore();
    const frame = JSON.parse(data);
    if (frame.event === "connect.challenge") logIn();
    else if (frame.type === "event") emit(frame.event, frame.payload);
    else settle(frame);
  };
  expectMore();
}

function request(method, params) {
  const id = String(++lastId);
  socket.send(JSON.stringify({ type: "req", id, method, params }));
  return new Promise((resolve, reject) => waiting.set(id, { resolve, reject }));
}

function settle({ id, ok, payload, error }) {
  if (ok) waiting.get(id)?.resolve(payload);
  else waiting.get(id)?.reject(new Refusal(error.message, { cause: error }));
  waiting.delete(id);
}

function drop() {
  clearTimeout(retryTimer);
  clearTimeout(silenceTimer);
  if (socket) {
    socket.onclose = socket.onmessage = null;
    socket.close();
  }
  admitted = false;
  for (const { reject } of waiting.values()) reject(new Offline());
  waiting.clear();
}
