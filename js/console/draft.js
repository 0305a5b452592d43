/** What has been typed into a thread and not sent. Its text outlives a reload; its files, a look at another thread. */

import { storageKey } from "./server.js";

/** @type {Map<string, Draft>} */
const drafts = new Map();

export class Draft extends EventTarget {
  /** @type {File[]} */
  files = [];
  /** @type {string | undefined} The returned draft that this one was made from. */
  replaces;
  text;
  #key;

  /** @param {string} threadId */
  static of(threadId) {
    const draft = drafts.get(threadId) ?? new Draft(threadId);
    drafts.set(threadId, draft);
    return draft;
  }

  /** @param {string} threadId */
  constructor(threadId) {
    super();
    this.#key = storageKey(`draft:${threadId}`);
    this.text = sessionStorage.getItem(this.#key) ?? "";
  }

  get isEmpty() {
    return !this.text.trim() && !this.files.length;
  }

  /** @param {{ text?: string, files?: File[], replaces?: string }} changes */
  change(changes) {
    Object.assign(this, changes);
    if (this.isEmpty) this.replaces = undefined;
    this.dispatchEvent(new Event("change"));
    if (this.text) sessionStorage.setItem(this.#key, this.text);
    else sessionStorage.removeItem(this.#key);
  }

  /**
   * Adds to what is there, and never replaces it.
   *
   * @param {string} text
   * @param {File[]} [files]
   */
  add(text, files = []) {
    const joined = [this.text, text].filter(Boolean).join("\n\n");
    this.change({ text: joined, files: [...new Set([...this.files, ...files])] });
  }
}
