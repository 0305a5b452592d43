import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { sha256 } from "../../../js/src/digest.js";
import { Fold, emptySnapshot } from "../../../js/src/fold.js";

/** A fold that changed what it was given, or what it has handed out, would throw. */
function frozen(value) {
  if (value && typeof value === "object") Object.values(Object.freeze(value)).forEach(frozen);
  return value;
}

for (const vector of frozen(JSON.parse(readFileSync("tests/vectors/fold.json", "utf8")))) {
  const { name, snapshot, events, expected, stale = false, gap } = vector;
  for (const pages of [[events], events.map((event) => [event])]) {
    test(`${name}, in ${pages.length} pages`, () => {
      const fold = new Fold(snapshot);
      const run = () => pages.map((page) => (fold.apply(page, "end"), frozen(fold.snapshot()))).at(-1);
      if (gap) return assert.throws(run, { code: "events_missing" });
      const folded = run();
      assert.equal(fold.isStale, stale);
      if (!stale) assert.deepEqual(folded, { ...expected, offset: "end" });
    });
  }
}

test("a long answer on a long thread never looks at the messages between its ends", () => {
  let reads = 0;
  const counting = { get: (message, field) => (reads++, message[field]) };
  const messages = Array.from({ length: 2000 }, (_, index) => ({
    id: `m${index}`,
    parent_id: index ? `m${index - 1}` : null,
    role: index % 2 ? "assistant" : "user",
    parts: [{ type: "text", id: "p", text: "" }],
  })).map((message, index) => (index > 0 && index < 1999 ? new Proxy(message, counting) : message));
  const fold = new Fold({ ...emptySnapshot("t"), active_run: { id: "r" }, messages });
  let view = fold.snapshot();
  reads = 0;
  for (let seq = 1; seq <= 20_000; seq++) {
    fold.apply([{ type: "part.delta", seq, run_id: "r", part_id: "p", delta: "word " }], "end");
    view = fold.snapshot();
  }
  assert.equal(reads, 0);
  assert.equal(view.messages.at(-1).parts[0].text, "word ".repeat(20_000));
  assert.ok(messages.slice(0, -1).every((message, index) => message === view.messages[index]));
});

test("SHA-256 agrees with Node's on each side of a block and of a slice", async () => {
  for (const size of [...Array(130).keys(), 2 ** 20 - 9, 2 ** 20 - 8, 2 ** 20, 2 ** 21 + 1]) {
    const bytes = randomBytes(size);
    assert.equal(await sha256(new Blob([bytes])), createHash("sha256").update(bytes).digest("hex"));
  }
});
