/** The conversation, which stays scrolled to its end until the user leaves it. */

/** @import { ThreadView } from "../src/index.js" */
/** @import { Context } from "./chat.js" */
/** @import { ShownMessage } from "./messages.js" */

import { byId, setText } from "./dom.js";
import { answerRow, asMessage, userRow } from "./messages.js";
import { report } from "./notices.js";
import { PagedList } from "./paged-list.js";
import { willQueue } from "./queue.js";

const NEAR_END_PX = 40;
const NEAR_START_PX = 300;

/**
 * @param {Context} context
 * @returns {(view: ThreadView) => void}
 */
export function showTranscript(context) {
  const { thread, signal } = context;
  const [scroller, container, older] = [byId("scroller"), byId("messages"), byId("older")];
  /** @param {ShownMessage} message */
  const createRow = (message) => (message.role === "user" ? userRow : answerRow)(message, context);
  const list = new PagedList(container, createRow, scroller);
  const sends = new Set();
  let isPinned = true;
  let isLoading = false;
  let lastTop = 0;
  /** @type {string | undefined} */
  let firstId;

  /** @param {boolean} pinned */
  function pin(pinned) {
    byId("to-end").hidden = isPinned = pinned;
    if (pinned) scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  async function loadOlder() {
    if (isLoading) return;
    isLoading = true;
    await thread.loadOlder().catch(report);
    isLoading = false;
  }

  const resizes = new ResizeObserver(() => isPinned && pin(true));
  resizes.observe(scroller);
  resizes.observe(byId("transcript"));
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    const distance = scrollHeight - clientHeight - scrollTop;
    const wentUp = scrollTop < lastTop;
    // Growth moves the end away too, and shrinking moves the view up. Only the user does both.
    if (wentUp && distance > 1) isPinned = false;
    else if (distance < NEAR_END_PX) isPinned = true;
    byId("to-end").hidden = isPinned;
    lastTop = scrollTop;
    if (wentUp && scrollTop < NEAR_START_PX) void loadOlder();
  };
  older.onclick = loadOlder;
  byId("to-end").onclick = () => pin(true);
  pin(true);
  signal.addEventListener("abort", () => {
    resizes.disconnect();
    list.update([]);
  });

  return (view) => {
    const messages = shownMessages(view);
    const anchor = !isPinned && messages[0]?.id !== firstId ? container.querySelector(".message") : null;
    const anchorTop = anchor?.getBoundingClientRect().top ?? 0;
    firstId = messages[0]?.id;
    list.update(messages);
    older.hidden = !view.has_more;
    if (anchor?.isConnected) {
      scroller.scrollBy(0, anchor.getBoundingClientRect().top - anchorTop);
      lastTop = scroller.scrollTop; // The user may be back at the top before the event for this move arrives.
    }

    if (view.pending.some(({ id }) => !sends.has(id))) pin(true);
    for (const { id } of view.pending) sends.add(id);
    byId("welcome").hidden = !view.fresh || messages.length > 0;
    byId("thread-error").hidden = !view.error;
    setText(byId("thread-error"), view.error?.message ?? "");
  };
}

/**
 * @param {ThreadView} view
 * @returns {ShownMessage[]}
 */
function shownMessages(view) {
  const { messages, requests, steering, pending } = view;
  const answer = requests.length ? messages.at(-1) : undefined;
  return [
    ...(answer ? messages.with(-1, /** @type {ShownMessage} */ ({ ...answer, requests })) : messages),
    ...steering.map((message) => ({ ...message, unsettled: /** @type {const} */ ("steering") })),
    ...(willQueue(view) ? [] : pending.map(asMessage)),
  ];
}
