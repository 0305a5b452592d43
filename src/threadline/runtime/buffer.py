"""What an attempt has produced and not yet committed."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from threadline.core.events import PartDelta
from threadline.engine.attempts import Batch, Item
from threadline.engine.run_streams import StreamWrite

_MAX_ITEMS = 256
_MAX_SIZE = 256 * 1024
_MESSAGE_OVERHEAD = 256


class Buffer:
    """Keeps items in order until the attempt takes them as a batch. A writer waits only while it is full."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self.closed = False
        self.notify = notify  # Wakes the attempt.
        self.marks: list[bytes] = []  # They commit with the items that they stand for.
        self._items: list[Item] = []
        self._size = 0
        self._only_deltas = True
        self._taken = 0
        self._committed = 0
        self._progress = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._items

    @property
    def is_settled(self) -> bool:
        return not self._items and self._committed == self._taken

    def add(self, item: Item, size: int = 0) -> None:
        self._only_deltas = False
        self._append(item, size)

    def add_message(self, name: str, line: bytes) -> None:
        """Consecutive messages for one stream travel as one item."""
        last = self._items[-1] if self._items else None
        if isinstance(last, StreamWrite) and last.name == name and not self.closed:
            last.lines.append(line)
        else:
            self.add(StreamWrite(name, [line]))
        self._size += len(line) + _MESSAGE_OVERHEAD

    def add_delta(self, delta: PartDelta) -> None:
        self._append(delta, len(delta.delta))

    @property
    def must_wait(self) -> bool:
        return self.closed or len(self._items) >= _MAX_ITEMS or self._size >= _MAX_SIZE

    async def room(self) -> None:
        while self.must_wait:
            await self._next_progress()

    async def committed(self) -> None:
        """Waits until all that has been added so far is on disk."""
        number = self._taken + bool(self._items)
        while self.closed or self._committed < number:
            await self._next_progress()

    async def until_closed(self) -> NoReturn:
        while True:
            await self._next_progress()

    def take(self) -> Batch:
        self._taken += 1
        batch = Batch(self._taken, self._items, self._only_deltas, self.marks)
        self._items, self._size, self._only_deltas, self.marks = [], 0, True, []
        return batch

    def confirm(self, batch: Batch) -> None:
        self._committed = batch.number
        self._announce()

    def close(self) -> None:
        self.closed = True
        self._announce()

    def _append(self, item: Item, size: int) -> None:
        if self.closed:
            return
        if not self._items:
            self.notify()
        self._items.append(item)
        self._size += size

    def _announce(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def _next_progress(self) -> None:
        if self.closed:
            await _stop()
        await self._progress.wait()


async def _stop() -> NoReturn:
    """Cancels an agent that goes on after its run has ended. The pause keeps a stubborn one from hogging the loop."""
    await asyncio.sleep(0)
    raise asyncio.CancelledError
