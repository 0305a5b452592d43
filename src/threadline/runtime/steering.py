"""Handing steering messages to an agent: each once, and at the same place on a replay."""

import asyncio

from threadline.core.messages import Message
from threadline.engine.reads import Reads
from threadline.runtime.branches import Scope
from threadline.runtime.journal import Journal
from threadline.runtime.retries import persistently


class Steering:
    """A read is treated like output. It stands if a recorded step follows or encloses it, and is otherwise redone."""

    def __init__(self, journal: Journal, reads: Reads, thread_id: str) -> None:
        self._journal = journal
        self._reads = reads
        self._thread_id = thread_id
        self._delivered = {message_id for ids in journal.kept_steering.values() for message_id in ids}

    async def read(self) -> list[Message]:
        scope = self._journal.branches.current()
        scope.steering_count += 1
        place = f"{scope.path}:{scope.step_count}.{scope.steering_count}"
        await asyncio.sleep(0)  # An agent may call this in a loop that awaits nothing else.
        message_ids = self._journal.kept_steering.get(place, [])
        if not message_ids and not self._journal.is_replaying(scope):
            message_ids = [message_id for message_id in await self._accept() if message_id not in self._delivered]
            self._delivered.update(message_ids)
            if message_ids:
                scope.steering[place] = message_ids
        if not message_ids:
            return []
        return await persistently(lambda: self._reads.settled(self._thread_id, message_ids))

    def take_back(self, scope: Scope) -> None:
        """What a failed try of a step has read is offered again."""
        self._delivered -= {message_id for ids in scope.steering.values() for message_id in ids}

    async def _accept(self) -> list[str]:
        """Moves waiting messages into the run, and returns all that it has ever been given."""
        buffer = self._journal.buffer
        await buffer.room()
        thread = await persistently(lambda: self._reads.thread(self._thread_id))
        if thread.steering:
            buffer.add(lambda _, decision: decision.read_steering())
            await buffer.committed()
            thread = await persistently(lambda: self._reads.thread(self._thread_id))
        return thread.active.steered if thread.active and thread.active.id == self._journal.run_id else []
