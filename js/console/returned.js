/** Messages that came back unsent, beside whatever has been typed since. */

/** @import { ReturnedDraft, ThreadView } from "../src/index.js" */
/** @import { Context } from "./chat.js" */

import { chosenAgent } from "./agents.js";
import { button, byId, h } from "./dom.js";
import { gist } from "./format.js";
import { List } from "./list.js";
import { announce, leaveToReturned } from "./notices.js";

/**
 * @param {Context} context
 * @returns {(view: ThreadView) => void}
 */
export function showReturned({ thread, draft, signal }) {
  const list = new List(byId("returned"), ({ id, outcome }) => id + outcome, returnedRow, byId("draft"));
  // One that is being edited stays in the outbox until it is sent, so that a reload cannot lose its files.
  const draw = () => {
    draft.recoverFiles(thread.view.returned);
    list.update(thread.view.returned.filter(({ id }) => id !== draft.replaces));
  };

  /** @param {ReturnedDraft} returned */
  function returnedRow({ id, text, files, error, outcome }) {
    const reason = {
      cancelled: "You took this back.",
      refused: `Not sent. ${error.message}`,
      unknown: "This may or may not have arrived. Sending it again cannot duplicate it.",
    }[outcome];
    const sendAgain = () => thread.send(text, { files, agent: chosenAgent(), replaces: id }).catch(leaveToReturned);
    const takeUp = () => {
      draft.add(draft.text.includes(text) ? "" : text, files);
      draft.change({ replaces: id });
      byId("draft").focus();
    };
    announce(reason);
    const buttons = [
      button("Send again", sendAgain, "small"),
      button("Edit", takeUp, "small"),
      button("Discard", () => thread.dismiss(id), "quiet small"),
    ];
    const summary = h("p", "clipped", gist([text, ...files.map(({ name }) => `[${name}]`)].join(" ")));
    return { element: h("li", {}, h("small", {}, reason), summary, h("div", "buttons", ...buttons)) };
  }

  draft.addEventListener("change", draw, { signal });
  signal.addEventListener("abort", () => list.update([]));
  return draw;
}
