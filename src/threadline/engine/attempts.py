"""The commits that a worker makes: claiming a run, and writing for it under the claim's token.

Each can be repeated safely, because a commit that seemed to fail may have happened.
"""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from threadline.core import events as e
from threadline.core.decision import Decision
from threadline.core.messages import Message
from threadline.core.schedule import OnCrash, Schedule
from threadline.core.thread import LiveRun
from threadline.engine.change import ThreadChange, ThreadCommits
from threadline.engine.state import log_name, pen_of
from threadline.log.commits import Change
from threadline.store import messages

# A rule to apply under the thread's lock, in its place among an attempt's events.
Action = Callable[[Schedule, Decision], None]


class Claim(Struct):
    """The right to execute a run, and what an attempt needs in order to begin."""

    token: str
    run: LiveRun
    input: Message
    elapsed_seconds: float


class Batch(Struct, gc=False):
    number: int
    items: list[e.Event | Action]
    only_deltas: bool


class Attempts:
    def __init__(self, commits: ThreadCommits) -> None:
        self._commits = commits

    async def claim(self, thread_id: str, worker: str, token: str, agent: str, on_crash: OnCrash) -> Claim | None:
        """None if the thread has no run that is due for `agent`."""

        async def work(locked: ThreadChange) -> Claim | None:
            run, schedule = locked.thread.active, locked.row.schedule
            if run is None or run.record.agent != agent:
                return None
            if schedule.token != token:
                if not schedule.claim(locked.decision, worker, token, on_crash):
                    return None
                if run.record.attempt > 1 and (parts := (await locked.answer()).parts()):
                    locked.decision.emit(e.PartsRetracted(run_id=run.id, part_ids=[p["id"] for p in parts]))
                await locked.save()
            message = await messages.load(locked.transaction, thread_id, run.record.input_id)
            assert message
            return Claim(token, run, message, schedule.elapsed_seconds)

        return await self._commits.commit(thread_id, work)

    async def write(self, thread_id: str, token: str, batch: Batch) -> bool:
        """Commits a batch, once. Returns whether the token still holds the run afterwards."""

        async def work(change: Change) -> bool:
            # Checked under the lock, so no write can land after the commit that revokes its token.
            pen = pen_of(change.stream)
            if pen.token != token:
                return False
            stream = change.touch()
            if pen.batch >= batch.number:
                return True
            if not batch.only_deltas:
                return await self._apply(await self._commits.load(change, thread_id), token, batch)
            skew = stream.tail.position - pen.run_seq
            delta: e.PartDelta
            for run_seq, delta in enumerate(batch.items, start=pen.run_seq + 1):  # type: ignore[assignment]
                delta.seq, delta.run_seq = run_seq + skew, run_seq
            change.append(e.encode_events(batch.items), len(batch.items))
            pen.batch, pen.run_seq = batch.number, pen.run_seq + len(batch.items)
            stream.writer = msgspec.json.encode(pen)
            return True

        return await self._commits.log.commit(log_name(thread_id), work)

    async def recover(self, thread_id: str, token: str) -> None:
        """Takes a run from the attempt that holds `token`, which has died."""

        async def work(locked: ThreadChange) -> None:
            if locked.row.schedule.token == token:
                locked.row.schedule.recover(locked.decision)
                await locked.save()

        await self._commits.commit(thread_id, work)

    async def unwound(self, thread_id: str, token: str) -> None:
        """Says that a stopped attempt's task has ended, so the next run need not wait out the grace."""

        async def work(locked: ThreadChange) -> None:
            if locked.row.schedule.unwinding_token == token:
                locked.row.schedule.unwound()
                await locked.save()

        await self._commits.commit(thread_id, work)

    async def _apply(self, locked: ThreadChange, token: str, batch: Batch) -> bool:
        for item in batch.items:
            if isinstance(item, e.Event):
                locked.decision.emit(item)
            else:
                item(locked.row.schedule, locked.decision)
        locked.pen.batch = batch.number
        await locked.save()
        return locked.row.schedule.token == token
