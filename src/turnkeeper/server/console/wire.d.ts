// What the page reads of the gateway's answers and events. See docs/methods.md and docs/protocol.md.

interface Hello {
  auth: { sessions?: string };
  policy: { tickIntervalMs: number };
  snapshot: { sessionDefaults: { mainSessionKey: string; defaultAgentId: string } };
}

interface Sender { id: string; name?: string }
interface Parked { kind: string; cause?: string; untilMs: number }

/** A session that does not exist has a row too, with no `sessionId`. */
interface Row {
  key: string;
  sessionId?: string;
  label?: string;
  title?: string;
  displayName?: string;
  subject?: string;
  derivedTitle?: string;
  lastMessagePreview?: string;
  updatedAt?: number;
  lastReadAt?: number;
  lastActivityAt?: number;
  lastInteractionAt?: number;
  markedUnreadAt?: number;
  unread?: boolean;
  pinned?: boolean;
  archived?: boolean;
  paused?: boolean;
  status?: string;
  hasActiveRun?: boolean;
  activeRunIds?: string[];
  parked?: Parked;
  parentSessionKey?: string;
  spawnedBy?: string;
  compactionError?: string;
  fallback?: { failed: string; answered: string; cause: string };
}

interface Block {
  type: string;
  id?: string;
  text?: string;
  thinking?: string;
  name?: string;
  arguments?: unknown;
  mimeType?: string;
  data?: string;
  omitted?: boolean;
}

interface Message {
  role: string;
  content?: string | Block[];
  sender?: Sender;
  provider?: string;
  model?: string;
  stopReason?: string;
  errorMessage?: string;
  toolName?: string;
  isError?: boolean;
  __openclaw: {
    id: string;
    runId?: string;
    kind?: string;
    replaces?: string;
    truncated?: boolean;
    recordTimestampMs: number;
  };
}

/** Text, or a tag with its one attribute and its children. */
type MarkdownNode = string | [string, string | null, MarkdownNode[]];

interface PendingRun {
  runId: string;
  status: "queued" | "running" | "failed" | "stopped";
  /** Present while the message is not in the transcript. */
  text?: string;
  sender?: Sender;
  cause?: string;
  parked?: Parked;
  model?: string;
  silentMs?: number;
  setbacks?: { model: string; cause: string }[];
}

interface Pending {
  runs: PendingRun[];
  isCompacting?: boolean;
  lockPid?: number;
}

interface Ending { status: string; error?: string; stopReason?: string }

interface Wait {
  id: string;
  kind: "approval" | "deferred";
  approver?: "operator" | "user";
  sessionKey: string;
  tool: string;
  arguments: object;
  sender?: Sender;
  createdAt: number;
  expiresAt: number;
  status: string;
  decidedBy?: string;
  decidedAt?: number;
  reason?: string;
  ran?: boolean;
}

interface RequestMessage { role: string; text: string; tokens: number; truncated: boolean }

interface NextRequest {
  model: string;
  used: { tokens: number; isCounted: boolean; windowTokens: number; triggerTokens: number; model: string };
  triggerTokens: number;
  resetDue?: string;
  estimates: Record<string, number>;
  system: string;
  summary: string | null;
  tools: { name: string; description: string; parameters: object }[];
  omittedMessages: number;
  messages: RequestMessage[];
}

interface Compaction {
  at: number;
  summary: string;
  tokensBefore: number | null;
  tokensAfter?: number;
  reason?: string;
  checkpointId?: string;
  abandoned?: boolean;
}

interface TokenHistory {
  calls: { at: number; promptTokens: number; outputTokens: number }[];
  compactions: Compaction[];
}

interface ModelStatus { model: string; isOut: boolean; parkedRuns: number; reason?: string; lastError?: string }

interface BusySession {
  key: string;
  title?: string;
  doing: string;
  queued: number;
  runningMs?: number;
  lockPid?: number;
}

interface Activity {
  actors: number;
  busy: number;
  queued: number;
  parked: number;
  turns: number;
  turnSlots: number;
  lockWaiters: number;
  loopLagMs: number;
  connections: number;
  busiest: BusySession[];
  models: ModelStatus[];
  foreignLocks?: { key: string; title?: string; pid?: number }[];
}

interface Spend {
  name: string;
  calls: number;
  input: number;
  output: number;
  cacheRead: number;
  tokens: number;
  costUsd: number;
}

interface UsageReport { total: Spend; groups: Spend[]; hasMore: boolean }
interface SessionPage { sessions: Row[]; totalCount: number; hasMore: boolean }
interface Preview { role: string; text: string }

interface HistoryPage {
  messages: Message[];
  hasMore: boolean;
  offset: number;
  pastId?: string;
  sessionInfo: Row;
  inFlightRun?: { runId: string; text: string };
}

interface Past { id: string; reason: string; endedAt: number; messages: number; preview: string }
interface Hit { sessionKey: string; sessionInfo: Row; messageId: string; text: string; timestamp: number }
interface Hits { results: Hit[]; indexing?: { done: number; total: number } }

interface Acknowledgement { runId: string; status: string }

/** Each method that the page calls, and what it gives. */
interface Results {
  connect: Hello;
  "agent.wait": Ending;
  "chat.abort": object;
  "chat.edit": Acknowledgement;
  "chat.history": HistoryPage;
  "chat.message.get": { message?: Message };
  "chat.pending": Pending & { session: Row };
  "chat.regenerate": Acknowledgement;
  "chat.retry": Acknowledgement;
  "chat.say": Acknowledgement;
  "chat.send": Acknowledgement;
  "customers.export": { text: string; cursor?: string };
  "markdown.parse": { trees: MarkdownNode[][] };
  "runtime.activity": Activity;
  "sessions.compact": { compacted: boolean; reason: string };
  "sessions.compaction.branch": { key: string };
  "sessions.compaction.restore": object;
  "sessions.context": NextRequest;
  "sessions.delete": object;
  "sessions.describe": { session: Row | null };
  "sessions.erase": object;
  "sessions.list": SessionPage;
  "sessions.messages.subscribe": { key: string };
  "sessions.messages.unsubscribe": object;
  "sessions.past.list": { past: Past[] };
  "sessions.past.restore": object;
  "sessions.patch": object;
  "sessions.preview": { previews: { key: string; items: Preview[] }[] };
  "sessions.search": Hits;
  "sessions.tokens": TokenHistory;
  "sessions.usage": UsageReport;
  "waits.approve": object;
  "waits.deny": object;
  "waits.list": { waits: Wait[]; nextAfter?: string };
}

/** The fields of all the events that concern one session. `name` says which are there. */
interface SessionEvent {
  name: string;
  sessionKey?: string;
  runId: string;
  state?: "delta" | "final" | "aborted" | "error";
  message?: Message;
  messageId?: string;
  errorMessage?: string;
  notice?: boolean;
  session?: Row;
  reason?: string;
}
