"""Requests that an attempt's branches are waiting on."""

import asyncio
from collections.abc import Callable
from typing import Any

from threadline.core import events as e
from threadline.core.steps import Step
from threadline.engine.attempts import Claim
from threadline.engine.reads import Reads
from threadline.runtime.branches import Scope
from threadline.runtime.journal import Journal
from threadline.runtime.retries import persistently


class Waits:
    def __init__(self, journal: Journal, claim: Claim, reads: Reads, on_change: Callable[[], None]) -> None:
        self.pending: dict[str, asyncio.Future[e.RequestClosed]] = {}
        self._journal = journal
        self._reads = reads
        self._thread_id = claim.run.record.thread_id
        self._closings = claim.closings
        self._on_change = on_change

    async def is_to_open(self, step: Step) -> bool:
        """Whether the step needs a new request: it has none, or the agent gave up on the one that it had."""
        if step.request_id is None:
            return True
        closing = self._closings.get(step.request_id)
        if closing is None or closing.outcome != "unanswered":
            return False
        await self._journal.await_the_same_give_up(step)
        return True

    def open(self, scope: Scope, step: Step, kind: e.RequestKind, **details: Any) -> None:
        journal = self._journal
        step.request_id = journal.new_id("req_")
        journal.record(scope, step)
        journal.buffer.add(e.RunWaiting(run_id=journal.run_id, request_id=step.request_id, kind=kind, **details))

    async def closing(self, scope: Scope, step: Step) -> e.RequestClosed:
        """If the other branches come to wait too, the attempt ends here, and a later one finds the answer."""
        request_id = step.request_id
        assert request_id
        if request_id in self._closings:
            return self._closings[request_id]
        if self._journal.buffer.closed:
            await self._journal.buffer.room()
        scope.wait = self.pending[request_id] = asyncio.get_running_loop().create_future()
        self._on_change()
        try:
            with self._journal.noting_a_give_up(scope, step):
                return await self.pending[request_id]
        except asyncio.CancelledError:
            self._journal.buffer.add(lambda _, decision: decision.abandon(request_id))
            raise
        finally:
            scope.wait = None
            del self.pending[request_id]

    async def look_for_answers(self) -> None:
        request_ids = list(self.pending)
        self._closings |= await persistently(lambda: self._reads.closings(self._thread_id, request_ids))
        for request_id, future in self.pending.items():
            if request_id in self._closings and not future.done():
                future.set_result(self._closings[request_id])
