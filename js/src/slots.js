/**
 * Over HTTP/1.1 a browser gives all its tabs six connections to a host, and each live stream keeps one. So a stream
 * makes way once enough newer ones are open. No tab waits for another's consent, so one that dies blocks nothing.
 */

import { newId } from "./digest.js";

const SLOTS = 4;

/**
 * @param {string} url
 * @returns {{ signal?: AbortSignal, release: () => void }} The signal aborts when the stream must make way.
 */
export function holdSlot(url) {
  if (!globalThis.location) return { release() {} };
  const id = newId();
  const slot = new AbortController();
  const newer = new Set();
  const channel = new BroadcastChannel(`threadline-streams:${new URL(url).origin}`);
  channel.onmessage = ({ data: [otherId, isOpen] }) => {
    if (isOpen) newer.add(otherId);
    else newer.delete(otherId);
    if (newer.size >= SLOTS) slot.abort();
  };
  channel.postMessage([id, true]);
  // A frozen tab would keep its connection and hear no one.
  globalThis.document?.addEventListener("freeze", () => slot.abort(), { signal: slot.signal });
  return {
    signal: slot.signal,
    release() {
      slot.abort();
      channel.postMessage([id, false]);
      channel.close();
    },
  };
}
