/** One open thread: it hands each new view to the panes, at most once a frame. */

/** @import { Thread, ThreadView } from "../src/index.js" */

import { showAgentOf } from "./agents.js";
import { showComposer } from "./composer.js";
import { oncePerFrame } from "./dom.js";
import { Draft } from "./draft.js";
import { statusName, textOf } from "./format.js";
import { inspect, showInspector } from "./inspector.js";
import { announce, notify, withdraw } from "./notices.js";
import { showQueue } from "./queue.js";
import { isForPerson } from "./requests.js";
import { showReturned } from "./returned.js";
import { markCurrent, refreshThreads, threadList } from "./sidebar.js";
import { showTitle } from "./title.js";
import { showTranscript } from "./transcript.js";

/**
 * @typedef {object} Context
 * @property {Thread} thread
 * @property {Draft} draft
 * @property {AbortSignal} signal Aborts when the user leaves the thread.
 * @property {(runId: string) => void} inspect
 * @property {(text: string) => void} rescue Keeps what was typed into a field that is going away.
 */

const PANES = [showTitle, showTranscript, showQueue, showReturned, showComposer, showAgentOf, showInspector];
const SPOKEN_LENGTH = 1000;

/**
 * @param {Thread} thread
 * @param {AbortSignal} signal
 */
export function showChat(thread, signal) {
  const draft = Draft.of(thread.id);

  /** @param {string} text */
  function rescue(text) {
    if (!text) return;
    draft.add(text);
    if (!signal.aborted) notify("draft", "The thread moved on while you were typing, so your text is in the composer.");
  }

  const context = { thread, draft, signal, inspect, rescue };
  const panes = PANES.map((show) => show(context));
  let drawn = thread.view;

  function draw() {
    const { view } = thread;
    for (const pane of panes) pane(view);
    if (listingOf(view) !== listingOf(drawn)) refreshThreads();
    speak(drawn, view);
    drawn = view;
  }

  withdraw("error", "draft");
  markCurrent(thread.id);
  const redraw = oncePerFrame(draw, signal);
  threadList.addEventListener("change", redraw, { signal });
  signal.addEventListener("abort", thread.watch(redraw));
  draw();
}

/**
 * It changes when the thread's line in the list does.
 *
 * @param {ThreadView} view
 */
function listingOf({ title, active_run, messages, error }) {
  return JSON.stringify([title, active_run?.id, messages.at(-1)?.id, error?.code]);
}

/**
 * A screen reader hears an answer once it has ended, and not word by word.
 *
 * @param {ThreadView} before
 * @param {ThreadView} view
 */
function speak(before, view) {
  const runId = before.active_run?.id;
  const ended = runId && runId !== view.active_run?.id && view.messages.findLast((m) => m.run_id === runId);
  if (ended && ended.status) announce(`${statusName(ended.status)}. ${textOf(ended.parts).slice(0, SPOKEN_LENGTH)}`);
  const asked = view.requests.find((request) => isForPerson(request) && !before.requests.includes(request));
  if (asked) announce(asked.kind === "approval" ? `${asked.name} needs your approval.` : "The agent has a question.");
}
