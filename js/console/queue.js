/** The messages that wait their turn. */

/** @import { Part, ThreadView } from "../src/index.js" */
/** @import { Context } from "./chat.js" */
/** @import { Row } from "./list.js" */

import { button, byId, h, setText } from "./dom.js";
import { edit } from "./editor.js";
import { badge, summaryOf, textOf } from "./format.js";
import { iconButton } from "./icons.js";
import { List } from "./list.js";
import { UNSETTLED, asMessage } from "./messages.js";
import { leaveToReturned, report } from "./notices.js";
import { isForPerson } from "./requests.js";

/**
 * @typedef {object} Entry
 * @property {string} key Its message's id, which it has while it is pending too.
 * @property {string} id What commands call it.
 * @property {Part[]} parts
 * @property {string} [pending] How far it has got, if it is not in the server's queue yet.
 * @property {number} position
 * @property {boolean} [isLast]
 */

/**
 * Whether a plain send would wait. One to a run that waits for a person interrupts it instead.
 *
 * @param {ThreadView} view
 */
export const willQueue = (view) => Boolean(view.active_run) && !view.requests.some(isForPerson);

/**
 * @param {Context} context
 * @returns {(view: ThreadView) => void}
 */
export function showQueue(context) {
  const { thread, signal } = context;
  /** @type {List<Entry>} */
  const list = new List(byId("queued"), ({ key }) => key, (entry) => queueRow(entry, context), byId("draft"));
  const hold = byId("hold-queue");
  hold.onclick = () => (thread.view.queue_held ? thread.releaseQueue() : thread.holdQueue()).catch(report);
  signal.addEventListener("abort", () => list.update([]));
  /** @type {unknown[]} */
  let drawn = [];

  return (view) => {
    const { queue, queue_held: isHeld } = view;
    const inputs = [queue, isHeld, view.pending, willQueue(view)];
    if (inputs.every((input, index) => input === drawn[index])) return;
    drawn = inputs;
    /** @type {Entry[]} */
    const entries = queue.map(({ run_id: id, message }, position) => {
      return { key: message.id, id, parts: message.parts, position, isLast: position === queue.length - 1 };
    });
    for (const send of willQueue(view) ? view.pending : []) {
      const { id, parts } = asMessage(send);
      entries.push({ key: id, id, parts, pending: UNSETTLED[send.state], position: entries.length });
    }
    list.update(entries);
    byId("queue").hidden = !entries.length && !isHeld;
    setText(byId("queue-title"), `${entries.length} queued${isHeld ? ", paused" : ""}`);
    setText(hold, isHeld ? "Resume" : "Pause");
  };
}

/**
 * @param {Entry} entry
 * @param {Context} context
 * @returns {Row<Entry>}
 */
function queueRow(entry, { thread, rescue }) {
  let unsaved = () => "";
  const save = (/** @type {string} */ text) => thread.editQueued(entry.id, text).catch(leaveToReturned);
  // They are never `disabled`, which would drop the focus of someone who moves a row to the top by keyboard.
  const up = iconButton("up", "Move up", () => entry.position && move(-1));
  const down = iconButton("down", "Move down", () => entry.isLast || move(1));
  const move = (/** @type {number} */ by) => thread.moveQueued(entry.id, entry.position + by).catch(report);
  const controls = [
    button("Send now", () => thread.promote(entry.id).catch(report), "quiet small"),
    up,
    down,
    iconButton("edit", "Edit", () => (unsaved = edit(element, textOf(entry.parts), save))),
  ];
  const remove = iconButton("close", "Remove", () => thread.cancel(entry.id).catch(report));
  const [summary, state] = [h("span", "clipped"), badge("queued")];
  /** @type {HTMLElement} */
  const element = h("li", {}, summary, state, ...controls, remove);
  return {
    element,
    update(current) {
      entry = current;
      setText(summary, summaryOf(entry.parts));
      setText(state, entry.pending ?? "");
      state.hidden = !entry.pending;
      for (const control of controls) control.hidden = Boolean(entry.pending);
      up.ariaDisabled = String(entry.position === 0);
      down.ariaDisabled = String(Boolean(entry.isLast));
    },
    dispose: () => rescue(unsaved()),
  };
}
