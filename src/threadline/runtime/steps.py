"""Executing steps and tool calls, or answering them from the journal."""

import asyncio
import contextvars
import functools
import hashlib
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager
from typing import Any, Literal

from threadline import telemetry
from threadline.core import events as e
from threadline.core.decision import NO_RESULT, tool_ended
from threadline.core.errors import ToolDenied, ToolFailed, ToolOutcomeUnknown
from threadline.core.steps import Step
from threadline.runtime import exceptions
from threadline.runtime.branches import Scope, current_scope
from threadline.runtime.journal import Journal
from threadline.runtime.output import Output
from threadline.runtime.steering import Steering
from threadline.runtime.tools import Tool
from threadline.runtime.waits import Waits

Moment = Literal["before", "during", "after"]
# Awaited around each step that is executed, with the step's name. It is how a test injects a crash.
Checkpoint = Callable[[Moment, str], Awaitable[None]]

_logger = logging.getLogger("threadline")
_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 10.0


def idempotency_key() -> str:
    """Inside a step or a tool: a key that is the same each time it is tried, for services that deduplicate."""
    scope = current_scope.get()
    if scope is None or scope.idempotency_key is None:
        raise RuntimeError("idempotency_key() works only inside a step or a tool.")
    return scope.idempotency_key


class Steps:
    def __init__(
        self, journal: Journal, output: Output, steering: Steering, waits: Waits, checkpoint: Checkpoint
    ) -> None:
        self.in_flight: set[asyncio.Task[Any]] = set()
        self.paused = False  # During a drain, no new step begins.
        self._journal = journal
        self._buffer = journal.buffer
        self._run_id = journal.run_id
        self._output = output
        self._steering = steering
        self._waits = waits
        self._checkpoint = checkpoint

    async def step(
        self, function: functools.partial[Any], name: str, key: str | None, retries: int, timeout_seconds: float | None
    ) -> Any:
        scope = self._journal.branches.current()
        if scope.is_step:  # It is part of the step around it, which is recorded whole.
            return self._journal.as_json(
                await _with_retries(lambda: self._invoke(function), name, retries, timeout_seconds), name
            )
        # Tasks that start in another order would take each other's results. Their arguments show that.
        arguments = list(filter(exceptions.survives_json, function.args)) if scope.path and key is None else None
        step = self._journal.visit(scope, f"step {name}", key, arguments or None)
        if step.done:
            return _replay(step)
        await self._journal.await_the_same_give_up(step)
        with self._journal.noting_a_give_up(scope, step):
            async with self._executing(name):
                self._buffer.add(e.StepStarted(run_id=self._run_id, step_id=step.id, name=name))
                return await self._execute(scope, step, name, function, retries, timeout_seconds)

    async def call(self, tool: Tool[..., Any], arguments: dict[str, Any], key: str | None) -> Any:
        scope = self._journal.branches.current()
        step = self._journal.visit(scope, f"tool {tool.name}", key, arguments)
        if step.acting and not step.done and not tool.repeatable:
            self._end_unfinished(scope, step, "outcome_unknown")
        if step.ending:
            await self._journal.await_the_same_give_up(step)
        if step.done:
            return _replay(step)
        if (tool.approval or step.request_id) and not step.acting:  # Once a person is asked, their answer binds.
            closing = await self._ask_about_call(scope, step, "approval", tool.name, arguments)
            if not closing.approved:
                raise ToolDenied(f"The call of {tool.name} was denied.", code="tool_denied")
        try:
            async with self._executing(tool.name):
                if step.part_id is None:
                    self._start_call(step, tool.name, arguments)
                step.acting = True
                self._journal.record(scope, step)
                self._buffer.add(
                    e.StepStarted(run_id=self._run_id, step_id=step.id, name=tool.name, part_id=step.part_id)
                )
                with self._journal.noting_a_give_up(scope, step):
                    await self._buffer.committed()  # The intent is on disk before the tool can act.
                    bound = functools.partial(tool.function, **arguments)
                    return await self._execute(scope, step, tool.name, bound, show=tool._show)
        except asyncio.CancelledError:
            if step.acting and not step.done:  # The agent gave up on the call, by a timeout of its own perhaps.
                self._end_unfinished(scope, step, "outcome_unknown")
            raise

    async def call_client(self, name: str, arguments: dict[str, Any]) -> Any:
        scope = self._journal.branches.current()
        step = self._journal.visit(scope, f"client tool {name}", None, arguments)
        closing = await self._ask_about_call(scope, step, "client_tool", name, arguments)
        if closing.outcome != "answered":
            raise _outcome_unknown(step)
        if closing.error:
            raise ToolFailed(closing.error.message, code=closing.error.code)
        return closing.value

    async def _ask_about_call(
        self, scope: Scope, step: Step, kind: e.RequestKind, name: str, arguments: dict[str, Any]
    ) -> e.RequestClosed:
        if await self._waits.is_to_open(step):
            self._start_call(step, name, arguments)
            self._waits.open(scope, step, kind, part_id=step.part_id, name=name, arguments=arguments)
        return await self._waits.closing(scope, step)

    def _start_call(self, step: Step, name: str, arguments: dict[str, Any]) -> None:
        if step.part_id:  # An earlier call at this place was given up. Its part stays in the answer.
            step.enclosed = [*step.enclosed, step.part_id]
        step.part_id = self._journal.new_id("call_")
        self._buffer.add(
            e.PartStarted(run_id=self._run_id, part_id=step.part_id, kind="tool", name=name, arguments=arguments)
        )

    def _end_unfinished(self, scope: Scope, step: Step, ending: e.ToolEnding) -> None:
        assert step.part_id
        step.done, step.ending = True, ending
        self._journal.record(scope, step)
        self._buffer.add(tool_ended(self._run_id, step.part_id, ending))

    @asynccontextmanager
    async def _executing(self, name: str) -> AsyncIterator[None]:
        await self._checkpoint("before", name)
        await self._buffer.room()
        if self.paused:
            await self._buffer.until_closed()
        task = asyncio.current_task()
        assert task
        self.in_flight.add(task)
        try:
            yield
        finally:
            self.in_flight.discard(task)
            self._buffer.notify()

    async def _execute(
        self,
        scope: Scope,
        step: Step,
        name: str,
        function: Callable[[], Any],
        retries: int = 0,
        timeout_seconds: float | None = None,
        show: Callable[[Any], Any] = lambda result: result,
    ) -> Any:
        """Runs the function, and commits its outcome together with the last of its output."""
        tries: list[Scope] = []

        async def one_try() -> Any:
            if tries:
                self._withdraw(tries[-1])
            tries.append(inner := Scope(scope.branches, f"step:{step.id}", None, is_step=True))
            inner.idempotency_key = hashlib.sha256(f"{self._run_id}/{step.id}".encode()).hexdigest()[:32]
            outer = current_scope.set(inner)
            try:
                with telemetry.span(step.label, step_id=step.id):
                    return await self._invoke(function)
            finally:
                current_scope.reset(outer)
                self._journal.end_part(inner)
                inner.has_ended = True

        failure = None
        try:
            result = await _with_retries(one_try, name, retries, timeout_seconds)
            step.result = self._journal.as_json(result, f"{name} ran to its end, but cannot be recorded. Its result")
        except asyncio.CancelledError:
            self._withdraw(tries[-1])
            raise
        except Exception as exception:
            failure, step.exception = exception, exceptions.record(exception)
        await self._checkpoint("during", name)
        self._finish(scope, step, name, tries[-1], show)
        await self._buffer.committed()
        await self._checkpoint("after", name)
        if failure:
            raise failure
        return step.result

    def _finish(self, scope: Scope, step: Step, name: str, inner: Scope, show: Callable[[Any], Any]) -> None:
        status: Literal["completed", "failed"] = "failed" if step.exception else "completed"
        step.done = True
        step.enclosed, step.steering = step.enclosed + inner.parts, step.steering | inner.steering
        self._journal.record(scope, step)
        if step.part_id:
            # The model, like the user, has to be told why a call failed.
            failure = step.exception
            told = f"{failure.classes[0].split(':')[1]}: {failure.text}" if failure else show(step.result)
            self._buffer.add(tool_ended(self._run_id, step.part_id, status, told))
        self._buffer.add(e.StepFinished(run_id=self._run_id, step_id=step.id, name=name, status=status))

    def _withdraw(self, inner: Scope) -> None:
        self._steering.take_back(inner)
        if inner.parts:
            self._buffer.add(e.PartsRetracted(run_id=self._run_id, part_ids=inner.parts))
        inner.parts, inner.steering = [], {}

    async def _invoke(self, function: Callable[[], Any]) -> Any:
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        outcome = function() if is_async else await _in_thread(function)
        if not inspect.isasyncgen(outcome):
            return await outcome if inspect.isawaitable(outcome) else outcome
        texts: list[Any] = []
        async with aclosing(outcome):
            async for text in outcome:
                texts.append(text)
                await self._buffer.room()
                self._output.add_text("text", texts[-1])
        return "".join(texts)


async def _with_retries(one_try: Callable[[], Awaitable[Any]], name: str, retries: int, seconds: float | None) -> Any:
    pause = _FIRST_RETRY_SECONDS
    for retries_left in range(retries, -1, -1):
        try:
            async with asyncio.timeout(seconds):
                return await one_try()
        except Exception as exception:
            if retries_left == 0:
                raise
            _logger.warning("Step %s raised %s, and will be tried again.", name, type(exception).__name__)
        await asyncio.sleep(pause)
        pause = min(pause * 2, _MAX_RETRY_SECONDS)
    raise AssertionError


def _in_thread(function: Callable[[], Any]) -> Awaitable[Any]:
    """A thread of its own: a pool would make slow tools wait for each other, and hold up the process's exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as exception:
            future.set_exception(exception)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return asyncio.wrap_future(future)


def _replay(step: Step) -> Any:
    if step.ending:
        raise _outcome_unknown(step)
    if step.exception:
        raise exceptions.revive(step.exception)
    return step.result


def _outcome_unknown(step: Step) -> ToolOutcomeUnknown:
    return ToolOutcomeUnknown(f"The {step.label}: {NO_RESULT['outcome_unknown']}", code="tool_outcome_unknown")
