/** Tools that run in the client: claimed, so that one tab runs each call, and reported through the outbox. */

/** @import { Outbox } from "./outbox.js" */
/** @import { RunRequest, Snapshot } from "./types.js" */

import { newId } from "./digest.js";
import { ThreadlineError, hasCode } from "./errors.js";
import { throughJson } from "./outbox.js";

/**
 * `signal` aborts when the run stops waiting for the call.
 *
 * @typedef {(args: any, call: { threadId: string, requestId: string, signal: AbortSignal }) => unknown} Tool
 */

// A hidden tab may run its timers once a minute, and a report may have to outlast a reload.
const LEASE_SECONDS = 90;
const RENEW_SECONDS = 20;

/**
 * What a tool returns when its work goes on as a run of its own.
 *
 * @param {string} runId
 */
export function background(runId) {
  return { status: "background", run_id: runId };
}

export class ToolCalls {
  /** @type {Map<string, AbortController>} By request. One stays for as long as its request is open. */
  #calls = new Map();
  #outbox;
  #tools;
  #threadId;
  #keepWatching;

  /**
   * @param {Outbox} outbox
   * @param {Record<string, Tool>} tools
   * @param {string} threadId
   * @param {() => () => void} keepWatching
   */
  constructor(outbox, tools, threadId, keepWatching) {
    this.#outbox = outbox;
    this.#tools = tools;
    this.#threadId = threadId;
    this.#keepWatching = keepWatching;
  }

  /** @param {Pick<Snapshot, "requests">} snapshot One that is fresh. */
  update({ requests }) {
    for (const [id, call] of this.#calls) {
      if (requests.some((request) => request.request_id === id)) continue;
      this.#calls.delete(id);
      call.abort();
    }
    for (const request of requests) {
      const { request_id: id, kind, name = "", claim_id } = request;
      if (kind !== "client_tool" || claim_id || this.#calls.has(id) || !Object.hasOwn(this.#tools, name)) continue;
      const call = new AbortController();
      this.#calls.set(id, call);
      void this.#serve(request, this.#tools[name], call.signal);
    }
  }

  /**
   * @param {RunRequest} request
   * @param {Tool} tool
   * @param {AbortSignal} signal
   */
  async #serve({ request_id, arguments: given }, tool, signal) {
    const threadId = this.#threadId;
    /** @param {object} fields */
    const send = (fields) => this.#outbox.add(threadId, { id: newId(), request_id, ...fields }, { isReport: true });
    const claim = { type: "claim", lease_seconds: LEASE_SECONDS };
    const stopWatching = this.#keepWatching();
    let timer;
    try {
      const { command_id: claim_id, duplicate } = await send(claim);
      const renew = () => send({ ...claim, claim_id });
      if (duplicate) await renew(); // Its answer was held up, so the claim may have lapsed.
      if (signal.aborted) return;
      /** @type {Promise<unknown> | undefined} */
      let renewal;
      // A renewal that fails changes nothing: the next may succeed, and the view says when the call is over.
      const settled = () => (renewal = undefined);
      timer = setInterval(() => (renewal ??= renew().then(settled, settled)), RENEW_SECONDS * 1000);
      signal.addEventListener("abort", clearInterval.bind(null, timer));
      const report = await outcomeOf(() => tool(given ?? {}, { threadId, requestId: request_id, signal }));
      await send({ type: "respond", ...report }).catch((error) => {
        if (!hasCode(error, "too_large")) throw error;
        return send({ type: "respond", error: `The tool ran, but its result was not delivered. ${error.message}` });
      });
    } catch (error) {
      // Another tab has the call, or the run has stopped waiting. The log shows how it ended.
      if (!(error instanceof ThreadlineError)) throw error;
    } finally {
      clearInterval(timer);
      stopWatching();
    }
  }
}

/** @param {() => unknown} run */
async function outcomeOf(run) {
  try {
    return { value: throughJson((await run()) ?? null) };
  } catch (error) {
    return { error: error instanceof Error ? error.message : String(error) };
  }
}
