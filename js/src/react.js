/** The React binding. It is an entry point of its own, so that the client does not depend on React. */

/** @import { Thread } from "./thread.js" */
/** @import { ThreadView } from "./types.js" */

import { useCallback, useSyncExternalStore } from "react";

/**
 * The live view of a thread. Any number of components share one reader.
 *
 * @param {Thread} thread From `client.thread(id)`, which may be called on every render.
 * @returns {ThreadView}
 */
export function useThread(thread) {
  const subscribe = useCallback((/** @type {() => void} */ onChange) => thread.watch(onChange), [thread]);
  const current = () => thread.view;
  return useSyncExternalStore(subscribe, current, current);
}
