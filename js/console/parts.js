/** The parts of an answer. */

/** @import { Part, RunRequest } from "../src/index.js" */
/** @import { Context } from "./chat.js" */
/** @import { IconName } from "./icons.js" */
/** @import { Row } from "./list.js" */

import { fill, h, setText } from "./dom.js";
import { fileRow } from "./files.js";
import { badge, gist, json } from "./format.js";
import { icon } from "./icons.js";
import { Prose } from "./prose.js";
import { approvalForm } from "./requests.js";

/** @typedef {Part & { isGrowing?: boolean, approval?: RunRequest }} ShownPart */

/**
 * @param {ShownPart} part
 * @param {Context} context
 * @returns {Row<ShownPart>}
 */
export function partRow(part, context) {
  switch (part.type) {
    case "text": {
      const prose = new Prose();
      return { element: prose.element, update: ({ text = "", isGrowing }) => prose.update(text, !isGrowing) };
    }
    case "reasoning":
      return reasoningRow();
    case "tool":
      return toolRow(part, context);
    case "file": {
      const { element, dispose } = fileRow(part);
      return { element: h("ul", "files", element), dispose };
    }
    default:
      return { element: dataCard(part) };
  }
}

/** @param {Part} part */
export function dataCard(part) {
  const value = part.type === "data" ? part.data : part;
  return h("div", "card", disclosure("data", part.name ?? part.type, value, () => ({ Data: value })).element);
}

/** @returns {Row<ShownPart>} */
function reasoningRow() {
  const [label, preview, body] = [h("strong"), h("span", "clipped"), new Text()];
  return {
    element: h("details", "reasoning", h("summary", {}, icon("chevron"), label, preview), h("p", {}, body)),
    update({ text = "", isGrowing }) {
      setText(label, isGrowing ? "Thinking" : "Reasoning");
      setText(preview, gist(text));
      body.appendData(text.slice(body.length));
    },
  };
}

/**
 * @param {ShownPart} part
 * @param {Context} context
 * @returns {Row<ShownPart>}
 */
function toolRow(part, { thread }) {
  const fields = () => ({ Arguments: part.arguments, ...("result" in part && { Result: part.result }) });
  const details = disclosure("tool", part.name ?? "tool", part.arguments, fields);
  const element = h("div", "card", details.element);
  /** @type {HTMLElement | undefined} */
  let form;
  return {
    element,
    update(current) {
      part = current;
      const { approval, status = "pending" } = part;
      fill(details.status, approval ? badge("waiting", "Needs approval") : badge(status));
      // Nobody should approve arguments that they have seen only the start of.
      if (Boolean(approval) !== Boolean(form)) details.element.open = Boolean(approval);
      form?.remove();
      form = approval && element.appendChild(approvalForm(approval, thread));
      details.refresh();
    },
  };
}

/**
 * A line that opens onto JSON, which is formatted only then.
 *
 * @param {IconName} symbol
 * @param {string} name
 * @param {unknown} preview
 * @param {() => Record<string, unknown>} fields
 */
function disclosure(symbol, name, preview, fields) {
  const status = h("span", "slot");
  const body = h("dl", { tabIndex: 0 });
  const title = [icon(symbol), h("code", "name clipped", name), h("code", "gist clipped", gist(preview))];
  const element = h("details", { ontoggle: refresh }, h("summary", {}, ...title, status, icon("chevron")), body);

  function refresh() {
    if (!element.open) return;
    fill(body, ...Object.entries(fields()).flatMap(([label, value]) => [h("dt", {}, label), h("dd", {}, json(value))]));
  }

  return { element, status, refresh };
}
