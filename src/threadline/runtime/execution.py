"""One call of an agent's function, wired to the parts that record it and replay it."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from threadline import telemetry
from threadline.core.errors import RunFailed
from threadline.core.events import RunError, RunUsage
from threadline.core.limits import as_text
from threadline.core.moves import NoteTrace
from threadline.core.usage import Usage, total_of
from threadline.engine import Engine
from threadline.engine.assignments import Assignment
from threadline.runtime.agent import Agent, Agents
from threadline.runtime.blame import Blame
from threadline.runtime.buffer import Buffer
from threadline.runtime.calls import Calls
from threadline.runtime.driver import is_ctrl_c
from threadline.runtime.gate import Gate
from threadline.runtime.interception import current
from threadline.runtime.journal import Journal
from threadline.runtime.output import Output
from threadline.runtime.records import Records
from threadline.runtime.replay import Replay
from threadline.runtime.run import Run
from threadline.runtime.state import State
from threadline.runtime.steering import Steering
from threadline.runtime.steps import Checkpoint, Steps, never_crash
from threadline.runtime.strands import Scope, Strand, Strands, current_scope
from threadline.runtime.timers import Timers
from threadline.runtime.waits import Waits

_logger = logging.getLogger("threadline")


def _ignore(*_: object) -> Any:
    """Replaces a callback once the run has ended."""


class Execution:
    """It stores nothing itself, and only fills `buffer`. An `Attempt` commits that, and a rehearsal throws it away."""

    def __init__(
        self,
        engine: Engine,
        agents: Agents,
        agent: Agent,
        assignment: Assignment,
        buffer: Buffer,
        checkpoint: Checkpoint,
        fail: Callable[[RunError], None],
    ) -> None:
        self.engine, self.agents, self.agent, self.assignment, self.buffer = engine, agents, agent, assignment, buffer
        self.task: asyncio.Task[None] | None = None
        self.is_set_aside = False
        self.usage: Usage = {}  # What this attempt has added.
        self.journal = journal = Journal(assignment, buffer, engine.limits, fail)
        self.strands = strands = Strands(journal, agent.function)
        self.gate = gate = Gate(
            journal,
            strands,
            Replay(journal, strands, assignment.custody.gave_way),
            is_first_attempt=assignment.run.record.attempt == 1,
        )
        self.timers = Timers(journal, strands, gate, assignment.custody.woken_for)
        self.records = records = Records(journal, strands)
        self.output = output = Output(journal, strands, records, assignment)
        self.blame = blame = Blame()
        self.calls = calls = Calls(journal, strands, records, output, gate, blame)
        self.state = State(journal, assignment, strands, calls, gate, engine.reads)
        self.steering = Steering(strands, records, calls, gate, engine.reads, assignment.run.record.thread_id)
        self.waits = Waits(journal, assignment, engine.reads, calls, output, self.timers)
        self.timers.is_asking = self.waits.misses_news
        self.steps = Steps(
            strands,
            calls,
            gate,
            output,
            self.steering,
            self.state,
            self.waits,
            checkpoint,
            died_on_trial=assignment.custody.strikes > 0,
        )
        self.replayed = asyncio.Event()
        strands.count_failures = lambda: blame.count
        strands.set_timer, strands.on_end = self.timers.set, self._end_strand
        gate.on_replayed, gate.has_records_ahead = self._end_replay, lambda: records.unvisited_count > 0

    def start(self, finish: Callable[[RunError | None, Any], None]) -> None:
        root = Strand(self._call_agent(finish), self.strands.root, is_own=True, line=None)
        self.task = asyncio.get_running_loop().create_task(
            root, name=self.journal.run_id, context=contextvars.Context()
        )
        self.task.add_done_callback(self._cancel_strays)
        self.strands.adopt(self.task, root)
        self.gate.poke()

    def stop(self) -> None:
        self.buffer.close()
        self.strands.close()
        self.gate.close()
        self.timers.close()
        if self.task:
            self.task.cancel()

    def release(self) -> None:
        """Breaks its reference cycles, so that the run's memory is freed without a garbage collection."""
        self.task = None
        self.journal.on_failure = self.strands.on_end = _ignore
        self.steps.checkpoint = never_crash
        self.gate.on_replayed = self.gate.has_records_ahead = self.gate.replay.give_way = _ignore
        self.timers.is_asking = _ignore
        self.strands.release()
        self.blame.release()

    def settle(self) -> None:
        """Saves what has not been saved yet. Called when the agent has ended, or all of its tasks are waiting."""
        self.output.settle()
        # Midway through a replay, the stored state is newer than this.
        if not (self.gate.is_replaying and self.records.unvisited_count):
            self.state.save()
        if self.journal.has_steps:
            self.journal.save()

    async def _call_agent(self, finish: Callable[[RunError | None, Any], None]) -> None:
        run = Run(self)
        current.set(run)
        current_scope.set(self.strands.root)
        telemetry.set_subject(run.thread_id, run.id)
        result, error = None, None
        try:
            with self._span():
                result = self.journal.as_json(await self._result(run), "An agent's return value")
            self.records.check_complete()
            self.gate.replay.check_complete()
            self.output.check_complete()
        except RunFailed as failure:
            # The message is not logged: it is meant for the user, and may quote what they wrote.
            _logger.warning("Run %s failed with %s.", run.id, failure.code, exc_info=failure.__cause__)
            error = RunError(as_text(str(failure.code)), as_text(str(failure.message)))
            self._note_causes(failure)
        except BaseException as exception:  # Even sys.exit() in an agent ends only its run.
            if is_ctrl_c(exception):
                raise
            # LangGraph wraps a cancellation that it did not ask for in an exception of its own.
            is_wrapped_cancellation = isinstance(exception.__cause__, asyncio.CancelledError)
            if self.buffer.closed and (is_wrapped_cancellation or not isinstance(exception, Exception)):
                return
            _logger.exception("Agent %r raised in run %s.", self.agent.name, run.id)
            # An exception's text may hold anything, keys included, so the user gets its type alone.
            error = RunError("agent_error", f"The agent raised {type(exception).__name__}. See the server's log.")
            self._note_causes(exception)
        with suppress(asyncio.CancelledError):  # The run has failed at a limit.
            self.settle()
        finish(error, result)

    @contextmanager
    def _span(self) -> Iterator[None]:
        record, first = self.assignment.run.record, self.assignment.custody.traceparent
        with telemetry.attempt_span(self.agent.name, record.attempt, record.traceparent, first) as span:
            if first is None and (own := telemetry.current_traceparent()):
                self.buffer.add(NoteTrace(own))
            try:
                yield
            finally:
                telemetry.note_usage(span, self.usage)

    def add_usage(self, usage: Usage, model: str | None) -> None:
        self.usage = total_of([self.usage, usage])
        self.buffer.add(RunUsage(run_id=self.journal.run_id, usage=usage, model=model))

    def _note_causes(self, exception: BaseException) -> None:
        self.blame.accuse(exception)
        self.journal.unsaved.causes = self.blame.causes()

    async def _result(self, run: Run) -> Any:
        outcome: Any = self.agent.function(run)
        if not isinstance(outcome, AsyncGenerator):
            return await outcome
        async with aclosing(outcome):
            async for text in outcome:
                await run.write(text)
        return None

    def _end_replay(self) -> None:
        self.state.save()
        self.replayed.set()

    def _end_strand(self, scope: Scope | None) -> None:
        if scope and not self.buffer.closed:
            with suppress(asyncio.CancelledError):
                self.output.end_strand(scope)
        self.gate.poke()
        self.buffer.notify()

    def _cancel_strays(self, _: object) -> None:
        """Once the agent's main task has ended, cancels the steps and waits of the tasks that it left behind.

        If the run is being set aside, tasks that only the run could wake are cancelled too. Any other task is left
        running.
        """
        for task, strand in list(self.strands.live.items()):
            if strand.in_call or (self.is_set_aside and not strand.sleeps and self.strands.is_blocked(strand)):
                task.cancel()
        for stray in [*self.steps.in_flight, *self.waits.pending.values()]:
            if stray not in self.strands.live:
                stray.cancel()
