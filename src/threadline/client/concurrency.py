"""Waking whoever waits for a change, and owning tasks that outlive the call which began them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Changes:
    """Keeps no backlog, so one who is slow sees only the latest state."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    def upcoming(self) -> asyncio.Event:
        """Take this before looking at the state, and no change can slip between the look and the wait."""
        return self._next

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next.wait()


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def stop(self) -> None:
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)
