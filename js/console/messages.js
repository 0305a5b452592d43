/** A message in the transcript: the user's, or an answer. */

/** @import { Message, PendingSend, RunRequest } from "../src/index.js" */
/** @import { Context } from "./chat.js" */
/** @import { FilePart } from "./files.js" */
/** @import { Row } from "./list.js" */
/** @import { ShownPart } from "./parts.js" */

import { button, fill, h, paged } from "./dom.js";
import { edit } from "./editor.js";
import { fileRow } from "./files.js";
import { badge, textOf } from "./format.js";
import { icon, iconButton } from "./icons.js";
import { List } from "./list.js";
import { announce, leaveToReturned, report } from "./notices.js";
import { dataCard, partRow } from "./parts.js";
import { requestRow } from "./requests.js";
import { client } from "./server.js";

/** @typedef {Message & { unsettled?: PendingSend["state"] | "steering", requests?: RunRequest[] }} ShownMessage */

export const UNSETTLED = {
  waiting: "Waiting to send",
  sending: "Sending",
  accepted: "Sent",
  steering: "Offered to the run",
};
const COPIED_MS = 1500;

/**
 * A pending send has the id of the message that it becomes, so one row shows both and never blinks.
 *
 * @param {PendingSend} send
 * @returns {ShownMessage}
 */
export function asMessage({ id, text, files, state }) {
  const attached = files.map((file) => ({ type: "file", name: file.name, media_type: file.type, file }));
  const parts = [{ type: "text", text }, ...attached];
  return { id, parent_id: null, role: "user", run_id: null, parts, unsettled: state };
}

/**
 * @param {ShownMessage} first
 * @param {Context} context
 * @returns {Row<ShownMessage>}
 */
export function userRow({ id, parts }, { thread, rescue }) {
  const text = textOf(parts);
  const attached = parts.filter((part) => part.type === "file");
  const gallery = h("ul", { className: "files", hidden: !attached.length });
  /** @type {List<FilePart>} */
  const files = new List(gallery, (_, index) => index, fileRow);
  files.update(attached);
  const data = parts.filter((part) => part.type === "data").map(dataCard);
  const body = h("div", "parts", gallery, ...data, text && paged("div", "bubble", text));
  const footer = h("footer");
  const element = h("article", { className: "message user", ariaLabel: "You" }, body, footer);
  let unsaved = () => "";
  const rewrite = () => (unsaved = edit(element, text, (edited) => thread.rewrite(id, edited).catch(leaveToReturned)));
  const cancel = button("Cancel", () => thread.cancel(id).catch(report), "quiet small");
  const actions = h("div", "actions", copyButton(() => text), iconButton("edit", "Edit", rewrite));
  return {
    element,
    update(message) {
      const { unsettled } = message;
      element.classList.toggle("unsettled", Boolean(unsettled));
      if (unsettled) fill(footer, badge("queued", UNSETTLED[unsettled]), cancel);
      else fill(footer, actions, branches(message, thread));
    },
    dispose() {
      files.update([]);
      rescue(unsaved());
    },
  };
}

/**
 * @param {ShownMessage} message
 * @param {Context} context
 * @returns {Row<ShownMessage>}
 */
export function answerRow(message, context) {
  const { thread, inspect } = context;
  const runId = message.run_id ?? "";
  const [body, waits, footer] = [h("div", "parts"), h("div", "parts waits"), h("footer")];
  const element = h("article", { className: "message assistant", ariaLabel: "Agent", tabIndex: -1 });
  element.append(body, waits, footer);
  /** @type {List<ShownPart>} */
  const parts = new List(body, (part, index) => part.id ?? index, (part) => partRow(part, context));
  /** @type {List<RunRequest>} */
  const requests = new List(waits, (request) => request.request_id, (request) => requestRow(request, context));
  const actions = h(
    "div",
    "actions",
    copyButton(() => textOf(message.parts)),
    iconButton("redo", "Answer again", () => thread.regenerate(message.id).catch(report)),
    iconButton("timeline", "Inspect this run", () => inspect(runId)),
  );
  let drawnFooter = "";

  async function explainFailure() {
    const { error } = await client.run(runId).get();
    if (error) footer.before(h("p", "callout", `${error.message} (${error.code})`));
  }

  return {
    element,
    update(current) {
      message = current;
      const { status = "completed", requests: open = [] } = message;
      parts.update(shownParts(message));
      requests.update(open.filter(({ kind }) => kind !== "approval"));
      const wantedFooter = `${status} ${message.siblings}`;
      if (wantedFooter === drawnFooter) return;
      drawnFooter = wantedFooter;
      if (status === "failed" && element.dataset.status !== status) explainFailure().catch(report);
      element.dataset.status = status;
      const isLive = status === "running" || status === "waiting";
      fill(footer, status !== "completed" && badge(status), branches(message, thread), !isLive && actions);
    },
    dispose() {
      parts.update([]);
      requests.update([]);
    },
  };
}

/**
 * @param {ShownMessage} message
 * @returns {ShownPart[]}
 */
function shownParts({ parts, status, requests = [] }) {
  return parts.map((part, index) => {
    const approval = requests.find(({ kind, part_id }) => kind === "approval" && part_id === part.id);
    if (approval) return { ...part, approval };
    const isGrowing = status === "running" && index === parts.length - 1 && "text" in part;
    return isGrowing ? { ...part, isGrowing } : part;
  });
}

/**
 * @param {Message} message
 * @param {Context["thread"]} thread
 */
function branches({ id, siblings = [] }, thread) {
  if (siblings.length < 2) return null;
  const index = siblings.indexOf(id);
  const [previous, next] = [siblings[index - 1], siblings[index + 1]];
  const back = iconButton("left", "Previous branch", () => thread.switchBranch(previous).catch(report));
  const forth = iconButton("chevron", "Next branch", () => thread.switchBranch(next).catch(report));
  back.disabled = !previous;
  forth.disabled = !next;
  return h("div", "branches", back, `${index + 1} / ${siblings.length}`, forth);
}

/** @param {() => string} text */
function copyButton(text) {
  const control = iconButton("copy", "Copy", async () => {
    await navigator.clipboard.writeText(text());
    announce("Copied.");
    fill(control, icon("check"));
    setTimeout(() => fill(control, icon("copy")), COPIED_MS);
  });
  control.hidden = !isSecureContext; // Only there does a page have a clipboard.
  return control;
}
