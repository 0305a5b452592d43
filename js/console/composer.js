/** The composer. It is never disabled: during a run it queues or interrupts, and offline its sends wait. */

/** @import { SendOptions, ThreadView } from "../src/index.js" */
/** @import { Context } from "./chat.js" */

import { chosenAgent } from "./agents.js";
import { byId, h, setText } from "./dom.js";
import { isSubmitKey } from "./editor.js";
import { icon, iconButton } from "./icons.js";
import { List } from "./list.js";
import { leaveToReturned, report, withdraw } from "./notices.js";
import { willQueue } from "./queue.js";

/**
 * @param {Context} context
 * @returns {(view: ThreadView) => void}
 */
export function showComposer(context) {
  const { thread, draft, signal } = context;
  const field = byId("draft", HTMLTextAreaElement);
  const send = byId("send", HTMLButtonElement);
  const attachments = new List(byId("attachments"), (file) => file, attachmentRow, field);

  /** @param {File} file */
  function attachmentRow(file) {
    const detach = () => draft.change({ files: draft.files.filter((other) => other !== file) });
    const name = h("span", "clipped", file.name);
    return { element: h("li", "file", icon("file"), name, iconButton("close", `Remove ${file.name}`, detach)) };
  }

  /**
   * @param {string} text
   * @param {SendOptions} [options]
   */
  function post(text, options) {
    withdraw("error", "draft");
    thread.send(text, { agent: chosenAgent(), ...options }).catch(leaveToReturned);
    field.focus();
  }

  /** @param {SendOptions["ifBusy"]} [ifBusy] */
  function submit(ifBusy) {
    if (draft.isEmpty) return;
    post(draft.text, { files: draft.files, replaces: draft.replaces, ifBusy });
    draft.change({ text: "", files: [] });
  }

  function draw() {
    const { view } = thread;
    if (field.value !== draft.text) field.value = draft.text;
    attachments.update(draft.files);
    send.disabled = draft.isEmpty;
    setText(send, willQueue(view) ? "Queue" : "Send");
    byId("send-now").hidden = !willQueue(view) || draft.isEmpty;
    byId("stop").hidden = !view.active_run;
  }

  field.oninput = () => draft.change({ text: field.value });
  field.onkeydown = (event) => {
    if (!isSubmitKey(event)) return;
    event.preventDefault();
    submit(event.ctrlKey || event.metaKey ? "interrupt" : undefined);
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  byId("send-now").onclick = () => submit("interrupt");
  byId("stop").onclick = () => {
    // Someone who presses Stop does not expect the next message to start.
    thread.stop({ holdQueue: thread.view.queue.length > 0 }).catch(report);
    field.focus();
  };
  for (const suggestion of byId("suggestions").querySelectorAll("button")) {
    suggestion.onclick = () => post(suggestion.value);
  }
  acceptFiles((files) => draft.add("", [...files]));
  draft.addEventListener("change", draw, { signal });
  signal.addEventListener("abort", () => attachments.update([]));
  return draw;
}

/**
 * From the picker, the clipboard, or a drop anywhere on the chat.
 *
 * @param {(files: FileList) => void} attach
 */
function acceptFiles(attach) {
  const [picker, chat] = [byId("file-picker", HTMLInputElement), byId("chat")];
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    if (picker.files) attach(picker.files);
    picker.value = "";
  };
  byId("draft").onpaste = (event) => {
    // Office programs put a picture of the text beside the text.
    if (!event.clipboardData?.files.length || event.clipboardData.types.includes("text/rtf")) return;
    event.preventDefault();
    attach(event.clipboardData.files);
  };
  chat.ondragover = (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    chat.classList.add("dropping");
  };
  chat.ondragleave = () => chat.classList.remove("dropping");
  chat.ondrop = (event) => {
    chat.classList.remove("dropping");
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  };
}
