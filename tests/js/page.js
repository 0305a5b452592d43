/** The whole of the test page. It records what the client tells it, for tests to look at. */

import * as threadline from "../../js/src/index.js";

Object.assign(window, threadline, {
  /** Makes a client, and watches the thread `t`. */
  start(options) {
    const client = new threadline.Client(options);
    Object.assign(window, { client, thread: client.thread("t"), views: [], connections: [] });
    client.onConnection((connection) => window.connections.push(connection));
    window.leave = window.watch();
  },

  watch: () => window.thread.watch((view) => window.views.push((window.view = view))),

  /** Notes how a promise ends, without waiting for it. */
  outcomes: {},
  track(name, promise) {
    promise.then(
      () => (window.outcomes[name] = "ok"),
      (error) => (window.outcomes[name] = error?.code ?? error),
    );
  },

  textOf: (message) => message.parts.map((part) => part.text ?? "").join(""),
  transcript: (view = window.view) => view.messages.map(window.textOf),
  queue: (view = window.view) => view.queue.map(({ message }) => window.textOf(message)),
  /** Every row that a chat would draw for what its user sent. */
  rows: (view = window.view) => [
    ...view.messages.filter(({ role }) => role === "user").map(window.textOf),
    ...window.queue(view),
    ...view.pending.map(({ text }) => text),
  ],
  drafts: () => window.view.returned.map(({ text, outcome, error }) => [text, outcome, error.code]),
  image: (content = "meow") => new File([content], "cat.png", { type: "image/png" }),

  async collect(iterable) {
    const items = [];
    for await (const item of iterable) items.push(item);
    return items;
  },

  /** Reads or writes the outbox's database behind the client's back. */
  stored: (work = (store) => store.getAll()) =>
    new Promise((resolve) => {
      indexedDB.open(`threadline:${location.origin}`).onsuccess = ({ target: { result: database } }) => {
        const transaction = database.transaction("outbox", "readwrite");
        const request = work(transaction.objectStore("outbox"));
        transaction.oncomplete = () => resolve(request.result);
        database.close();
      };
    }),
});
