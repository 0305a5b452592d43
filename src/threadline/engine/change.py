"""The one path by which a thread changes: lock, load, decide, write state and events, commit, tell."""

import functools
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from threadline.core.answer import Answer
from threadline.core.decision import Decision
from threadline.core.events import encode_events
from threadline.core.schedule import Schedule
from threadline.core.thread import Thread
from threadline.engine.state import Pen, fold_answer, load_row, log_name, pen_of
from threadline.log.commits import Change, Log
from threadline.store import messages, runs, threads
from threadline.store.threads import ThreadRow

_T = TypeVar("_T")


class ThreadChange:
    """A locked thread. Rules emit events into `decision`, and `save` turns them into writes."""

    def __init__(self, change: Change, row: ThreadRow, listeners: list[Callable[[ThreadRow], None]]) -> None:
        self.change = change
        self.transaction = change.transaction
        self.row = row
        self.thread = row.thread
        self.pen = pen_of(change.stream)
        # Time comes first so that new ids sit together in an index. Nothing reads an order from them.
        self.decision = Decision(row.thread, change.now, f"{int(change.now * 1000):011x}{secrets.token_hex(6)}")
        self._started_seq = row.thread.active.started_seq if row.thread.active else 0
        self._listeners = listeners

    async def answer(self) -> Answer:
        """The answer of the run that was active when the lock was taken."""
        answer = await fold_answer(self.transaction, self.change.touch(), self._started_seq)
        answer.apply(self.decision.events)
        return answer

    async def save(self) -> None:
        change, row, thread, decision = (self.change, self.row, self.thread, self.decision)
        row.schedule = row.schedule.follow(decision)
        if thread.deleted:
            # The last events stay, for live readers on any process. They hold nothing that a user wrote.
            change.discard_history()
            threads.erase(change.writes, thread.id)
        else:
            await self._save_derived()
        if decision.events:
            change.append(encode_events(decision.events), len(decision.events))
        token = row.schedule.token
        batch = self.pen.batch if token == self.pen.token else 0
        stream = change.touch()
        stream.writer = msgspec.json.encode(Pen(token, batch, thread.active.run_seq if thread.active else 0))
        stream.closed = thread.deleted
        threads.save(change.writes, row)
        change.after_commit = self._tell_listeners

    async def _save_derived(self) -> None:
        writes = self.change.writes
        for message in self.decision.settled:
            if message.role == "assistant":
                message.parts = (await self.answer()).parts()
            messages.insert(writes, self.thread.id, self.thread.seq, message)
        runs.save(writes, self.row.owner, list(self.decision.changed_runs.values()))

    def _tell_listeners(self) -> None:
        for listener in self._listeners:
            listener(self.row)


class ThreadCommits:
    def __init__(self, log: Log) -> None:
        self.log = log
        # Called after each commit in this process that changed more than the text of an answer.
        self.listeners: list[Callable[[ThreadRow], None]] = []

    def commit(
        self,
        thread_id: str,
        work: Callable[[ThreadChange], Awaitable[_T]],
        *,
        owner: str | None = None,
        listed: bool = True,
    ) -> Awaitable[_T]:
        """Runs `work` on the locked thread. One that does not exist is a blank, stored only if `work` saves it."""
        return self.log.commit(log_name(thread_id), functools.partial(self._run, thread_id, work, owner, listed))

    async def load(self, change: Change, thread_id: str, owner: str | None = None, listed: bool = True) -> ThreadChange:
        row = await load_row(change.transaction, thread_id, change.stream)
        row = row or ThreadRow(Thread(id=thread_id), Schedule(), owner or "", listed)
        return ThreadChange(change, row, self.listeners)

    async def _run(
        self,
        thread_id: str,
        work: Callable[[ThreadChange], Awaitable[_T]],
        owner: str | None,
        listed: bool,
        change: Change,
    ) -> _T:
        return await work(await self.load(change, thread_id, owner, listed))
