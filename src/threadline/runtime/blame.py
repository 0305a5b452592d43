"""Works out which failed calls caused a run to fail, and which the agent had handled. A retry repeats only the causes.

Suppose that a card was declined, and the agent charged another instead. Trying the first again could charge twice.
"""

import sys
from collections import deque
from collections.abc import Container, Iterator
from typing import NamedTuple

from threadline.core.errors import RunFailed
from threadline.runtime.strands import Scope

_MAX_EXCEPTIONS = 1000


class _Failure(NamedTuple):
    step_id: str
    scope: Scope
    number: int


class Blame:
    def __init__(self) -> None:
        self.count = 0
        self.open: list[_Failure] = []  # The failures that no successful call has followed yet.
        self._exceptions: deque[tuple[BaseException, str]] = deque(maxlen=_MAX_EXCEPTIONS)
        self._causes: list[str] = []

    def note_failure(self, step_id: str, scope: Scope, exception: BaseException) -> None:
        self.count += 1
        self.open.append(_Failure(step_id, scope, self.count))
        self._exceptions.append((exception, step_id))

    def note_success(self, scope: Scope, count_at_start: int) -> None:
        """Counts the failures from before this call began as handled, except those of tasks that ran in parallel."""
        self.open = [each for each in self.open if each.number > count_at_start or _is_beside(scope, each)]

    def is_handling_a_failure(self) -> bool:
        """Whether the caller is in an `except` or `finally` block that a failed call has led to."""
        exception = sys.exception()
        return exception is not None and bool(self._steps_behind(exception))

    def accuse(self, exception: BaseException) -> None:
        """Notes as causes the failed calls that led to `exception`.

        A bug in an `except` block does not count as one.
        """
        self._causes += self._steps_behind(exception)

    def causes(self) -> list[str]:
        return list(dict.fromkeys([*self._causes, *(failure.step_id for failure in self.open)]))

    def release(self) -> None:
        self.open = []
        self._exceptions.clear()

    def _steps_behind(self, exception: BaseException) -> list[str]:
        step_ids = {id(each): step_id for each, step_id in self._exceptions}
        return [step_ids[id(each)] for each in _suspects(exception, step_ids) if id(each) in step_ids]


class InnerBlame:
    """Like `Blame`, for one leg of a framework (see `inner`). There steps can be nested, and tasks have no names."""

    def __init__(self) -> None:
        # By step id: the key of the step around it, and whether it is a tool call.
        self._open: dict[str, tuple[str, bool]] = {}
        self._exceptions: deque[tuple[BaseException, str]] = deque(maxlen=_MAX_EXCEPTIONS)

    def note_start(self, *, is_tool: bool) -> set[str]:
        """Returns the ids of the failures that are still unhandled as a step begins.

        When a step that is not a tool call begins, the framework has passed on the tools' failures, so they are
        handled.
        """
        if not is_tool:
            self._open = {step_id: each for step_id, each in self._open.items() if not each[1]}
        return set(self._open)

    def note_failure(self, step_id: str, outer_key: str, exception: BaseException, *, is_tool: bool) -> None:
        self._open[step_id] = outer_key, is_tool
        self._exceptions.append((exception, step_id))

    def note_success(self, key: str, earlier: set[str]) -> None:
        """Counts as handled the failures from before this step began, and those inside it."""
        self._open = {
            step_id: each for step_id, each in self._open.items() if step_id not in earlier and each[0] != key
        }

    def causes(self, exception: BaseException) -> list[str]:
        suspects = set(map(id, _suspects(exception)))
        return [*(step_id for each, step_id in self._exceptions if id(each) in suspects), *self._open]


def _suspects(exception: BaseException, known: Container[int] = ()) -> Iterator[BaseException]:
    """Yields `exception`, its causes and its members. It does not look inside an exception whose id is in `known`."""
    pending, seen = [exception], set[int]()
    while pending:
        if id(suspect := pending.pop()) not in seen:
            seen.add(id(suspect))
            yield suspect
            if id(suspect) in known:
                continue
            pending += suspect.exceptions if isinstance(suspect, BaseExceptionGroup) else ()
            if cause := suspect.__cause__ or (suspect.__context__ if isinstance(suspect, RunFailed) else None):
                pending.append(cause)


def _is_beside(scope: Scope, failure: _Failure) -> bool:
    """Whether `scope` is a task that was running in parallel with the one that failed."""
    return scope.failures_before < failure.number and scope not in failure.scope.lineage()
