"""Gives the calls of a retry the outcomes that they had in the run that it retries.

`core.heritage` decides which outcomes may be reused. The *heritage* is all that the earlier run hands down, and a
*legacy* is one call in it. `legacies` matches each new call to its legacy, and this module copies the outcome.
"""

from collections import Counter

import msgspec

from threadline.core.events import PartStarted
from threadline.core.steps import Heritage, Legacy, Step, idempotency_key_of
from threadline.runtime.journal import Journal
from threadline.runtime.legacies import Legacies
from threadline.runtime.output import Output
from threadline.runtime.records import Call
from threadline.runtime.tickets import Key, Ticket

_OUTCOME = (
    *("request_id", "child_run_id", "child_thread_id", "lapses_at", "part_id", "acting", "done", "tries"),
    *("result", "exception", "ending", "state", "changes", "enclosed", "steering", "anew_in"),
)


class Inheritance:
    def __init__(self, heritage: Heritage, journal: Journal, output: Output) -> None:
        self.heritage = heritage
        self._journal = journal
        self._output = output
        self._all_keys = {legacy.step.idempotency_key for legacy in heritage.legacies}
        restored = journal.past.part_ids()
        self._parts = {part["id"]: part for part in heritage.parts if part["id"] not in restored}
        self._marks = Counter(heritage.marks)
        self._reads = {(read.id, read.number): read.message_ids for read in heritage.reads}
        self.legacies = Legacies(heritage, journal)

    def offer(self, ticket: Ticket, call: Call) -> None:
        """Fills a new call's blank record from its legacy, if any, or notes in it that the call is made anew."""
        scope, step, generation = ticket.scope, ticket.step, self.heritage.generation
        assert step
        is_blank, legacy = step.idempotency_key is None, self.legacies.take(scope, step, call)
        if is_blank and legacy is None:
            is_added = self.legacies.is_an_addition(scope, step)
            step.added_in, step.anew_in = (generation, 0) if is_added else (0, generation)
            self.name(step)
        elif is_blank and legacy and self._hand_down(legacy, step, is_repeatable=call.is_repeatable):
            self.restore_parts([*step.enclosed, step.part_id])
            self._output.record(scope, step)
        self.legacies.astray_in = max(self.legacies.astray_in, step.anew_in)
        if legacy and step.anew_in != generation:  # An earlier attempt may have copied it, and not saved its turn.
            ticket.rank = legacy.rank

    def name(self, step: Step) -> None:
        """Chooses the idempotency key of a call that has no legacy.

        The first run may have begun this call and left no record. So it gets the key that it would have had there,
        unless another call has that key.
        """
        first = idempotency_key_of(self.heritage.origin_id, step)
        step.idempotency_key = idempotency_key_of(self._journal.run_id, step) if first in self._all_keys else first

    def repeats(self, legacy: Legacy, *, is_repeatable: bool) -> bool:
        """Whether the call is to be made again, in place of reusing its outcome."""
        if legacy.fate == "unknown":
            return is_repeatable or self.heritage.repeat_unknown
        return legacy.fate == "redo" or (legacy.fate == "failure" and self.heritage.repeat_failed)

    def _hand_down(self, legacy: Legacy, step: Step, *, is_repeatable: bool) -> bool:
        """Copies a legacy into `step`, and returns whether that gave it an outcome.

        A call that is to be repeated inherits only its idempotency key, its approval and its child run.
        """
        old = legacy.step
        step.idempotency_key, step.added_in = old.idempotency_key, old.added_in
        if self.repeats(legacy, is_repeatable=is_repeatable):
            step.anew_in = self.heritage.generation
            step.request_id = old.request_id if legacy.is_approved else None
            step.child_run_id, step.child_thread_id = old.child_run_id, old.child_thread_id
            return False
        for name in _OUTCOME:
            setattr(step, name, getattr(old, name))
        if legacy.fate == "unknown" and old.acting:
            step.done, step.ending, step.exception = True, "outcome_unknown", None
        return True

    def restore_parts(self, part_ids: list[str | None]) -> None:
        """Writes these parts of the earlier answer, each once, in the order that they had."""
        found = [part_id for part_id in part_ids if part_id in self._parts]
        for part_id in [each for each in self._parts if each in found] if len(found) > 1 else found:
            self._output.restore(self._parts.pop(part_id))

    def reopen_part(self, part_id: str) -> None:
        """Copies a tool part from the earlier answer, but leaves it open, with no result."""
        part = self._parts.pop(part_id)
        fields = {"name": part["name"], "arguments": part["arguments"]}
        self._journal.spend(size := len(msgspec.json.encode(fields)))
        self._journal.buffer.add(PartStarted(run_id=self._journal.run_id, part_id=part_id, kind="tool", **fields), size)

    def was_counted(self, mark: bytes) -> bool:
        """Whether an earlier run was already billed for this usage, which the agent is adding outside any step."""
        self._marks[mark] -= 1
        return self._marks[mark] >= 0

    def steering(self, key: Key, *, is_in_a_step: bool) -> list[str]:
        """Returns the ids of the steering messages to offer at this read.

        Messages that the earlier run read are offered at the same read, or else once the retry begins new work.
        """
        return self.heritage.steered if is_in_a_step or not self.legacies.outcomes_left else self._reads.get(key, [])
