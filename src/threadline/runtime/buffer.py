"""What an attempt has produced and not yet committed."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from threadline.core.events import RequestClosed
from threadline.core.steps import Page
from threadline.engine.run_streams import StreamWrite
from threadline.engine.writer import Batch, Item, Text
from threadline.runtime.driver import refuse

_CAPACITY = 64 * 1024
_OVERHEAD = 192  # Each event counts for this much besides its content.


class Buffer:
    """Keeps items in order until the writer takes them as a batch. An agent has to wait only while it is full.

    `notify` wakes the attempt, and is called when anything but text is added. `on_text` is called when text is added to
    an empty buffer.
    """

    def __init__(self, notify: Callable[[], None]) -> None:
        self.closed = False
        self.is_empty = True
        self.is_urgent = False  # It holds more than text, or is full.
        self.free = _CAPACITY  # A writer must wait for `room` unless this is above zero.
        self.notify = self.on_text = notify
        self._page: Page | None = None  # Journal entries. They commit together with the items that they refer to.
        self._state: dict[str, bytes | None] | None = None
        self._pieces: dict[str, bytes] | None = None
        self._heard: list[RequestClosed] | None = None
        self._items: list[Item] = []
        self._text: Text | None = None  # The last item, while more deltas can join it.
        self._size_at_close = 0
        self._taken = 0
        self._committed = 0
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def is_settled(self) -> bool:
        return self.is_empty and self._committed == self._taken

    @property
    def last_number(self) -> int:
        """The number of the batch that holds, or will hold, the last thing added."""
        return self._taken + (not self.is_empty)

    def has_committed(self, number: int) -> bool:
        return self._committed >= number

    @property
    def size_bytes(self) -> int:
        return self._size_at_close if self.closed else _CAPACITY - self.free

    def add(self, item: Item, size: int = 0) -> None:
        if not self.closed:
            self._items.append(item)
            self._text = None
            self._grow(size + _OVERHEAD)

    def add_page(self, page: Page, size: int = 0) -> None:
        if self.closed:
            return
        if self._page:
            self._page.extend(page)
        else:
            self._page = page
        self._grow(size)

    def add_state(self, values: dict[str, bytes | None]) -> None:
        if not self.closed:
            self._state = (self._state or {}) | values
            self._grow(sum(len(value or b"") for value in values.values()))

    def add_piece(self, digest: str, data: bytes) -> None:
        if not self.closed:
            self._pieces = self._pieces or {}
            self._pieces[digest] = data
            self._grow(len(data))

    def rely_on(self, closing: RequestClosed) -> None:
        """The next batch will commit only if the log still has this event."""
        if not self.closed:
            self._heard = self._heard or []
            self._heard.append(closing)

    def add_message(self, name: str, line: bytes) -> None:
        """Consecutive messages for one stream travel as one item."""
        last = self._items[-1] if self._items else None
        if isinstance(last, StreamWrite) and last.name == name and not self.closed:
            last.lines.append(line)
            self.free -= len(line) + _OVERHEAD
        else:
            self.add(StreamWrite(name, [line]), len(line))

    def add_delta(self, part_id: str, delta: str) -> None:
        """Consecutive deltas of one part travel as one item."""
        text = self._text
        if text is not None and text.part_id is part_id:
            text.deltas.append(delta)
        elif self.closed:
            return
        else:
            self._text = text = Text(part_id, [delta])
            self._items.append(text)
            if self.is_empty:
                self.is_empty = False
                self.on_text()
        self.free -= len(delta) + _OVERHEAD

    async def room(self) -> None:
        while self.free <= 0:
            await self._next_progress()

    async def committed(self) -> None:
        """Waits until all that has been added so far is on disk."""
        number = self.last_number
        while self.closed or not self.has_committed(number):
            await self._next_progress()

    async def until_closed(self) -> NoReturn:
        while True:
            await self._next_progress()

    def take(self) -> Batch:
        self._taken += 1
        items, was_full = self._items, self.free <= 0
        others = self._page, self._state, self._pieces, self._heard
        is_text = len(items) == 1 and self._text is not None and not any(others)
        batch = Batch(self._taken, items, is_text, self.size_bytes, *others)
        self._items, self.is_empty, self.is_urgent = [], True, False
        self._text = self._page = self._state = self._pieces = self._heard = None
        if not self.closed:
            self.free = _CAPACITY
            if was_full:
                self._announce()  # The next batch fills while this one is on its way to the disk.
        return batch

    def confirm(self, batch: Batch) -> None:
        self._committed = batch.number
        if self._waiters:
            self._announce()

    def close(self) -> None:
        self._size_at_close = self.size_bytes
        self.closed, self.free, self._text = True, 0, None
        self._announce()

    def discard(self) -> None:
        self.close()
        self.take()
        self.on_text = self.notify

    def _grow(self, size: int) -> None:
        self.free -= size
        self._urge()

    def _urge(self) -> None:
        if not self.is_urgent:
            self.is_empty, self.is_urgent = False, True
            self.notify()

    def _announce(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def _next_progress(self) -> None:
        if self.closed:
            await refuse()
        if not self.is_empty:  # The caller is waiting for a commit, so do not delay it.
            self._urge()
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await waiter
