/** An attachment in a message: a picture, or a button that saves the file. */

/** @import { Part } from "../src/index.js" */
/** @import { Row } from "./list.js" */

import { fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { report } from "./notices.js";
import { client } from "./server.js";

/** @typedef {Part & { file?: File }} FilePart One that is still pending has the file itself. */

/** An object URL has the page's origin, so it is given no type that can hold a script, as SVG and HTML can. */
const PICTURE = /^image\/(png|jpeg|gif|webp)$/;

/**
 * @param {FilePart} part
 * @returns {Row<FilePart>}
 */
export function fileRow({ file, sha256 = "", name = "file", media_type = "" }) {
  const label = () => [icon("file"), h("span", "clipped", name)];
  const onclick = () => save().catch(report);
  const control = h("button", { className: "file", title: `Save ${name}`, onclick }, ...label());
  /** @type {string | undefined} */
  let url;
  let isGone = false;

  async function load() {
    const blob = file ?? (await client.download(sha256));
    const isPicture = PICTURE.test(blob.type);
    if (!isGone) url ??= URL.createObjectURL(isPicture ? blob : new Blob([blob], { type: "application/octet-stream" }));
    return isPicture;
  }

  async function save() {
    if (!url) await load();
    if (url) h("a", { href: url, download: name }).click();
  }

  async function showPicture() {
    const onerror = () => fill(control, ...label());
    if ((await load()) && url) fill(control, h("img", { src: url, alt: name, onerror }));
  }

  if (PICTURE.test(media_type)) showPicture().catch(report);
  return {
    element: h("li", {}, control),
    dispose() {
      isGone = true;
      if (url) URL.revokeObjectURL(url);
    },
  };
}
