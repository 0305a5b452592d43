/** A thread: its live view, which joins what the server has with what the outbox holds, and its commands. */

/** @import { Entry, Outbox } from "./outbox.js" */
/** @import { Saved } from "./storage.js" */
/** @import { Supervisor } from "./supervisor.js" */
/** @import { Tool } from "./tools.js" */
/** @import { Message, PendingSend, Receipt, ReturnedDraft, ThreadView } from "./types.js" */

import { newId } from "./digest.js";
import { ThreadlineError, clientError } from "./errors.js";
import { inputsOf, textOf } from "./fold.js";
import { threadPath } from "./http.js";
import { isOpen } from "./outbox.js";
import { ThreadReader } from "./thread-reader.js";
import { ToolCalls } from "./tools.js";
import { Watchers } from "./watchers.js";

/**
 * @typedef {object} SendOptions
 * @property {File[]} [files]
 * @property {string} [agent]
 * @property {"queue" | "interrupt" | "steer" | "reject"} [ifBusy]
 * @property {unknown} [context]
 * @property {string} [replaces] The id of the returned draft that this is made from.
 * @property {string} [id] For the command and its message, if you keep an outbox of your own.
 */

export class Thread {
  #supervisor;
  #outbox;
  #reader;
  #toolCalls;
  #watchers;
  /** @type {ThreadView | undefined} */
  #view;
  /** @type {{ version: number, entries: Entry[], pending: PendingSend[], returned: ReturnedDraft[] }} */
  #drafts = { version: -1, entries: [], pending: [], returned: [] };

