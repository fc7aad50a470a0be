// How actions run. What a person asks for is done or is said to have failed. A refresh is quiet.

import { Offline, Refusal } from "../gateway.js";
import { changed } from "../state.js";

/** @import { Account, Chat, Question } from "../state.js" */

const TOAST_MS = 8000;
const PAUSE_MS = 100;
/** A poll rests this many times as long as it took, so a slow read cannot keep a gateway busy. */
const REST_FACTOR = 8;

/**
 * @template T
 * @typedef {((owner: T) => Promise<void>) & {ifRested: (owner: T) => void}} Refresh
 */

/** @param {Account} account @param {string} text */
export function tell(account, text) {
  account.toast = text;
  changed();
  setTimeout(() => {
    if (account.toast === text) account.toast = "";
    changed();
  }, TOAST_MS);
}

/**
 * Do what a person asked for, unless it is under way already.
 * @param {Account | Chat} owner
 * @param {string} name What it is, to follow "Could not".
 * @param {() => Promise<unknown>} work
 */
export async function attempt(owner, name, work) {
  const account = "account" in owner ? owner.account : owner;
  if (owner.doing.has(name)) return;
  if (!owner.gateway.isUp) return tell(account, `Could not ${name}: the gateway is not connected.`);
  owner.doing.add(name);
  changed();
  try {
    await work();
  } catch (error) {
    if (error instanceof Refusal) tell(account, `Could not ${name}: ${error.message}`);
    else if (error instanceof Offline) tell(account, `The connection was lost while trying to ${name}.`);
    else throw error;
  } finally {
    owner.doing.delete(name);
    changed();
  }
}

/**
 * Make a refresh out of `read`. For one owner it runs once at a time, and the calls that come
 * meanwhile share one more run. A lost connection ends it quietly, since reconnecting refreshes all.
 * @template {Account | Chat} T
 * @param {(owner: T) => Promise<unknown>} read
 * @returns {Refresh<T>}
 */
export function refresher(read) {
  /** @type {WeakMap<T, "running" | "wanted again">} */
  const phases = new WeakMap();
  /** @type {WeakMap<T, number>} */
  const restsUntil = new WeakMap();
  const refresh = async (/** @type {T} */ owner) => {
    if (phases.has(owner)) return void phases.set(owner, "wanted again");
    do {
      phases.set(owner, "running");
      const startedAt = performance.now();
      try {
        await read(owner);
      } catch (error) {
        if (error instanceof Refusal) tell("account" in owner ? owner.account : owner, error.message);
        else if (!(error instanceof Offline)) reportError(error);
      }
      restsUntil.set(owner, performance.now() + REST_FACTOR * (performance.now() - startedAt));
      changed();
      if (phases.get(owner) !== "running") await new Promise((wake) => setTimeout(wake, PAUSE_MS));
    } while (phases.get(owner) !== "running");
    phases.delete(owner);
  };
  const ifRested = (/** @type {T} */ owner) => {
    if (!phases.has(owner) && performance.now() >= (restsUntil.get(owner) ?? 0)) refresh(owner);
  };
  return Object.assign(refresh, { ifRested });
}

/**
 * Resolves to the question with the person's entries; or to nothing, if they cancel.
 * @param {Account} account
 * @param {Question} question
 * @returns {Promise<Question | undefined>}
 */
export function ask(account, question) {
  account.question?.answer(false);
  return new Promise((resolve) => {
    const asked = {
      ...question,
      answer(/** @type {boolean} */ isYes) {
        if (account.question === asked) account.question = undefined;
        changed();
        resolve(isYes ? asked : undefined);
      },
    };
    account.question = asked;
    changed();
  });
}

/** 32 hexadecimal digits. `crypto.randomUUID` is missing on plain HTTP. */
export const newId = () =>
  [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
