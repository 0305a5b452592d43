"""One attempt's view of what its run has recorded: finding each step's record, and noticing when they do not fit."""

import asyncio
import hashlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from threadline.core import events as e
from threadline.core.limits import Limits, through_json
from threadline.core.messages import Part
from threadline.core.steps import Step
from threadline.engine.attempts import Claim
from threadline.runtime.branches import Branches, Scope
from threadline.runtime.buffer import Buffer

_GIVE_UP_MARGIN_SECONDS = 1.0
_ADVICE = (
    "An agent is run again from the top after a crash or a wait, and must do the same as before. Wrap whatever can "
    "differ (model calls, the time, random numbers, reads of outside data) in run.step, and give changed code a new "
    "version."
)
_ORDER_ADVICE = " If tasks can start in another order, as they do in asyncio.as_completed, give their steps keys."


class Journal:
    def __init__(
        self,
        claim: Claim,
        buffer: Buffer,
        limits: Limits,
        on_change: Callable[[], None],
        fail: Callable[[e.RunError], None],
    ) -> None:
        self.run_id = claim.run.id
        self.buffer = buffer
        self.limits = limits
        self.room_bytes = limits.output_bytes - sum(len(part.get("text", "")) for part in claim.parts)
        self.branches = Branches(_expected_output(claim), on_change, self.end_part)
        self.kept_steering = {place: ids for step in claim.steps for place, ids in step.steering.items()}
        self._fail = fail
        self._unvisited = {step.id: step for step in claim.steps}
        self._ahead = Counter(step.branch for step in claim.steps if _marks_a_place(step))
        self._marks = Counter(claim.marks)
        self._keys: set[str] = set()
        self._numbers = itertools.count(1)
        self._id_prefix = claim.token[:12]

    def new_id(self, prefix: str) -> str:
        return f"{prefix}{self._id_prefix}_{next(self._numbers)}"

    def as_json(self, value: Any, what: str) -> Any:
        return through_json(value, what, self.limits)

    def spend(self, size: int) -> None:
        """Fails the run before it writes past its limit."""
        self.room_bytes -= size
        if self.room_bytes < 0:
            self._fail(e.RunError("output_limit", f"The run wrote too much: {self.limits.describe('output_bytes')}."))
            raise asyncio.CancelledError

    def visit(self, scope: Scope, label: str, key: str | None, arguments: Any = None) -> Step:
        """The record of the step that the agent has arrived at, or a blank one if it is new."""
        if scope.is_step:
            raise RuntimeError(f"A step cannot contain the {label}. Call that from the agent itself.")
        step = Step(id=self._identify(scope, key), branch=scope.path, keyed=key is not None, label=label)
        if arguments is not None:
            step.digest = _digest(msgspec.json.encode(arguments, order="sorted"))
        scope.steering_count = 0
        for outer in scope.lineage():
            self.end_part(outer)
        recorded = self._unvisited.pop(step.id, None)
        if recorded is None:
            self._check_is_new(scope, step)
            return step
        if recorded.label != label:
            self.diverge(f"It came to the {label} where it had recorded the {recorded.label}.")
        if recorded.digest != step.digest:
            self.diverge(f"It came to the {label} with other arguments than before.{_ORDER_ADVICE * bool(scope.path)}")
        if scope.expected and scope.expected[0]["id"] in recorded.preceding.get(scope.path, ()):
            self.diverge(f"It came to the {label} before writing all that it had written before.")
        self._ahead[recorded.branch] -= _marks_a_place(recorded)
        return recorded

    def record(self, scope: Scope, step: Step) -> None:
        """Saves a step, and with it whatever was produced before it by its branch, by that branch's ancestors, and by
        the branches of theirs that have ended.
        """
        for outer in [each for ancestor in scope.lineage() for each in (ancestor, *ancestor.take_ended())]:
            closed = [part_id for part_id in outer.parts if not outer.open_kind or part_id != outer.open_part_id]
            if closed:
                step.preceding = step.preceding | {outer.path: [*step.preceding.get(outer.path, ()), *closed]}
                del outer.parts[: len(closed)]
            step.steering, outer.steering = step.steering | outer.steering, {}
        self.spend(len(msgspec.json.encode(step)))
        self.buffer.add(replace(step))

    def is_new(self, effect: bytes) -> bool:
        """For what cannot be withdrawn. Outside steps, a replay passes over each that an earlier attempt stored."""
        if self.branches.current().is_step or self.buffer.closed:
            return True
        mark = hashlib.blake2b(effect, digest_size=8).digest()
        if self._marks[mark]:
            self._marks[mark] -= 1
            return False
        self.buffer.marks.append(mark)
        return True

    @contextmanager
    def noting_a_give_up(self, scope: Scope, step: Step) -> Iterator[None]:
        """Records that the agent cancelled the step. A run that is being stopped or set aside records nothing."""
        began_at = time.monotonic()
        try:
            yield
        except asyncio.CancelledError:
            if not step.done:
                step.given_up_after_seconds = time.monotonic() - began_at
                self.record(scope, step)
            raise

    async def await_the_same_give_up(self, step: Step) -> None:
        """The timeout or race that ended the step before is given the time to end it again."""
        if step.given_up_after_seconds is not None:
            await asyncio.sleep(step.given_up_after_seconds * 1.1 + _GIVE_UP_MARGIN_SECONDS)

    def end_part(self, scope: Scope) -> None:
        if scope.open_kind:
            self.buffer.add(e.PartEnded(run_id=self.run_id, part_id=scope.open_part_id))
            scope.open_kind = None

    def has_steps_ahead(self, scope: Scope) -> bool:
        return self._ahead[scope.path] > 0

    def is_replaying(self, scope: Scope) -> bool:
        """Whether the agent is at a point that an earlier attempt passed and recorded something after."""
        if scope.is_step:
            return False
        beneath = scope.path + "/"
        return bool(scope.expected) or any(
            n > 0 and (path + "/").startswith(beneath) for path, n in self._ahead.items()
        )

    def check_complete(self) -> None:
        """Other branches may rightly stop short, as the loser of a race does."""
        if skipped := [step for step in self._unvisited.values() if step.branch == ""]:
            self.diverge(f"It ended without coming to the {skipped[0].label}, which it had recorded.")
        if self.branches.root.expected:
            self.diverge("It ended without writing all that it had written before.")

    def diverge(self, how: str) -> NoReturn:
        """Fails the run. The agent sees only a cancellation, which `except Exception` does not swallow."""
        self._fail(e.RunError("replay_diverged", f"The agent did not repeat itself. {how} {_ADVICE}"))
        raise asyncio.CancelledError

    def _identify(self, scope: Scope, key: str | None) -> str:
        if key is None:
            scope.step_count += 1
            return _digest(f"{scope.path}:{scope.step_count}".encode())
        if key in self._keys:
            raise ValueError(f"The key {key!r} is used for two steps of this run. Each needs its own.")
        self._keys.add(key)
        return _digest(f"key:{key}".encode())

    def _check_is_new(self, scope: Scope, step: Step) -> None:
        if scope.expected and not step.keyed:
            self.diverge(f"It came to the {step.label} before writing all that it had written before.")
        if step.digest and not step.keyed:
            # If the code's tasks were rearranged, this is a call that has been made, and must not be made again.
            for other in self._unvisited.values():
                is_stranded = not other.keyed and other.branch not in self.branches.paths
                if is_stranded and (other.label, other.digest) == (step.label, step.digest):
                    self.diverge(f"It came to the {step.label} in another task than before.")


def _marks_a_place(step: Step) -> bool:
    """Among concurrent branches, a step with a key is free to turn up in a different one."""
    return not step.keyed or step.branch == ""


def _expected_output(claim: Claim) -> dict[str, deque[Part]]:
    branch_by_part = {
        part_id: path for step in claim.steps for path, part_ids in step.preceding.items() for part_id in part_ids
    }
    expected: dict[str, deque[Part]] = {}
    for part in claim.parts:
        if part["id"] in branch_by_part:
            expected.setdefault(branch_by_part[part["id"]], deque()).append(dict(part, matched=0))
    return expected


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
