/** A `fetch` and a `WebSocket` that fail on demand. The client is given them, and knows nothing of it. */

export class Faults extends EventTarget {
  dropsNextAcknowledgement = false;
  /** Aborted for as long as the connection is down. */
  #line = new AbortController();

  get isDown() {
    return this.#line.signal.aborted;
  }

  set isDown(isDown) {
    if (isDown) this.#line.abort(new TypeError("The fault switch dropped the connection."));
    else if (this.isDown) this.#line = new AbortController();
  }

  /** @type {typeof fetch} */
  fetch = async (url, options = {}) => {
    const signal = AbortSignal.any([this.#line.signal, ...(options.signal ? [options.signal] : [])]);
    const response = await fetch(url, { ...options, signal });
    const isAcknowledgement = options.method === "POST" && response.url.endsWith("/commands");
    if (isAcknowledgement && this.#losesAcknowledgement()) throw new TypeError("The fault switch dropped a reply.");
    return response;
  };

  get WebSocket() {
    const faults = this;
    return class extends WebSocket {
      /** @param {string} url */
      constructor(url) {
        super(url);
        const closed = new AbortController();
        if (faults.isDown) this.close();
        faults.#line.signal.addEventListener("abort", () => this.close(), { signal: closed.signal });
        this.addEventListener("close", () => closed.abort());
        // TCP loses a frame only by losing the connection, so the socket goes with it.
        this.addEventListener("message", (event) => {
          if (!faults.dropsNextAcknowledgement || JSON.parse(event.data).type !== "receipt") return;
          faults.#losesAcknowledgement();
          event.stopImmediatePropagation();
          this.close();
        });
      }
    };
  }

  #losesAcknowledgement() {
    if (!this.dropsNextAcknowledgement) return false;
    this.dropsNextAcknowledgement = false;
    this.dispatchEvent(new Event("dropped"));
    return true;
  }
}
