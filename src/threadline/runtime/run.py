"""The `Run` that an agent is given."""

import functools
import math
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from threadline.core import events as e
from threadline.core.commands import StartRun
from threadline.core.errors import ChildRunFailed
from threadline.core.messages import Message, Part
from threadline.engine import Engine
from threadline.engine.attempts import Claim
from threadline.runtime.journal import Journal
from threadline.runtime.output import Output
from threadline.runtime.retries import persistently
from threadline.runtime.steering import Steering
from threadline.runtime.steps import Checkpoint, Steps
from threadline.runtime.streams import RunStream
from threadline.runtime.tools import Tool
from threadline.runtime.waits import Waits

_MAX_SLEEP_SECONDS = 100 * 365 * 86400


class Run:
    """One run of an agent.

    After a crash or a wait the agent's function is run again from the top, and what was recorded is passed over.
    When the run is stopped, the agent's task is cancelled.
    """

    id: str
    thread_id: str
    attempt: int
    """Counts from 1. It grows each time the function is run again for the same run."""
    user: str | None
    """Who sent the message, or None if the server has no authentication."""
    context: Any
    """The JSON given with the send. It comes from the client, so do not trust it."""
    input: Message

    def __init__(
        self,
        claim: Claim,
        journal: Journal,
        engine: Engine,
        name_of_agent: Callable[[Any], str],
        checkpoint: Checkpoint,
    ) -> None:
        record, reads = claim.run.record, engine.reads
        self.id, self.thread_id, self.attempt = record.id, record.thread_id, record.attempt
        self.user, self.context, self.input = record.user, record.context, claim.input
        self._journal = journal
        self._buffer = journal.buffer
        self._reads = reads
        self._files = engine.files
        self._name_of_agent = name_of_agent
        self._output = Output(journal)
        self._steering = Steering(journal, reads, record.thread_id)
        self._waits = Waits(journal, claim, reads, journal.buffer.notify)
        self._steps = Steps(journal, self._output, self._steering, self._waits, checkpoint)

    async def history(self, limit: int | None = None) -> list[Message]:
        """The last `limit` messages of the current branch, ending with `input`. Always valid model input."""
        if limit is not None and limit < 1:
            raise ValueError(f"limit must be at least 1, or None for all. It is {limit!r}.")
        return await persistently(lambda: self._reads.history(self.thread_id, self.input.id, limit))

    async def read_file(self, part: Part) -> bytes:
        """The content of a `file` part of one of this thread's messages."""
        return await persistently(lambda: self._files.read(self.thread_id, part["sha256"]))

    async def write(self, text: str) -> None:
        """Adds text to the answer, as `yield` does."""
        if self._buffer.free <= 0:
            await self._buffer.room()
        self._output.add_text("text", text)

    async def reason(self, text: str) -> None:
        """Adds reasoning, which clients show apart from the answer."""
        await self._buffer.room()
        self._output.add_text("reasoning", text)

    async def emit(self, name: str, data: Any) -> None:
        """Adds a data part: any JSON, under a name of your own."""
        await self._buffer.room()
        self._output.add_data(name, data)

    async def add_usage(self, **counts: int) -> None:
        """Adds to the run's `usage`, as in `add_usage(input_tokens=12, output_tokens=80)`."""
        if not all(type(count) is int for count in counts.values()):
            raise TypeError(f"Usage is counted in integers, not {counts!r}.")
        await self._buffer.room()
        if self._journal.is_new(repr(counts).encode()):
            self._buffer.add(e.RunUsage(run_id=self.id, usage=self._journal.as_json(counts, "Usage")))

    async def steering(self) -> list[Message]:
        """The messages sent with `if_busy="steer"` since the last call. Any left unread become the next run."""
        return await self._steering.read()

    def stream(self, name: str) -> RunStream:
        """Opens a named stream of JSON messages beside the answer. It is closed when the run ends."""
        return RunStream(self._journal, name)

    async def step(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        key: str | None = None,
        retries: int = 0,
        timeout_seconds: float | None = None,
    ) -> Any:
        """Runs `function(*args)` and records its JSON result, or its exception. It is repeated only if cut short.

        A function that is not async runs in a thread. An async generator's text is written, and is the result.
        """
        if not callable(function):
            raise TypeError("run.step takes a function and its arguments, as in run.step(fetch, url).")
        if isinstance(function, Tool):
            raise TypeError(f"{function.name} is a tool, and a step could repeat it. Use run.call.")
        if retries < 0:
            raise ValueError(f"retries must be 0 or more. It is {retries!r}.")
        bound = functools.partial(function, *args)
        name = getattr(bound.func, "__name__", type(bound.func).__name__)
        return await self._steps.step(bound, name, key, retries, timeout_seconds)

    async def call(
        self, tool: Tool[..., Any], arguments: dict[str, Any] | None = None, *, key: str | None = None
    ) -> Any:
        """Calls a tool where the user can see it. Raises `ToolDenied`, `ToolOutcomeUnknown`, or what the tool does."""
        if not isinstance(tool, Tool):
            raise TypeError(f"run.call takes a function declared with @tool, not {tool!r}.")
        return await self._steps.call(tool, _as_arguments(self._journal, arguments), key)

    async def call_client(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        """Waits for a client to run a tool. Raises `ToolFailed`, or `ToolOutcomeUnknown` if its claim lapses."""
        if not isinstance(name, str):
            raise TypeError(f"A client tool's name must be a string, not {type(name).__name__}.")
        return await self._steps.call_client(
            self._journal.as_json(name, "A tool's name"), _as_arguments(self._journal, arguments)
        )

    async def ask(self, question: Any) -> Any:
        """Waits for a person's answer to `question`. Both may be any JSON."""
        question = self._journal.as_json(question, "A question")
        scope = self._journal.branches.current()
        step = self._journal.visit(scope, "question", None, question)
        if await self._waits.is_to_open(step):
            self._waits.open(scope, step, "question", question=question)
        return (await self._waits.closing(scope, step)).value

    async def sleep(self, seconds: float) -> None:
        """Waits without holding a task or a worker, across restarts too."""
        if math.isnan(seconds) or seconds > _MAX_SLEEP_SECONDS:
            raise ValueError(f"A sleep can last 100 years at most, not {seconds!r} seconds.")
        scope = self._journal.branches.current()
        step = self._journal.visit(scope, "sleep", None)
        if await self._waits.is_to_open(step):
            self._waits.open(scope, step, "sleep", until=datetime.now(UTC) + timedelta(seconds=max(0, seconds)))
        await self._waits.closing(scope, step)

    async def spawn(self, agent: str | Callable[..., Any], input: Any, *, background: bool = False) -> Any:  # noqa: A002
        """Runs `agent` as a child, on a thread of its own.

        Returns the child's result, or its text if it returns nothing, and raises `ChildRunFailed` if it does not
        complete. The child is cancelled with its parent. With `background` it is let go, and its run's id is returned.
        """
        name = self._name_of_agent(agent)
        request = StartRun(
            id=f"run_{uuid.uuid4().hex}", agent=name, input=self._journal.as_json(input, "A child's input")
        )
        request.context = self.context
        request.as_send("check")  # Refuses an empty text here, where the agent can be told.
        scope = self._journal.branches.current()
        step = self._journal.visit(scope, f"child {name}", None, [request.input, background])
        if background:
            if step.child_run_id is None:
                step.child_run_id, step.done = request.id, True
                self._journal.record(scope, step)
                self._buffer.add(lambda _, decision: decision.spawn(request, None))
                await self._buffer.committed()
            return step.child_run_id
        if await self._waits.is_to_open(step):
            step.child_run_id = request.id
            self._waits.open(scope, step, "child", name=name, child_run_id=request.id)
            request_id = step.request_id
            self._buffer.add(lambda _, decision: decision.spawn(request, request_id))
        closing = await self._waits.closing(scope, step)
        if closing.error:
            raise ChildRunFailed(
                f"The child run of {name} did not complete. {closing.error.message}", code="child_failed"
            )
        return closing.value


def _as_arguments(journal: Journal, arguments: dict[str, Any] | None) -> dict[str, Any]:
    copy = {} if arguments is None else journal.as_json(arguments, "A tool's arguments")
    if not isinstance(copy, dict):
        raise TypeError(f"A tool's arguments must be a dict of names and values, not {type(arguments).__name__}.")
    return copy
