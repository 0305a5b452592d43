"""Makes a replay follow the recorded order of deliveries (see `gate`), and decides what to do if it cannot.

An agent that does not reach the next recorded delivery is not always wrong. A loop over a set makes its calls in
another order after a restart, and a loop that polls outside steps sleeps more or less often. Such differences are
allowed. One that could change a decision of the agent's fails the run.
"""

import math
import random
import time
from collections import OrderedDict
from collections.abc import Callable

from threadline.core.steps import Delivery
from threadline.runtime import frames
from threadline.runtime.journal import Journal
from threadline.runtime.strands import Strand, Strands
from threadline.runtime.tickets import Key, Ticket

# How long to wait for the agent to reach the next delivery, by what could still get it there: nothing, a timer, or
# something outside the run, such as a socket.
_NOTHING_SECONDS = 1.0
_TIMER_SECONDS = 10.0
_OUTSIDE_SECONDS = 300.0


class Replay:
    def __init__(self, journal: Journal, strands: Strands, gave_way: int) -> None:
        self.give_way: Callable[[], None] = lambda: None
        self._lock_seconds = random.uniform(0.5, 1.5) * 2**gave_way
        self._journal = journal
        self._strands = strands
        self._steps = {step.id: step for step in journal.past.steps}
        self._ahead: OrderedDict[Key, Delivery] = OrderedDict()
        self._held: dict[Key, Ticket] = {}
        self._stuck_since: float | None = None
        # When the agent's own code was last seen taking its time, as it may have done the first time.
        self._away_at = -math.inf
        self._busy_at = -math.inf  # When any task at all was last seen at work outside steps.
        for delivery in journal.past.deliveries:
            for number in range(delivery.number, delivery.number + delivery.repeats + 1):
                self._ahead.pop((delivery.id, number), None)  # One replay skipped it, and it was then made later.
                self._ahead[delivery.id, number] = delivery

    @property
    def next(self) -> Delivery | None:
        return next(iter(self._ahead.values()), None)

    @property
    def is_stuck(self) -> bool:
        return self._stuck_since is not None

    def recorded(self, ticket: Ticket) -> Delivery | None:
        return self._ahead.get(ticket.key)

    def hold(self, ticket: Ticket) -> bool:
        """Keeps a ticket for its recorded turn, if it has one."""
        if ticket.key in self._ahead:
            self._held[ticket.key] = ticket
        return ticket.key in self._ahead

    def forget(self, ticket: Ticket) -> None:
        self._held.pop(ticket.key, None)
        if self._ahead.pop(ticket.key, None):
            self._stuck_since = None

    def follow(self, ticket: Ticket) -> bool:
        """Crosses a delivery off as it is made. Returns whether it was a recorded one."""
        if (recorded := self.recorded(ticket)) is None:
            return False
        self.forget(ticket)
        if ticket.cancellation and recorded.outlasted:
            ticket.cancellation = None
        elif ticket.cancellation and ticket.step and not recorded.cancelled:
            self._journal.diverge(f"It cancelled the {ticket.step.label}, whose outcome it had been given before.")
        return True

    def in_order(self) -> list[Ticket]:
        """Returns the next recorded delivery and those made with it, or nothing if the agent is not there yet."""
        entries = iter(self._ahead.items())
        first = self._held.get(next(entries)[0])
        if not (first and self._is_ready(first)) or self.is_early(first):
            return []
        batch = [first]
        for key, delivery in entries:
            if not (delivery.joins and key in self._held and self._held[key].release):
                break
            batch.append(self._held[key])
        return batch

    def detour(self, unrecorded: list[Ticket]) -> Ticket | None:
        """For an agent that is stuck before the next recorded delivery: returns a ticket to deliver first, if any.

        The *owners* are the tasks that the recorded delivery is for. If they stay stuck for too long, the run fails.
        """
        key, expected = next(iter(self._ahead.items()))
        now = time.monotonic()
        self._stuck_since = self._stuck_since or now
        stuck_seconds = now - self._stuck_since
        if key in self._held and self._is_ready(self._held[key]):  # It is a timer that `is_early` is holding back.
            return None
        if self._should_give_way(stuck_seconds):
            self.give_way()
            return None
        owners, is_alive = self._owners(expected.strand)
        tickets = [*unrecorded, *filter(self._is_ready, self._held.values())]
        in_the_way = [ticket for ticket in tickets if ticket.strand in owners]
        is_dead_end = self._strands.all_blocked()
        is_sleeping = any(strand.sleeps for strand in self._strands.live.values())
        is_owner_away = is_alive and not all(map(self._strands.is_blocked, owners))
        self._away_at = now if is_owner_away else self._away_at
        self._busy_at = self._busy_at if is_dead_end else now
        # After a moment, what holds up other tasks is tried too, since the owner may be waiting for them.
        may_help = tickets if is_dead_end or (stuck_seconds > _NOTHING_SECONDS and not is_owner_away) else in_the_way

        for ticket in may_help:
            if not (ticket.step or ticket.is_durable or self.recorded(ticket)):
                self._stuck_since = None if ticket.strand in owners else self._stuck_since
                return ticket
        if expected.id not in self._steps and not expected.message_ids:
            has_ended = not is_alive and expected.strand in self._strands.paths
            if key in self._held or in_the_way or has_ended or is_dead_end or may_help is tickets:
                self._ahead.pop(key)  # A timer or a read that the agent does not need this time.
                self._stuck_since = None
                return self._held.pop(key, None)
            return None
        if key not in self._held:
            for ticket in may_help:
                is_own = ticket.strand in owners
                if self._may_overtake(ticket, expected, is_in_the_way=is_own or (is_dead_end and not is_sleeping)):
                    self._stuck_since = None
                    return ticket
        seconds = min(stuck_seconds, now - self._away_at)
        if seconds < _OUTSIDE_SECONDS:  # Work in other tasks earns more time too, but not for ever: one may be polling.
            seconds = min(seconds, now - self._busy_at)
        if seconds > self._patience(key, expected, is_dead_end):
            self._journal.report_divergence(self._describe(key, expected, in_the_way))
        return None

    def check_complete(self) -> None:
        for key, delivery in self._ahead.items():
            if delivery.id in self._steps or delivery.message_ids:
                self._journal.diverge(self._describe(key, delivery, [], verb="ended without coming"))

    def _is_ready(self, ticket: Ticket) -> bool:
        recorded = self._ahead[ticket.key]
        return bool(ticket.release) and bool(ticket.cancellation or not (recorded.cancelled or recorded.outlasted))

    def is_early(self, ticket: Ticket) -> bool:
        """Whether to hold a timer back, so that it does not overtake work outside steps that finished first before."""
        if ticket.ends_at is None or (now := time.monotonic()) >= ticket.ends_at:
            return False
        cut = recorded.cut if (recorded := self.recorded(ticket)) else ()
        scopes = [scope for scope in self._strands.outside() if scope.path not in cut]
        if scopes:
            is_beneath = ticket.is_timeout and any(ticket.scope in scope.lineage() for scope in scopes)
            patience = (
                _OUTSIDE_SECONDS if ticket.scope in scopes else _TIMER_SECONDS if is_beneath else _NOTHING_SECONDS
            )
            ticket.ends_at = min(ticket.ends_at, now + patience)
        return bool(scopes)

    def _should_give_way(self, stuck_seconds: float) -> bool:
        """Whether this replay should start again, to free the permits that it holds of a semaphore shared with others.

        Replays can deadlock: each holds a permit for a call whose turn comes later, and needs one for the next call.
        Each restart waits longer than the last, in case the semaphore is only busy.
        """
        if stuck_seconds < self._lock_seconds or not any(ticket.step for ticket in self._held.values()):
            return False
        strands = self._strands
        return any(not strands.is_blocked(each) and frames.waits_on_a_lock(each) for each in strands.live.values())

    def _owners(self, path: str) -> tuple[list[Strand], bool]:
        """Returns the tasks of the strand at `path` and True. If it has none, its nearest live ancestor's and False."""
        by_path: dict[str, list[Strand]] = {}
        for strand in self._strands.live.values():
            by_path.setdefault(strand.scope.path, []).append(strand)
        is_alive = path in by_path
        while path and path not in by_path:
            path = path.rpartition("/")[0]
        return by_path.get(path, []), is_alive

    def _may_overtake(self, ticket: Ticket, expected: Delivery, *, is_in_the_way: bool) -> bool:
        """Whether `ticket` may be delivered out of order, ahead of `expected`."""
        step, overtaken = ticket.step, self._steps.get(expected.id)
        if step is None:
            return is_in_the_way and not ticket.is_durable
        if step.keyed or (ticket.cancellation and not self.recorded(ticket)):
            return True
        if ticket.is_fresh:  # A new step is safe to run. A new tool call or question may mean that it has diverged.
            return not step.digest
        if overtaken and overtaken.keyed:
            return is_in_the_way
        for key in self._ahead if is_in_the_way else ():  # The rounds of a loop may change places.
            if key == ticket.key:
                break
            if key[0] in self._steps and self._steps[key[0]].label == step.label:
                return True
        return False

    def _patience(self, key: Key, expected: Delivery, is_dead_end: bool) -> float:
        seconds = _OUTSIDE_SECONDS
        if is_dead_end:
            seconds = _TIMER_SECONDS if self._strands.timer_count else _NOTHING_SECONDS
        if key in self._held and (step := self._steps.get(expected.id)):
            # A library's timeout keeps real time, so it is given as long as it took before.
            again = (step.given_up_after_seconds or 0) * 1.1 + _NOTHING_SECONDS
            # So is a deadline that had already passed when `timeout_at` was called, since asyncio set no timer for it.
            seconds = _OUTSIDE_SECONDS if self._strands.timer_count else seconds
            return max(seconds, min(again, _OUTSIDE_SECONDS) if step.request_id else again)
        return seconds

    def _describe(self, key: Key, expected: Delivery, in_the_way: list[Ticket], verb: str = "did not come") -> str:
        what = self._steps[expected.id].label if expected.id in self._steps else "read of steering"
        if key in self._held and expected.cancelled:
            return f"It did not cancel the {what}, as it had done before."
        if instead := next((ticket.step for ticket in in_the_way if ticket.step), None):
            return f"It came to the {instead.label} without coming to the {what}, which it had recorded."
        return f"It {verb} to the {what}, which it had recorded."
