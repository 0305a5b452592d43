"""The `Run` that an agent is given."""

import asyncio
import itertools
from typing import Any

from threadline.core import events as e
from threadline.core.limits import MIB, through_json
from threadline.core.messages import Message
from threadline.engine.attempts import Claim
from threadline.engine.reads import Reads
from threadline.runtime.buffer import Buffer
from threadline.runtime.retries import persistently


class Run:
    """One run of an agent. When the run is stopped, the agent's task is cancelled."""

    id: str
    thread_id: str
    attempt: int
    """Counts from 1. It grows each time the function is run again for the same run."""
    user: str | None
    """Who sent the message, or None if the server has no authentication."""
    context: Any
    """The JSON given with the send. It comes from the client, so do not trust it."""
    input: Message

    def __init__(self, claim: Claim, buffer: Buffer, reads: Reads) -> None:
        record = claim.run.record
        self.id, self.thread_id, self.attempt = (record.id, record.thread_id, record.attempt)
        self.user, self.context, self.input = record.user, record.context, claim.input
        self._buffer = buffer
        self._reads = reads
        self._ids = (f"p{claim.token[:10]}_{number}" for number in itertools.count(1))
        self._open_kind: str | None = None
        self._open_part_id = ""
        self._steering_to_repeat = [message_id for ids in claim.run.steered.values() for message_id in ids]

    async def history(self, limit: int | None = None) -> list[Message]:
        """The last `limit` messages of the current branch, ending with `input`. Always valid model input."""
        if limit is not None and limit < 1:
            raise ValueError(f"limit must be at least 1, or None for all. It is {limit!r}.")
        return await persistently(lambda: self._reads.history(self.thread_id, self.input.id, limit))

    async def write(self, text: str) -> None:
        """Adds text to the answer, as `yield` does."""
        if self._buffer.must_wait:
            await self._buffer.room()
        self._add_text("text", text)

    async def reason(self, text: str) -> None:
        """Adds reasoning, which clients show apart from the answer."""
        await self._buffer.room()
        self._add_text("reasoning", text)

    async def emit(self, name: str, data: Any) -> None:
        """Adds a data part: any JSON, under a name of your own."""
        if not isinstance(name, str):
            raise TypeError(f"A data part's name must be a string, not {type(name).__name__}.")
        name, data = through_json([name, data], "A data part")
        await self._buffer.room()
        self._end_part()
        part_id = next(self._ids)
        self._buffer.add(e.PartStarted(run_id=self.id, part_id=part_id, kind="data", name=name, data=data))
        self._buffer.add(e.PartEnded(run_id=self.id, part_id=part_id))

    async def add_usage(self, **counts: int) -> None:
        """Adds to the run's `usage`, as in `add_usage(input_tokens=12, output_tokens=80)`."""
        if not all(isinstance(count, int) for count in counts.values()):
            raise TypeError(f"Usage is counted in integers, not {counts!r}.")
        await self._buffer.room()
        self._buffer.add(e.RunUsage(run_id=self.id, usage=through_json(counts, "Usage")))

    async def steering(self) -> list[Message]:
        """The messages sent with `if_busy="steer"` since the last call. Any left unread become the next run."""
        await asyncio.sleep(0)
        message_ids, self._steering_to_repeat = self._steering_to_repeat, []
        if not message_ids and (await persistently(lambda: self._reads.thread(self.thread_id))).steering:
            step_id = next(self._ids)
            self._buffer.add(lambda _, decision: decision.read_steering(step_id))
            await self._buffer.committed()
            active = (await persistently(lambda: self._reads.thread(self.thread_id))).active
            message_ids = active.steered.get(step_id, []) if active else []
        return await persistently(lambda: self._reads.settled(self.thread_id, message_ids)) if message_ids else []

    def _add_text(self, kind: str, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"An answer's text must be a string, not {type(text).__name__}. Use run.emit for data.")
        if not text:
            return
        if type(text) is not str or not text.isascii():
            text = text.encode(errors="replace").decode()  # JSON cannot hold half of a surrogate pair.
        if len(text) > MIB:
            through_json(text, "The text of one write")
        if self._open_kind != kind:
            self._end_part()
            self._open_kind, self._open_part_id = kind, next(self._ids)
            self._buffer.add(e.PartStarted(run_id=self.id, part_id=self._open_part_id, kind=kind))
        self._buffer.add_delta(e.PartDelta(run_id=self.id, part_id=self._open_part_id, delta=text))

    def _end_part(self) -> None:
        if self._open_kind:
            self._buffer.add(e.PartEnded(run_id=self.id, part_id=self._open_part_id))
            self._open_kind = None
