/** The one error type, and the one place that says what a failure means. */

/** A request that was not carried out, or whose outcome is unknown. `message` names the cause and the remedy. */
export class ThreadlineError extends Error {
  /**
   * @param {import("./types.js").Problem} problem
   * @param {ErrorOptions} [options]
   */
  constructor(problem, options) {
    super(problem.detail, options);
    this.name = "ThreadlineError";
    /** Stable: one of the server's codes, or one of the client's. */
    this.code = problem.code;
    /** The HTTP status, or 0 if the server did not answer. */
    this.status = problem.status;
    /** The whole problem document, with the fields that some codes add. */
    this.problem = problem;
  }
}

/**
 * @param {string} code
 * @param {string} detail
 * @param {unknown} [cause]
 */
export function clientError(code, detail, cause) {
  return new ThreadlineError({ code, detail, status: 0 }, { cause });
}

/** @param {unknown} [cause] */
export function disconnected(cause) {
  return clientError("disconnected", "The connection to the server was lost.", cause);
}

/** @param {unknown} [cause] */
export function malformedReply(cause) {
  const detail = "The reply is not one of Threadline's. Check the URL, and any proxy on the way.";
  return clientError("malformed_reply", detail, cause);
}

/**
 * @param {unknown} error
 * @param {string[]} codes
 * @returns {error is ThreadlineError}
 */
export function hasCode(error, ...codes) {
  return error instanceof ThreadlineError && codes.includes(error.code);
}

/**
 * Transports wrap whatever they catch at the spot where they catch it, so no message is ever read here, and anything
 * that is not ours came from the caller: an abort, or an exception in its own code.
 *
 * @param {unknown} error
 * @returns {"disconnected" | "unauthenticated" | "busy" | "unknown" | "refused" | "caller"}
 */
export function classify(error) {
  if (!(error instanceof ThreadlineError)) return "caller";
  const { code, status } = error;
  if (code === "disconnected" || [408, 502, 504].includes(status)) return "disconnected";
  if (status === 401) return "unauthenticated";
  if (status === 429 || status === 503) return "busy";
  if (code === "malformed_reply" || code === "outcome_unknown" || status >= 500) return "unknown";
  return "refused";
}
