"""The background task that compacts, expires and reclaims. Any number of processes may run it at once."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from threadline.core.errors import ThreadlineError
from threadline.engine import Engine
from threadline.maintenance import compaction, retention

_logger = logging.getLogger("threadline")
PAUSE_SECONDS = 1.0
_PAUSE_AFTER_FAULT_SECONDS = 30.0
_MAX_RETENTION_PAUSE_SECONDS = 3600.0


@contextlib.asynccontextmanager
async def housekeeping(engine: Engine, retention_seconds: float | None) -> AsyncIterator[None]:
    log = engine.log
    slack = None if retention_seconds is None else retention_seconds / 10  # How late an event may expire.

    async def tidy() -> bool:
        """Space is given back last, since until then it is being reused."""
        return await compaction.compact_ripe(log, slack) or await log.store.reclaim()

    chores = [
        _repeat(tidy, PAUSE_SECONDS),
        _repeat(functools.partial(retention.remove_expired_streams, log), PAUSE_SECONDS),
        _repeat(functools.partial(retention.remove_unnamed_files, log), PAUSE_SECONDS),
    ]
    if retention_seconds and slack:
        pause = min(max(slack, PAUSE_SECONDS), _MAX_RETENTION_PAUSE_SECONDS)
        chores.append(_repeat(functools.partial(retention.remove_old_events, log, retention_seconds), pause))
    tasks = [asyncio.create_task(chore) for chore in chores]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _repeat(chore: Callable[[], Awaitable[bool | None]], pause_seconds: float) -> None:
    """A chore that returns true has more to do, and goes again at once."""
    pause = PAUSE_SECONDS
    while True:
        await asyncio.sleep(pause)
        try:
            pause = 0 if await chore() else pause_seconds
        except Exception as error:
            pause = PAUSE_SECONDS
            if not (isinstance(error, ThreadlineError) and error.retryable):
                _logger.exception("Housekeeping failed. It will be tried again.")
                pause = _PAUSE_AFTER_FAULT_SECONDS
