// The lines above the composer, which say why a reply is slow, or what is wrong with the session.

import { h } from "../dom.js";
import { duration, moment } from "../words.js";

/** @import { Chat } from "../state.js" */

/** A model that has been silent for this long is named. */
const SLOW_MS = 5000;

/** @param {Chat} chat */
export function notices({ row, pending, account, isRunning }) {
  const { fallback } = row;
  const lines = [
    ...pending.runs.map(aboutRun),
    pending.lockPid && `Process ${pending.lockPid} holds this session's write lock. Messages wait for it.`,
    fallback && !isRunning && `${fallback.answered} answered, because ${fallback.failed} failed. ${fallback.cause}`,
    pending.isCompacting && "Summarising the earlier conversation…",
    row.compactionError && `The conversation could not be compacted. ${row.compactionError}`,
    row.paused && account.isOperator && "This chat is taken over. The model does not answer until you hand it back.",
    row.archived && "This chat is archived, and takes no messages.",
  ];
  return h("div", { id: "notices", role: "status" }, lines.map((line) => line && h("p", { dir: "auto" }, line)));
}

/** @param {PendingRun} run */
function aboutRun({ parked, model, silentMs = 0, setbacks = [] }) {
  if (parked) return `Waiting for the model to come back, until ${moment(parked.untilMs)} at most. ${parked.cause ?? ""}`;
  const last = setbacks.at(-1);
  const silence = silentMs >= SLOW_MS ? ` ${model} has said nothing for ${duration(silentMs)}.` : "";
  if (!last) return silence.trim();
  const attempt = setbacks.filter((each) => each.model === model).length + 1;
  const next = last.model === model ? `Retrying ${model}, attempt ${attempt}.` : `Falling back from ${last.model} to ${model}.`;
  return `${next} ${last.cause}${silence}`;
}
