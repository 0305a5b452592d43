/** Keeps an element's children in step with a list, touching only the rows whose item has changed. */

/**
 * @template T
 * @typedef {{ element: HTMLElement, update?: (item: T) => void, dispose?: () => void }} Row
 */

/** @template T */
export class List {
  /** @type {Map<unknown, { row: Row<T>, item?: T }>} */
  #entries = new Map();
  #parent;
  #keyOf;
  #create;
  #refuge;

  /**
   * @param {HTMLElement} parent
   * @param {(item: T, index: number) => unknown} keyOf
   * @param {(item: T) => Row<T>} create The row's `update` is called straight after.
   * @param {HTMLElement} [refuge] Takes the focus from a row that is removed.
   */
  constructor(parent, keyOf, create, refuge) {
    this.#parent = parent;
    this.#keyOf = keyOf;
    this.#create = create;
    this.#refuge = refuge;
  }

  /** @param {T[]} items */
  update(items) {
    const focused = document.activeElement;
    const keys = items.map(this.#keyOf);
    const kept = new Set(keys);
    for (const [key, { row }] of this.#entries) {
      if (kept.has(key)) continue;
      this.#entries.delete(key);
      row.dispose?.();
      row.element.remove();
    }
    let next = this.#parent.firstChild;
    for (const [index, item] of items.entries()) {
      let entry = this.#entries.get(keys[index]);
      if (!entry) this.#entries.set(keys[index], (entry = { row: this.#create(item) }));
      if (entry.item !== item) entry.row.update?.((entry.item = item));
      if (entry.row.element === next) next = next.nextSibling;
      else this.#parent.insertBefore(entry.row.element, next);
    }
    if (focused instanceof HTMLElement && focused !== document.body && document.activeElement === document.body) {
      (focused.isConnected ? focused : this.#refuge)?.focus({ preventScroll: true });
    }
  }
}
