/** Values as people read them. */

/** @import { Part } from "../src/index.js" */

import { h, paged } from "./dom.js";

/** @type {Record<string, string>} */
const STATUS_NAMES = { cancelled: "Stopped", outcome_unknown: "Outcome unknown", not_started: "Not started" };
const GIST_LENGTH = 160;
const DAY_MS = 86_400_000;
const hours = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const days = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** @param {string} status That of a run or of a tool. */
export function statusName(status) {
  return STATUS_NAMES[status] ?? status[0].toUpperCase() + status.slice(1);
}

/**
 * @param {string} status
 * @param {string} [label]
 */
export function badge(status, label = statusName(status)) {
  const element = h("span", "status", label);
  element.dataset.status = status;
  return element;
}

/** @param {Part[]} parts */
export function textOf(parts) {
  return parts.map((part) => (part.type === "text" ? part.text : "")).join("");
}

/**
 * One line that says what a message is.
 *
 * @param {Part[]} parts
 */
export function summaryOf(parts) {
  const names = parts.flatMap((part) => (part.type === "text" ? [] : [`[${part.name ?? part.type}]`]));
  return gist([textOf(parts), ...names].join(" "));
}

/** @param {unknown} value */
export function gist(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value ?? null);
  return text.slice(0, GIST_LENGTH).replace(/\s+/g, " ").trim();
}

/** @param {unknown} value */
export function json(value) {
  return paged("pre", "json", typeof value === "string" ? value : JSON.stringify(value ?? null, null, 2));
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 100_000) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 6_000_000) return `${Math.round(ms / 60_000)} min`;
  return ms < 2 * DAY_MS ? `${Math.round(ms / 3_600_000)} h` : `${Math.round(ms / DAY_MS)} d`;
}

/** @param {string} time */
export function timeOrDay(time) {
  const date = new Date(time);
  return (date.toDateString() === new Date().toDateString() ? hours : days).format(date);
}
