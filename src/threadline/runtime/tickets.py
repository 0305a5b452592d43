"""A *ticket* is a place in line at the gate, for something that is waiting to reach the agent (see `gate`)."""

import asyncio
import time
from collections.abc import Callable

from threadline.core.steps import Step
from threadline.runtime.strands import Scope, Strand

Key = tuple[str, int]


class Ticket:
    """Stands for the outcome of `step`.

    With no step, it is for a read or a timer, and `key` is its series and number.
    """

    def __init__(self, key: Key, scope: Scope, strand: Strand | None, step: Step | None = None) -> None:
        self.key = key
        self.scope = scope
        self.strand = strand
        self.step = step
        self._suspensions = strand.suspensions if strand else 0
        self.is_fresh = step is not None and step.has_only_begun  # No earlier attempt did more than begin the step.
        self.is_delivery = True  # False while it waits in `Gate.admit`.
        self.is_timeout = False  # A timer, other than that of a sleep.
        self.ends_at: float | None = None  # For a timer: when its full delay is over, counted from this attempt.
        self.cut: list[str] = []  # For a timeout: the strands that were working outside steps when it ended.
        self.batch = 0
        self.rank: int | None = None  # In a retry: the position that an inherited outcome had in the earlier order.
        self.is_durable = False  # A timer whose deadline was recorded at a wait.
        self.happened_at: tuple[float, int] | None = None  # The time, and a number to break ties. None is now.
        self.release: Callable[[], None] | None = None  # Set while it stands in line.
        self.cancellation: asyncio.CancelledError | None = None
        self.was_outlasted = False  # The agent cancelled the step, but it finished anyway.
        self.where = ""  # The line of the agent that made the call. Only a rehearsal needs it.
        self.spins: int | None = None
        self.message_ids: list[str] = []

    @property
    def has_suspended(self) -> bool:
        return self.strand is not None and self.strand.suspensions != self._suspensions

    def can_go_with(self, other: "Ticket") -> bool:
        """Whether both may pass the gate together. One at a time, a large `gather` would be slow on a busy loop."""
        return self.is_delivery == other.is_delivery and (
            not self.is_delivery or (self._is_routine and other._is_routine)
        )

    @property
    def _is_routine(self) -> bool:
        """False for answers, timeouts, cancellations and the like.

        They go alone, so that the agent sees their order.
        """
        return not (
            self.is_timeout
            or self.is_durable
            or self.rank is not None
            or self.cancellation
            or self.was_outlasted
            or (self.step and self.step.request_id)
        )

    def happen_now(self) -> None:
        self.happened_at = (time.time(), 0)
