/** What has been typed into a thread and not sent. Its files outlive a look at another thread; the rest, a reload. */

import { storageKey } from "./server.js";

/** @type {Map<string, Draft>} */
const drafts = new Map();

export class Draft extends EventTarget {
  /** @type {File[]} */
  files = [];
  /** @type {string | undefined} The returned draft that this one was made from. */
  replaces;
  /** @type {string} */
  text;
  #key;
  /** A reload took its files, and the returned draft that it was made from still has them. */
  #lacksFiles;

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
    const { text = "", replaces } = JSON.parse(sessionStorage.getItem(this.#key) ?? "{}");
    this.text = text;
    this.replaces = replaces;
    this.#lacksFiles = Boolean(replaces);
  }

  get isEmpty() {
    return !this.text.trim() && !this.files.length;
  }

  /** @param {{ text?: string, files?: File[], replaces?: string }} changes */
  change(changes) {
    Object.assign(this, changes);
    if (this.isEmpty) this.replaces = undefined;
    this.dispatchEvent(new Event("change"));
    if (this.text) sessionStorage.setItem(this.#key, JSON.stringify({ text: this.text, replaces: this.replaces }));
    else sessionStorage.removeItem(this.#key);
  }

  /** @param {{ id: string, files: File[] }[]} returned */
  recoverFiles(returned) {
    const source = this.#lacksFiles && returned.find(({ id }) => id === this.replaces);
    if (!source) return;
    this.#lacksFiles = false;
    this.add("", source.files);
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
