/** Making elements. Strings always become text nodes, so nothing given here can be taken for markup. */

/** @typedef {Node | string | false | null | undefined} Child */

const PAGE_LENGTH = 20_000;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} [properties] A string is its class.
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [type]
 */
export function byId(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof (type ?? HTMLElement))) throw new Error(`index.html has no #${id} of the expected type.`);
  return /** @type {T} */ (element);
}

/**
 * Leaves equal text alone, which keeps a selection and spares a screen reader.
 *
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {string} [style]
 */
export function button(label, onclick, style = "") {
  return h("button", { type: "button", className: `button ${style}`, onclick }, label);
}

/**
 * Text that may run to megabytes, a page at a time.
 *
 * @param {"div" | "pre"} tag
 * @param {string} className
 * @param {string} text
 */
export function paged(tag, className, text) {
  let shown = PAGE_LENGTH;
  const element = h(tag, className, text.slice(0, shown));
  if (text.length <= shown) return element;
  const showMore = () => {
    more.before(text.slice(shown, (shown += PAGE_LENGTH)));
    more.hidden = shown >= text.length;
  };
  const more = element.appendChild(button("Show more", showMore, "small"));
  return element;
}

/**
 * Returns a function that asks for `draw` to be called, once, before the next frame.
 *
 * @param {() => void} draw
 * @param {AbortSignal} signal
 */
export function oncePerFrame(draw, signal) {
  let request = 0;
  return () => {
    request ||= requestAnimationFrame(() => {
      request = 0;
      if (!signal.aborted) draw();
    });
  };
}
