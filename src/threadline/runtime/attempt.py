"""One execution of an agent's function: its task, its commits, and the ways in which it ends."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from threadline.core.decision import Decision
from threadline.core.errors import RunFailed
from threadline.core.events import RunError
from threadline.core.limits import through_json
from threadline.core.schedule import UNWIND_GRACE_SECONDS, Schedule
from threadline.engine import Engine
from threadline.engine.attempts import Action, Claim
from threadline.runtime.agent import Agent
from threadline.runtime.buffer import Buffer
from threadline.runtime.retries import persistently
from threadline.runtime.run import Run

_logger = logging.getLogger("threadline")


class Attempt:
    """The attempt lasts as long as its token. Whatever commit takes that away, the agent's task is cancelled."""

    def __init__(self, engine: Engine, agent: Agent, claim: Claim) -> None:
        self.token = claim.token
        self._engine = engine
        self._agent = agent
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._buffer = Buffer(self._wake.set)
        self._run = Run(claim, self._buffer, engine.reads)
        self._began_at = self._loop.time() - claim.elapsed_seconds
        self._active_at = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._revoked = False
        self._ended_by_itself = False
        self._task = self._loop.create_task(self._call_agent(), name=self._run.id, context=contextvars.Context())

    async def execute(self) -> None:
        try:
            self._check_deadlines()
            await self._commit_until_revoked()
        finally:
            self.revoke()
        if not self._task.done():
            await asyncio.wait([self._task], timeout=UNWIND_GRACE_SECONDS)
        if not self._task.done():
            _logger.warning("Run %s was stopped, but its task has not ended. It can write no more.", self._run.id)
        elif not self._ended_by_itself:
            await persistently(lambda: self._engine.attempts.unwound(self._run.thread_id, self.token))

    def revoke(self) -> None:
        if not self._revoked:
            self._revoked = True
            self._buffer.close()
            self._task.cancel()
            self._wake.set()
            if self._timer:
                self._timer.cancel()

    def hand_over(self) -> None:
        """Gives the run up, for another process to resume."""
        elapsed = self._loop.time() - self._began_at
        self._end(lambda schedule, decision: schedule.hand_over(decision, "drain", elapsed))

    async def _commit_until_revoked(self) -> None:
        while not self._revoked:
            if self._buffer.is_empty:
                self._wake.clear()
                await self._wake.wait()
            elif not await self._commit():
                return

    async def _commit(self) -> bool:
        batch = self._buffer.take()
        held = await persistently(lambda: self._engine.attempts.write(self._run.thread_id, self.token, batch))
        self._active_at = self._loop.time()
        self._buffer.confirm(batch)
        return held

    def _end(self, action: Action) -> None:
        """The first ending wins, and commits together with the last of the output."""
        self._buffer.add(action)
        self._buffer.close()

    async def _call_agent(self) -> None:
        result, error = None, None
        try:
            result = through_json(await self._result(), "An agent's return value")
        except RunFailed as failure:
            _logger.warning("Run %s failed: %s", self._run.id, failure, exc_info=failure.__cause__)
            error = RunError(str(failure.code), str(failure.message).encode(errors="replace").decode())
        except KeyboardInterrupt:
            raise
        except BaseException as exception:  # Even sys.exit() in an agent ends only its run.
            if self._buffer.closed and not isinstance(exception, Exception):
                return
            _logger.exception("Agent %r raised in run %s.", self._agent.name, self._run.id)
            # An exception's text may hold anything, keys included, so the user gets its type alone.
            error = RunError("agent_error", f"The agent raised {type(exception).__name__}. See the server's log.")
        self._end(lambda schedule, decision: self._finish(schedule, decision, error, result))

    def _finish(self, schedule: Schedule, decision: Decision, error: RunError | None, result: Any) -> None:
        self._ended_by_itself = True
        schedule.finish(decision, "failed" if error else "completed", error, result)

    async def _result(self) -> Any:
        outcome: Any = self._agent.function(self._run)
        if not isinstance(outcome, AsyncGenerator):
            return await outcome
        async with aclosing(outcome):
            async for text in outcome:
                await self._run.write(text)
        return None

    def _check_deadlines(self) -> None:
        now, total, idle = (self._loop.time(), self._agent.timeout_seconds, self._agent.idle_seconds)
        if not self._buffer.is_settled:
            self._active_at = now  # A slow disk is not an idle agent.
        deadlines = []
        if total:
            deadlines.append((self._began_at + total, RunError("timeout", f"The run took more than {total:g} s.")))
        if idle:
            message = f"The agent produced nothing for {idle:g} s."
            deadlines.append((self._active_at + idle, RunError("idle_timeout", message)))
        if deadlines:
            deadline, error = min(deadlines, key=lambda pair: pair[0])
            if deadline > now:
                self._timer = self._loop.call_at(deadline, self._check_deadlines)
            else:
                self._end(lambda schedule, decision: schedule.abort(decision, "failed", error))
