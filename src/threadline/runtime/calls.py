"""The path that every step, wait and read takes: find its record, do the work unless it is done, and pass the gate.

The gate (see `gate`) decides when the agent gets the outcome. From the agent's side, its task is suspended once for all
of this, and resumes at the same point in the order of events on the first attempt and on a replay.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from threadline.core.steps import Step
from threadline.runtime.blame import Blame
from threadline.runtime.gate import Gate
from threadline.runtime.inheritance import Inheritance
from threadline.runtime.journal import Journal
from threadline.runtime.output import Output
from threadline.runtime.records import Call, Records
from threadline.runtime.strands import Strand, Strands
from threadline.runtime.tickets import Ticket

_T = TypeVar("_T")
_GIVE_UP_MARGIN_SECONDS = 1.0
# Places in line that come before any real time.
_INHERITED_AT = 0.0
_LONG_AGO = (1.0, 0)


class Calls:
    def __init__(
        self, journal: Journal, strands: Strands, records: Records, output: Output, gate: Gate, blame: Blame
    ) -> None:
        self.made_at = time.monotonic()  # When the last call was made.
        # `threadline replay` sets this. It is awaited in place of any work that the journal has no outcome for.
        self.instead_of_work: Callable[[Ticket], Awaitable[None]] | None = None
        self.inheritance = Inheritance(journal.past.heritage, journal, output) if journal.past.heritage else None
        self._journal = journal
        self._buffer = journal.buffer
        self._strands = strands
        self._records = records
        self._output = output
        self._gate = gate
        self._blame = blame

    async def visit(self, call: Call) -> Ticket:
        """Finds the call's record, or makes a blank one, and returns the ticket with which it passes the gate."""
        scope = self._strands.current()
        if scope.is_step:
            raise RuntimeError(f"A step cannot contain the {call.label}. Call that from the agent itself.")
        if not (call.key is None or isinstance(call.key, str | int)):
            raise TypeError(f"A key must be a string, not {type(call.key).__name__}.")
        step = await self._records.find(scope, call)
        step.in_handler = self._blame.is_handling_a_failure()
        self.made_at, scope.steering_count = time.monotonic(), 0
        self._output.reach(scope, step)
        ticket = Ticket((step.id, 0), scope, self._strands.running(), step)
        scope.last_step = step
        if self.inheritance:
            self.inheritance.offer(ticket, call)
        if self.instead_of_work:
            ticket.where = self._records.where()
        return ticket

    async def perform(
        self, ticket: Ticket, work: Callable[[], Awaitable[None]], give_up: Callable[[], None] = lambda: None
    ) -> None:
        """Runs `work`, which gives the step its outcome, unless it has one. Returns when the agent may be given it.

        `give_up` is called if the agent cancels the call.
        """
        step = ticket.step
        assert step
        if step.id in self._journal.past.unordered:
            return
        with self._calling(ticket.strand):
            if not self._gate.replay.recorded(ticket):
                began_at = time.monotonic()
                try:
                    await self._work(ticket, step, work)
                except asyncio.CancelledError as cancellation:
                    if self._buffer.closed:  # A run that is being stopped or set aside records nothing.
                        raise
                    ticket.cancellation, ticket.happened_at = cancellation, None
                    if step.given_up_after_seconds is None:
                        step.given_up_after_seconds = None if step.done else time.monotonic() - began_at
                        give_up()
                        self._output.record(ticket.scope, step)
            await self._gate.deliver(ticket)
        for scope in ticket.scope.lineage() if step.anew_in else ():
            scope.astray_in = max(scope.astray_in, step.anew_in)

    async def read(self, kind: str, fetch: Callable[[Ticket], Awaitable[_T]]) -> _T:
        """For a read, such as of the history. A replay fetches it again, so only its turn at the gate is recorded."""
        scope, strand = self._strands.current(), self._strands.running()
        ticket = Ticket(scope.next_in_series(kind), scope, strand)
        if strand is None or strand.in_call or self._buffer.closed:
            return await fetch(ticket)
        with self._calling(strand):
            try:
                return await fetch(ticket)
            except asyncio.CancelledError as cancellation:
                ticket.cancellation = cancellation
                raise
            finally:
                if not self._buffer.closed:
                    await self._gate.deliver(ticket)

    async def _work(self, ticket: Ticket, step: Step, work: Callable[[], Awaitable[None]]) -> None:
        # No new work begins until a replay has matched the journal, and a retry has been given what it inherits. Either
        # may lead the agent to cancel this.
        is_inheriting = self.inheritance and self.inheritance.legacies.outcomes_left
        if ticket.rank is None and (self._gate.is_replaying or is_inheriting):
            ticket.happened_at = _LONG_AGO if self._gate.is_replaying else None
            await self._gate.admit(ticket)
        if self.instead_of_work and not step.done:
            await self.instead_of_work(ticket)
        if step.given_up_after_seconds is not None:
            # The agent cancelled this call before, but the order does not say when. Wait long enough for the same
            # timeout or race to cancel it again.
            await asyncio.sleep(step.given_up_after_seconds * 1.1 + _GIVE_UP_MARGIN_SECONDS)
            step.given_up_after_seconds = None
        if not step.done:
            ticket.happened_at = None
            await work()
        if ticket.rank is not None:
            ticket.happened_at = (_INHERITED_AT, ticket.rank)

    @contextmanager
    def _calling(self, strand: Strand | None) -> Iterator[None]:
        self._strands.activity += 1
        if strand:
            strand.in_call = True
        try:
            yield
        finally:
            self._strands.activity += 1
            if strand:
                strand.in_call, strand.held_on = False, None
            if len(self._strands.live) > 1:  # The other tasks may all be waiting, so the run may now be idle.
                self._buffer.notify()
