"""What a retry inherits from the run that it retries.

A retry is not a replay. It has its own journal, and runs the current code from the top. Each call that it makes is
looked up among the *legacies*. A legacy is one call of the earlier run, with its *fate*: whether to reuse its outcome
or make the call again.

A retry can be retried in turn. The original run is *generation* 0, its retry is 1, and so on.
"""

from collections import Counter
from collections.abc import Iterator

from threadline.core.commands import Retry
from threadline.core.decision import TIMED_OUT
from threadline.core.events import RequestClosed
from threadline.core.messages import Part
from threadline.core.steps import Fate, Heritage, Legacy, Past, Step, idempotency_key_of
from threadline.core.thread import RunRecord
from threadline.core.usage import total_of

# The id of the record in which a wrapped agent notes what it has taken over. It is not one of the agent's steps.
RECEIPT_ID = "inherited"


def bequeath(run: RunRecord, past: Past, parts: list[Part], steered: list[str], command: Retry) -> Heritage:
    """Builds what a retry of `run` inherits. `parts` is the run's answer, and `steered` the steering that it read."""
    earlier = past.heritage or Heritage(run_ids=[])
    legacies = list(_legacies_of(run.id, past, earlier))
    # Calls that an earlier retry inherited but never reached are passed on again. A framework's inner steps are not, if
    # that retry has any, because it took them over all at once.
    keys, has_inner = {legacy.step.idempotency_key for legacy in legacies}, any(step.is_inner for step in past.steps)
    unclaimed = [
        legacy
        for legacy in earlier.legacies
        if legacy.step.idempotency_key not in keys and not (has_inner and legacy.step.is_inner)
    ]
    for legacy in unclaimed:
        legacy.rank += len(past.deliveries)
    legacies += unclaimed

    own_parts = _parts_of(legacies, parts)
    older_parts = {key: part for key, part in _parts_of(unclaimed, earlier.parts).items() if key not in own_parts}
    kept = [legacy.step for legacy in legacies if legacy.fate != "redo"]
    read_in_steps = {message_id for step in kept for ids in step.steering.values() for message_id in ids}
    return Heritage(
        run_ids=[*earlier.run_ids, run.id],
        legacies=legacies,
        parts=[*own_parts.values(), *older_parts.values()],
        reads=[delivery for delivery in (*earlier.reads, *past.deliveries) if delivery.message_ids],
        steered=[message_id for message_id in steered if message_id not in read_in_steps],
        marks=list((Counter(earlier.marks) | Counter(past.marks)).elements()),
        usage=total_of([earlier.usage, run.usage]),
        repeat_unknown=command.repeat_unknown,
        repeat_failed=command.repeat_failed,
    )


def _legacies_of(run_id: str, past: Past, earlier: Heritage) -> Iterator[Legacy]:
    """Yields a legacy for each call that the run came to. `earlier` is what that run had inherited itself."""
    deliveries = {delivery.id: (rank, delivery) for rank, delivery in enumerate(past.deliveries)}
    inherited = {legacy.step.idempotency_key: legacy for legacy in earlier.legacies}
    causes = set(past.causes)
    last: dict[str, str] = {}  # The key of the last call so far, by strand.
    for step in past.steps:
        step.idempotency_key = idempotency_key_of(run_id, step)
        follows, last[step.strand] = last.get(step.strand), step.idempotency_key
        source = inherited.get(step.idempotency_key)
        if source and _was_not_repeated(source, step, earlier.generation):
            source.follows = follows  # Its neighbours take this run's order, and two orders could form a cycle.
            continue  # Only this retry had leave to repeat it, so its old outcome is passed on.
        rank, delivery = deliveries.get(step.id, (len(past.deliveries), None))
        has_reached, is_cause = step.is_inner or bool(delivery and not delivery.cancelled), step.id in causes
        # An inherited outcome stands even if this run ended before acting on it, because an earlier run did act on it.
        if source and _is_copy_of(source, step, earlier.generation):
            rank = rank if has_reached else len(past.deliveries) + source.rank
            has_reached, is_cause = True, False
        closing = past.closings.get(step.request_id or "")
        approved = closing.approved if closing else None
        yield Legacy(
            step=step,
            fate=_fate(step, closing, has_reached=has_reached, is_cause=is_cause),
            rank=rank,
            generation=earlier.generation,
            is_approved=approved is True,
            is_denied=approved is False,
            follows=follows,
        )


def _was_not_repeated(legacy: Legacy, step: Step, generation: int) -> bool:
    """Whether a retry came to a call that it had leave to repeat, and ended before that had any effect."""
    has_begun = step.done or step.acting or step.request_id not in (None, legacy.step.request_id)
    return legacy.fate in ("failure", "unknown") and step.anew_in == generation and not has_begun


def _is_copy_of(legacy: Legacy, step: Step, generation: int) -> bool:
    old = legacy.step
    is_alike = (old.exception, old.ending, old.request_id) == (step.exception, step.ending, step.request_id)
    return legacy.fate in ("keep", "failure") and (is_alike if step.is_inner else step.anew_in != generation)


def _parts_of(legacies: list[Legacy], parts: list[Part]) -> dict[str, Part]:
    """Returns the parts to keep: each call's own part, and the output of the calls that are not made again."""
    part_ids = {legacy.step.part_id for legacy in legacies}
    part_ids.update(part_id for legacy in legacies if legacy.fate != "redo" for part_id in legacy.step.enclosed)
    return {part["id"]: part for part in parts if part["id"] in part_ids}


def _fate(step: Step, closing: RequestClosed | None, *, has_reached: bool, is_cause: bool) -> Fate:
    """Decides what a retry does with one call.

    A failure that the agent handled is kept, because the agent may have done something else in that call's place.
    """
    was_handled = has_reached and not is_cause
    if step.ending or (step.acting and step.part_id and not step.done):
        return "keep" if step.done and was_handled else "unknown"
    if step.done:
        return "keep" if step.exception is None else "failure" if was_handled else "redo"
    # In a framework, the approval and the call are separate steps.
    if closing and closing.approved and step.label.startswith("approval of "):
        return "keep"
    if closing is None or closing.approved:
        return "redo"
    if closing.outcome == "unknown":
        return "keep" if was_handled else "unknown"
    if closing.error:
        return "failure" if was_handled and (closing.outcome == "answered" or closing.error == TIMED_OUT) else "redo"
    if closing.outcome != "answered" or is_cause:
        return "redo"
    # A signal that never reached the agent is back with its thread.
    return "keep" if has_reached or closing.signal_seq is None else "redo"
