"""One commit's worth of events on one thread, and the moves that every kind of commit shares."""

from datetime import UTC, datetime
from typing import Any

from threadline.core import events as e
from threadline.core.messages import Ending, Message
from threadline.core.thread import LiveRun, RunRecord, Thread

_CHANGES_RECORD = (e.Order, e.RunStarted, e.RunResumed, e.RunUsage, e.RunFinished)


class Decision:
    """Numbers each event and folds it into `thread` at once, so the next rule sees its effect.

    The time and the `nonce`, from which new ids are made, are given: equal inputs give equal events.
    """

    def __init__(self, thread: Thread, now: float, nonce: str) -> None:
        self.thread = thread
        self.now = now
        self.events: list[e.Event] = []
        self.settled: list[Message] = []
        self.changed_runs: dict[str, RunRecord] = {}
        self._at = datetime.fromtimestamp(now, UTC)
        self._nonce = nonce
        self._id_count = 0

    def new_id(self, prefix: str) -> str:
        self._id_count += 1
        return f"{prefix}_{self._nonce}{self._id_count:x}"

    def emit(self, event: e.Event) -> None:
        run = self.thread.find(event.run_id)
        event.seq = self.thread.seq + 1
        if event.run_id:
            event.run_seq = run.run_seq + 1 if run else 1
        self.events.append(event)
        if type(event) is e.PartDelta:
            assert run
            self.thread.seq, run.run_seq = event.seq, event.run_seq
            return
        event.at = self._at
        self.settled += self.thread.apply(event)
        if isinstance(event, _CHANGES_RECORD) and (run := run or self.thread.find(event.run_id)):
            self.changed_runs[run.id] = run.record

    def start(self, run_id: str) -> None:
        assert self.thread.active is None
        self.emit(e.RunStarted(run_id=run_id, message_id=self.new_id("msg")))

    def start_next(self) -> None:
        thread = self.thread
        if thread.active is None and thread.queue and not thread.queue_held:
            self.start(thread.queue[0].id)

    def finish(self, run: LiveRun, status: Ending, error: e.RunError | None = None, result: Any = None) -> None:
        """Ends a run and closes all that it left open. The caller chooses what starts next."""
        for part_id in list(run.open_parts):
            self.emit(e.PartEnded(run_id=run.id, part_id=part_id))
        self.emit(e.RunFinished(run_id=run.id, status=status, error=error, usage=run.record.usage, result=result))
        if self.thread.active is None:
            self.queue_unread_steering()

    def interrupt(self) -> None:
        if self.thread.active:
            self.finish(self.thread.active, "interrupted")

    def queue_unread_steering(self) -> None:
        if not self.thread.steering:
            return
        last = self.thread.steering[-1]
        self.emit(
            e.RunQueued(
                run_id=self.new_id("run"),
                command_id=last.command_id,
                agent=last.agent,
                context=last.context,
                user=last.user,
                input_id=last.message.id,
                message_ids=[event.message.id for event in self.thread.steering],
            )
        )

    def read_steering(self, step_id: str) -> None:
        assert self.thread.active
        if message_ids := [event.message.id for event in self.thread.steering]:
            self.emit(e.MessageSteered(run_id=self.thread.active.id, message_ids=message_ids, step_id=step_id))

    def delete(self) -> None:
        thread = self.thread
        for event in list(thread.steering):
            self.emit(e.MessageWithdrawn(message_id=event.message.id))
        for run in [thread.active, *thread.queue]:
            if run:
                self.finish(run, "cancelled")
        self.emit(e.ThreadDeleted())
