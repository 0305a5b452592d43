"""Giving the app each run's ending and each of its waits, at least once.

A notice is stored in the commit that makes its event, and removed once every hook has returned.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from threadline import telemetry
from threadline.log.change import Change
from threadline.log.commits import Log
from threadline.runtime.retries import persistently
from threadline.store import notices

Hook = Callable[[dict[str, Any]], Awaitable[object]]

_logger = logging.getLogger("threadline")
_TIMEOUT_SECONDS = 30.0
_MAX_PAUSE_SECONDS = 600.0


async def deliver(log: Log, hooks: Sequence[Hook], thread_id: str, seq: int) -> None:
    # Where one process owns the database no other can be delivering it, and after a crash it is due at once.
    held_seconds = _TIMEOUT_SECONDS + 5 if log.store.is_shared else 0
    lock = f"notice/{thread_id}"
    taken = await log.commit(lock, lambda change: notices.take(change.transaction, thread_id, seq, held_seconds))
    if taken is None:
        return
    tries, body = taken
    succeeded = await _call(hooks, body)

    async def settle(change: Change) -> None:
        if succeeded:
            notices.delete(change.writes, thread_id, seq)
        else:
            pause = min(0.25 * 2 ** min(tries, 20), _MAX_PAUSE_SECONDS)
            notices.postpone(change.writes, thread_id, seq, change.now + pause)

    await persistently(lambda: log.commit(lock, settle))


async def _call(hooks: Sequence[Hook], body: bytes) -> bool:
    notice = msgspec.json.decode(body)
    telemetry.set_subject(notice["thread_id"], notice["run_id"])
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            for hook in hooks:
                await hook(msgspec.json.decode(body))
    except Exception:
        _logger.exception("An on_run_event hook failed for run %s. It will be called again.", notice["run_id"])
        telemetry.HOOK_FAILURES.inc()
        return False
    return True