  /**
   * Use `client.thread(id)`.
   *
   * @param {string} id
   * @param {Supervisor} supervisor
   * @param {Outbox} outbox
   * @param {Record<string, Tool>} tools
   */
  constructor(id, supervisor, outbox, tools) {
    /** @readonly */
    this.id = id;
    this.#supervisor = supervisor;
    this.#outbox = outbox;
    this.#reader = new ThreadReader(supervisor, id, () => this.#onRead());
    this.#toolCalls = new ToolCalls(outbox, tools, id, () => this.watch(() => {}));
    this.#watchers = new Watchers(
      () => this.view,
      (signal) => {
        void this.#reader.read(signal);
        const stops = [
          outbox.watchers.add(() => this.#reconcile()),
          supervisor.watchers.add((state) => state === "closed" && this.#toolCalls.update({ requests: [] })),
        ];
        signal.addEventListener("abort", () => stops.forEach((stop) => stop()));
      },
    );
  }

  /**
   * The same object until something changes. It follows the server only while the thread is watched.
   *
   * @returns {ThreadView}
   */
  get view() {
    const { snapshot, fresh, error } = this.#reader;
    const { pending, returned } = this.#currentDrafts();
    if (this.#view?.pending !== pending || this.#view.returned !== returned) {
      this.#view = { ...snapshot, fresh, error, pending, returned };
    }
    return this.#view;
  }

  /**
   * Calls the listener now and after each change, until the function that it returns is called.
   *
   * @param {(view: ThreadView) => void} listener
   * @returns {() => void}
   */
  watch(listener) {
    return this.#watchers.add(listener);
  }

  /** Adds a page of older messages to the view, if it `has_more`. */
  loadOlder() {
    return this.#reader.loadOlder();
  }

  /**
   * The message is in `view.pending` when this returns. If it fails, its draft is in `view.returned`.
   *
   * @param {string} text
   * @param {SendOptions} [options]
   * @returns {Promise<Receipt>}
   */
  async send(text, { files = [], agent, ifBusy, context, replaces, id = newId() } = {}) {
    const old = replaces ? this.#outbox.get(replaces) : undefined;
    if (old?.saved.returned?.outcome === "unknown" && old.saved.command.type !== "edit_queued") {
      const { command, files: oldFiles } = old.saved;
      const hasSameFiles = files.length === oldFiles.length && files.every((file, index) => file === oldFiles[index]);
      if (draftText(old.saved) === text && hasSameFiles) return this.#outbox.submit(this.id, command, files);
      // The send goes after the cancel, and has the same faults to report.
      this.#submit("cancel", { command_id: replaces }).catch(() => {});
    }
    const interrupts = ifBusy === "interrupt" ? this.#meantRun() : undefined;
    const command = { id, type: "send", message_id: id, text, agent, context, if_busy: ifBusy, interrupts };
    const receipt = this.#outbox.submit(this.id, command, files);
    if (replaces) this.dismiss(replaces);
    return receipt;
  }

  /** @param {string} draftId */
  dismiss(draftId) {
    const entry = this.#outbox.get(draftId);
    if (entry?.saved.returned) this.#outbox.remove(entry);
  }

  /**
   * Stops a run, or takes back a message that is queued, steering or pending. A pending one's draft returns at once.
   *
   * @param {string} id That of a run, or of a send.
   * @param {{ holdQueue?: boolean }} [options]
   */
  cancel(id, { holdQueue } = {}) {
    const entry = this.#outbox.get(id);
    const receipt = this.#submit("cancel", { ...this.#name(id), hold_queue: holdQueue });
    if (entry && isPending(entry)) {
      this.#outbox.handBack(entry, clientError("command_cancelled", "The message was cancelled."), "cancelled");
    }
    return receipt;
  }

  /**
   * Cancels the active run, or the send that is about to start one.
   *
   * @param {{ holdQueue?: boolean }} [options]
   * @returns {Promise<Receipt | null>} Null if there was nothing to stop.
   */
  async stop(options) {
    let id = this.#meantRun();
    if (!this.#watchers.isActive || !(id || this.#reader.fresh)) {
      const snapshot = await this.#supervisor.get(threadPath(this.id)).catch((error) => {
        if (error.code !== "thread_not_found") throw error;
      });
      const unanswered = this.#outbox.of(this.id).find((entry) => isPending(entry) && isOpen(entry.saved));
      id = snapshot?.active_run?.id ?? unanswered?.saved.id;
    }
    return id ? this.cancel(id, options) : null;
  }

  /**
   * "Send now": interrupts the run that the view shows, and starts this one.
   *
   * @param {string} id That of a queued run, or of its send.
   */
  promote(id) {
    return this.#submit("promote", { ...this.#name(id), interrupts: this.#meantRun() });
  }

  /**
   * Replaces the text, and keeps the attachments that the view shows.
   *
   * @param {string} id That of a queued run, or of its send.
   * @param {string} text
   */
  editQueued(id, text) {
    const message = this.#reader.snapshot.queue.find((queued) => queued.run_id === id)?.message ?? this.#find(id);
    return this.#submit("edit_queued", { ...this.#name(id), parts: withText(message, text) });
  }

  /**
   * @param {string} id That of a queued run, or of its send.
   * @param {number} position From 0.
   */
  moveQueued(id, position) {
    return this.#submit("move_queued", { ...this.#name(id), position });
  }

  holdQueue() {
    return this.#submit("hold_queue");
  }

  releaseQueue() {
    return this.#submit("release_queue");
  }

  /**
   * @param {string} requestId
   * @param {{ approved: boolean } | { value: unknown } | { error: string }} answer
   */
  respond(requestId, answer) {
    return this.#submit("respond", { ...answer, request_id: requestId });
  }

  /** @param {string} messageId */
  regenerate(messageId) {
    return this.#submit("regenerate", { message_id: messageId });
  }

  /**
   * Asks something else in a message's place, on a new branch, and keeps the attachments that the view shows.
   *
   * @param {string} messageId
   * @param {string} text
   */
  rewrite(messageId, text) {
    const id = newId();
    const parts = withText(this.#find(messageId), text);
    return this.#submit("rewrite_message", { id, message_id: messageId, new_message_id: id, parts });
  }

  /** @param {string} messageId */
  switchBranch(messageId) {
    return this.#submit("switch_branch", { message_id: messageId });
  }

  /** @param {{ title?: string | null, metadata?: Record<string, unknown> }} changes */
  update({ title, metadata }) {
    return this.#submit("update_thread", { title, metadata });
  }

  async delete() {
    await this.#supervisor.retry((link) => link.request(threadPath(this.id), { method: "DELETE" }));
    for (const { saved } of this.#outbox.of(this.id)) this.dismiss(saved.id);
  }

  /**
   * @param {string} type
   * @param {object} [fields]
   */
  #submit(type, fields) {
    return this.#outbox.submit(this.id, { id: newId(), type, ...fields });
  }

  /**
   * This client gives a send and its message one id, so a message's id names its run too.
   *
   * @param {string} id
   */
  #name(id) {
    return this.#outbox.get(id)?.saved.thread_id === this.id || this.#find(id) ? { command_id: id } : { run_id: id };
  }

  /** The run that the user sees as current, counting what they have asked for and the view has yet to show. */
  #meantRun() {
    if (!this.#watchers.isActive) return undefined;
    let id = this.#reader.snapshot.active_run?.id;
    for (const entry of this.#outbox.of(this.id)) {
      const { command } = entry.saved;
      if (command.type === "promote") id = command.run_id ?? command.command_id;
      else if (isPending(entry) && (!id || command.if_busy === "interrupt")) id = command.id;
    }
    return id;
  }

  /** @param {string} id */
  #find(id) {
    const { messages, steering, queue } = this.#reader.snapshot;
    const isIt = (/** @type {Message} */ message) => message.id === id;
    return messages.findLast(isIt) ?? steering.find(isIt) ?? queue.flatMap(inputsOf).find(isIt);
  }

  #onRead() {
    this.#view = undefined;
    this.#reconcile();
    if (this.#reader.fresh) this.#toolCalls.update(this.#reader.snapshot);
  }

  /** Retires the drafts that the snapshot has reached, before any listener sees a message twice. */
  #reconcile() {
    const { seq, messages } = this.#reader.snapshot;
    for (const entry of this.#currentDrafts().entries) {
      const { id, receipt, returned } = entry.saved;
      // A cancel that is on its way will remove a queued message, and then only the draft has its text.
      const isShown = returned?.outcome === "cancelled" ? messages.some((m) => m.id === id) : Boolean(this.#find(id));
      if (isShown && !entry.isShown) {
        entry.isShown = true;
        this.#drafts.version = -1;
      }
      const isSettled = receipt ? seq >= receipt.seq : isShown && returned && returned.outcome !== "refused";
      if (isSettled && this.#outbox.get(id) === entry) this.#outbox.remove(entry);
    }
    this.#watchers.notify();
  }

  #currentDrafts() {
    const { version } = this.#outbox;
    if (this.#drafts.version === version) return this.#drafts;
    const entries = this.#outbox.of(this.id);
    /** @type {PendingSend[]} */
    const pending = [];
    /** @type {ReturnedDraft[]} */
    const returned = [];
    for (const entry of entries) {
      const { id, files, receipt, returned: why } = entry.saved;
      const draft = { id, text: draftText(entry.saved), files };
      if (why) returned.push({ ...draft, error: new ThreadlineError(why.problem), outcome: why.outcome });
      const state = receipt ? "accepted" : entry.isSending ? "sending" : "waiting";
      if (isPending(entry)) pending.push({ ...draft, state });
    }
    const old = this.#drafts;
    this.#drafts = { version, entries, pending: keep(old.pending, pending), returned: keep(old.returned, returned) };
    return this.#drafts;
  }
}

/** @param {Entry} entry */
function isPending({ saved, isShown }) {
  return saved.command.type === "send" && !saved.returned && !isShown;
}

/**
 * @param {Saved} saved
 * @returns {string}
 */
function draftText({ command }) {
  return command.text ?? textOf(command.parts ?? []);
}

/**
 * @param {Message | undefined} message
 * @param {string} text
 */
function withText(message, text) {
  return [{ type: "text", text }, ...(message?.parts ?? []).filter((part) => part.type !== "text")];
}

/**
 * The old list if the new one says the same, so that another thread's commands redraw nothing here.
 *
 * @template T
 * @param {T[]} old
 * @param {T[]} current
 */
function keep(old, current) {
  return JSON.stringify(old) === JSON.stringify(current) ? old : current;
}
