/** Editing a message where it stands. */

import { button, h } from "./dom.js";

/**
 * Enter submits, unless it adds a line or confirms a word for an input method.
 *
 * @param {KeyboardEvent} event
 */
export function isSubmitKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing;
}

/** @param {KeyboardEvent} event */
export function submitOnEnter(event) {
  if (!isSubmitKey(event) || !(event.target instanceof HTMLTextAreaElement)) return;
  event.preventDefault();
  event.target.form?.requestSubmit();
}

/**
 * Puts a form in place of a row's content until it is saved or cancelled.
 *
 * @param {HTMLElement} row
 * @param {string} text
 * @param {(text: string) => unknown} save
 * @returns {() => string} What has been typed and is neither saved nor cancelled, for a row that is being removed.
 */
export function edit(row, text, save) {
  const opener = document.activeElement;
  const field = h("textarea", { value: text, required: true, ariaLabel: "Edit the message" });
  const buttons = h("div", "buttons", h("button", "button primary small", "Save"), button("Cancel", close, "small"));
  const form = h("form", "editor", field, buttons);

  function close() {
    field.value = text;
    form.remove();
    row.classList.remove("editing");
    if (opener instanceof HTMLElement) opener.focus();
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    if (field.value !== text) save(field.value);
    close();
  };
  form.onkeydown = (event) => (event.key === "Escape" ? close() : submitOnEnter(event));
  row.classList.add("editing");
  row.append(form);
  field.focus();
  return () => (field.value === text ? "" : field.value);
}
