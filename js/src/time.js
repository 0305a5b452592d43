/** Waiting. Nothing here reads a clock, so a wrong or jumping one changes nothing. */

const PROBE_SECONDS = 5;

/**
 * Settles as `promise` does, or rejects as soon as a signal aborts.
 *
 * @template T
 * @param {Promise<T>} promise
 * @param {(AbortSignal | undefined)[]} signals
 * @returns {Promise<T>}
 */
export function unlessAborted(promise, ...signals) {
  const signal = anyOf(...signals);
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason);
    if (signal.aborted) abort();
    else signal.addEventListener("abort", abort);
    promise.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

/** @param {(AbortSignal | undefined)[]} signals */
export function anyOf(...signals) {
  return AbortSignal.any(signals.filter((signal) => signal !== undefined));
}

/**
 * Ends early, and without an error, when the signal aborts.
 *
 * @param {number} seconds
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
export function pause(seconds, signal) {
  const own = anyOf(signal);
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      own.removeEventListener("abort", end);
      resolve();
    };
    const timer = seconds < Infinity ? setTimeout(end, seconds * 1000) : undefined;
    if (own.aborted) end();
    else own.addEventListener("abort", end);
  });
}

/**
 * @param {number} failures How many came before this one.
 * @param {any} [error] Its `Retry-After` is a floor.
 */
export function backoffSeconds(failures, error) {
  return (error?.problem?.retry_after_seconds ?? 0) + Math.min(15, 0.2 * 2 ** failures) * (0.5 + Math.random() / 2);
}

/**
 * Notices silence. A timer that fires proves nothing, since a throttled or frozen page runs its timers ahead of the
 * input that has piled up. So each stage only starts the next, and any input starts over.
 */
export class Watchdog {
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;
  #isProbing = false;
  #onDead;
  #ask;

  /**
   * @param {number} quietSeconds
   * @param {() => void} onDead
   * @param {() => void} [ask] Provokes some input.
   */
  constructor(quietSeconds, onDead, ask) {
    this.quietSeconds = quietSeconds;
    this.#onDead = onDead;
    this.#ask = ask;
    this.feed();
  }

  feed() {
    this.#isProbing = false;
    this.#after(this.quietSeconds, () => this.probe());
  }

  probe() {
    if (this.#isProbing) return;
    this.#isProbing = true;
    this.#after(PROBE_SECONDS, () => this.#after(0.5, this.#onDead));
    this.#ask?.();
  }

  stop() {
    clearTimeout(this.#timer);
  }

  /**
   * @param {number} seconds
   * @param {() => void} action
   */
  #after(seconds, action) {
    this.stop();
    this.#timer = setTimeout(action, seconds * 1000);
  }
}
