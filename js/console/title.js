/** The thread's name in the header, and the dialogs that rename and delete it. */

/** @import { ThreadView } from "../src/index.js" */
/** @import { Context } from "./chat.js" */

import { byId, setText } from "./dom.js";
import { summaryOf } from "./format.js";
import { report } from "./notices.js";
import { previewOf, refreshThreads } from "./sidebar.js";

/**
 * @param {Context} context
 * @returns {(view: ThreadView) => void}
 */
export function showTitle({ thread, signal }) {
  const field = byId("thread-title", HTMLInputElement);

  async function manage() {
    field.value = thread.view.title ?? "";
    field.placeholder = byId("title").textContent ?? "";
    const choice = await ask("thread-dialog");
    if (choice === "rename") await thread.update({ title: field.value.trim() || null });
    if (choice !== "delete" || (await ask("delete-dialog")) !== "delete") return;
    await thread.delete();
    refreshThreads();
    if (!signal.aborted) location.hash = "";
  }

  byId("edit-thread").onclick = () => manage().catch(report);
  return ({ id, title, messages, has_more, seq }) => {
    const opening = has_more ? previewOf(id) : messages[0] && summaryOf(messages[0].parts);
    const name = title || opening || (seq ? id : "New thread");
    setText(byId("title"), name);
    setText(byId("page-title"), seq ? `${name} · Threadline` : "Threadline");
    byId("edit-thread").hidden = !seq;
  };
}

/**
 * @param {string} id That of a dialog.
 * @returns {Promise<string>} The value of the button that closed it.
 */
function ask(id) {
  const dialog = byId(id, HTMLDialogElement);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}
