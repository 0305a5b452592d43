/** Listeners, and the work that goes on for as long as there is one. */

/** @template T */
export class Watchers {
  /** @type {Set<{ listener: (value: T) => void, seen?: T }>} */
  #watchers = new Set();
  /** @type {AbortController | undefined} */
  #work;
  /** @type {PromiseWithResolvers<void> | undefined} */
  #change;
  #current;
  #start;

  /**
   * @param {() => T} current Keeps its value's identity until something changes.
   * @param {(signal: AbortSignal) => void} [start] Called for the first listener. The signal aborts after the last.
   */
  constructor(current, start) {
    this.#current = current;
    this.#start = start;
  }

  get isActive() {
    return this.#work !== undefined;
  }

  /** @param {(value: T) => void} listener */
  add(listener) {
    const watcher = { listener };
    this.#watchers.add(watcher);
    if (!this.#work) {
      this.#work = new AbortController();
      this.#start?.(this.#work.signal);
    }
    this.#tell(watcher);
    return () => {
      this.#watchers.delete(watcher);
      // Deferred, so that a view which is replaced in one step, as React's are, keeps its reader.
      queueMicrotask(() => {
        if (this.#watchers.size) return;
        this.#work?.abort();
        this.#work = undefined;
      });
    };
  }

  notify() {
    this.#change?.resolve();
    this.#change = undefined;
    for (const watcher of this.#watchers) this.#tell(watcher);
  }

  /** Resolves at the next `notify`. */
  changed() {
    return (this.#change ??= deferred()).promise;
  }

  /** @param {{ listener: (value: T) => void, seen?: T }} watcher */
  #tell(watcher) {
    const value = this.#current();
    if (value === watcher.seen) return;
    watcher.seen = value;
    try {
      watcher.listener(value);
    } catch (error) {
      // As with an event listener: it is reported untouched, and stops neither the reader nor the other listeners.
      queueMicrotask(() => {
        throw error;
      });
    }
  }
}

/**
 * `Promise.withResolvers`, which Node 20 lacks.
 *
 * @template T
 * @returns {PromiseWithResolvers<T>}
 */
export function deferred() {
  const result = /** @type {PromiseWithResolvers<T>} */ ({});
  result.promise = new Promise((resolve, reject) => Object.assign(result, { resolve, reject }));
  return result;
}
