"""One execution of an agent's function: its task, its commits, and the ways in which it ends."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from typing import Any

from threadline import telemetry
from threadline.core.decision import Decision
from threadline.core.errors import RunFailed
from threadline.core.events import RunError
from threadline.core.limits import as_text
from threadline.core.schedule import UNWIND_GRACE_SECONDS, Schedule
from threadline.engine import Engine
from threadline.engine.attempts import Action, Claim, Text
from threadline.runtime.agent import Agent, Agents
from threadline.runtime.branches import current_scope
from threadline.runtime.buffer import Buffer
from threadline.runtime.journal import Journal
from threadline.runtime.retries import persistently
from threadline.runtime.run import Run
from threadline.runtime.steps import Moment

_logger = logging.getLogger("threadline")
# A branch gives no notice when it turns from work of its own to waiting for the others.
_RECHECK_SECONDS = 0.25

CrashPlan = Callable[[Moment, str], bool]


class Attempt:
    """The attempt lasts as long as its token. Whatever commit takes that away, the agent's task is cancelled."""

    def __init__(
        self, engine: Engine, agents: Agents, agent: Agent, claim: Claim, crash_plan: CrashPlan | None
    ) -> None:
        self.token = claim.token
        self._claim = claim
        self._engine = engine
        self._agent = agent
        self._crash_plan = crash_plan
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._buffer = Buffer(self._wake.set)
        self._journal = Journal(claim, self._buffer, engine.limits, self._wake.set, self._fail)
        self._run = Run(claim, self._journal, engine, agents.name_of, self._checkpoint)
        self._steps, self._waits = self._run._steps, self._run._waits
        self._began_at = self._loop.time() - claim.elapsed_seconds
        self._active_at = self._loop.time()
        self._waiting_since: float | None = None
        self._has_news = False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._drain_at = math.inf  # Not read from its timer: uvloop gives a plain handle for one that is already due.
        self._awaits_first_text = claim.run.record.attempt == 1
        self._revoked = False
        _measure_start(claim)
        self._owes_notice = True
        self._task = self._loop.create_task(self._call_agent(), name=self._run.id, context=contextvars.Context())
        self._task.add_done_callback(self._cancel_strays)
        self._journal.branches.adopt(self._task, self._journal.branches.root)

    async def execute(self) -> None:
        telemetry.set_subject(self._run.thread_id, self._run.id)
        try:
            self._check_deadlines()
            with telemetry.ACTIVE_RUNS.labels(self._agent.name).track_inprogress():
                await self._commit_until_revoked()
        finally:
            self.revoke()
        if not self._task.done():
            await asyncio.wait([self._task], timeout=UNWIND_GRACE_SECONDS)
        if not self._task.done():
            _logger.warning("Run %s was stopped, but its task has not ended. It can write no more.", self._run.id)
        elif self._owes_notice:
            await persistently(lambda: self._engine.attempts.unwound(self._run.thread_id, self.token))

    def revoke(self) -> None:
        if not self._revoked:
            self._revoked = True
            self._buffer.close()
            self._journal.branches.close()
            self._task.cancel()
            self._wake.set()
            for timer in self._timers.values():
                timer.cancel()

    def look_for_answers(self, open_requests: Collection[str] = ()) -> None:
        """Says that the thread has changed. Requests that are known to be open still need no look."""
        if any(request_id not in open_requests for request_id in self._waits.pending):
            self._has_news = True
            self._wake.set()

    def drain(self, seconds: float) -> None:
        """Hands the run over once no step is in flight, or after `seconds`. One that cannot resume gets them all."""
        if (drain_at := self._loop.time() + seconds) < self._drain_at:
            self._drain_at = drain_at
            self._set_timer("drain", seconds, self._hand_over)
        self._steps.paused = self._agent.on_crash == "resume"
        self._wake.set()

    async def _commit_until_revoked(self) -> None:
        while not self._revoked:
            self._wake.clear()
            self._discount_waiting()
            if self._has_news:
                self._has_news = False
                await self._waits.look_for_answers()
            if not self._steps.in_flight and (self._waits.pending or self._steps.paused):
                self._let_go_if_idle()
            if self._buffer.is_empty:
                await self._wake.wait()
            elif not await self._commit():
                return

    async def _commit(self) -> bool:
        batch = self._buffer.take()
        held = await persistently(lambda: self._engine.attempts.write(self._claim, batch))
        self._active_at = self._loop.time()
        if self._awaits_first_text and any(type(item) is Text for item in batch.items):
            self._awaits_first_text = False
            telemetry.FIRST_TOKEN.labels(self._agent.name).observe(self._active_at - self._began_at)
        if held:
            self._buffer.confirm(batch)
        return held

    def _let_go_if_idle(self) -> None:
        if self._waits.pending and self._journal.branches.all_waiting():
            request_ids, elapsed = list(self._waits.pending), self._loop.time() - self._began_at
            self._end(lambda schedule, decision: schedule.park(decision, request_ids, elapsed))
        elif self._steps.paused:
            self._hand_over()
        else:
            self._set_timer("recheck", _RECHECK_SECONDS, self._wake.set)

    def _hand_over(self) -> None:
        elapsed = self._loop.time() - self._began_at
        self._end(lambda schedule, decision: schedule.hand_over(decision, "drain", elapsed))

    def _fail(self, error: RunError) -> None:
        if not self._buffer.closed:
            _logger.warning("Run %s failed: %s", self._run.id, error.message)
            self._buffer.add(lambda schedule, decision: schedule.abort(decision, "failed", error))
            self._buffer.close()

    def _end(self, action: Action) -> None:
        """Gives the token up. The first ending wins, and commits together with the last of the output."""

        def give_up(schedule: Schedule, decision: Decision) -> None:
            self._owes_notice = False  # Only a token that is taken away makes the next run wait for this task.
            action(schedule, decision)

        self._buffer.add(give_up)
        self._buffer.close()

    async def _call_agent(self) -> None:
        current_scope.set(self._journal.branches.root)
        telemetry.set_subject(self._run.thread_id, self._run.id)
        result, error = None, None
        try:
            with telemetry.span(f"run {self._agent.name}", agent=self._agent.name, attempt=self._run.attempt):
                result = self._journal.as_json(await self._result(), "An agent's return value")
            self._journal.check_complete()
        except RunFailed as failure:
            # Its message is for the user, and may quote theirs.
            _logger.warning("Run %s failed with %s.", self._run.id, failure.code, exc_info=failure.__cause__)
            error = RunError(as_text(str(failure.code)), as_text(str(failure.message)))
        except KeyboardInterrupt:
            raise
        except BaseException as exception:  # Even sys.exit() in an agent ends only its run.
            if self._buffer.closed and not isinstance(exception, Exception):
                return
            _logger.exception("Agent %r raised in run %s.", self._agent.name, self._run.id)
            # An exception's text may hold anything, keys included, so the user gets its type alone.
            error = RunError("agent_error", f"The agent raised {type(exception).__name__}. See the server's log.")
        self._end(
            lambda schedule, decision: schedule.finish(decision, "failed" if error else "completed", error, result)
        )

    async def _result(self) -> Any:
        outcome: Any = self._agent.function(self._run)
        if not isinstance(outcome, AsyncGenerator):
            return await outcome
        async with aclosing(outcome):
            async for text in outcome:
                await self._run.write(text)
        return None

    def _cancel_strays(self, _: object) -> None:
        """Ends the steps and waits of tasks that the agent did not await. Its other tasks are not ours to end."""
        for stray in [*self._steps.in_flight, *self._waits.pending.values()]:
            stray.cancel()

    async def _checkpoint(self, moment: Moment, name: str) -> None:
        if self._crash_plan and self._crash_plan(moment, name):
            await self._buffer.committed()
            self._buffer.add(lambda schedule, decision: schedule.recover(decision))
            self._buffer.close()
            await self._buffer.until_closed()

    def _discount_waiting(self) -> None:
        """A run may wait without being set aside, behind a semaphore say. That does not count as time either."""
        now = self._loop.time()
        if self._waiting_since is not None:
            self._began_at += now - self._waiting_since
            self._active_at = now
        self._waiting_since = now if self._waits.pending and not self._steps.in_flight else None

    def _check_deadlines(self) -> None:
        self._discount_waiting()
        now, total, idle = self._loop.time(), self._agent.timeout_seconds, self._agent.idle_seconds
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
                self._set_timer("deadline", deadline - now, self._check_deadlines)
            else:
                self._fail(error)

    def _set_timer(self, name: str, seconds: float, callback: Callable[[], None]) -> None:
        if name in self._timers:
            self._timers[name].cancel()
        if not self._revoked:
            self._timers[name] = self._loop.call_later(seconds, callback)


def _measure_start(claim: Claim) -> None:
    run = claim.run.record
    if claim.resume_reason is None and run.created_at:
        telemetry.QUEUE_WAIT.labels(run.agent).observe(max(0, time.time() - run.created_at.timestamp()))
    elif claim.resume_reason != "answered":
        telemetry.TAKEOVERS.labels(claim.resume_reason).inc()
