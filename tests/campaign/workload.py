"""Impatient users. Each thread is open in two clients, which command it at once and watch all that it does."""

import asyncio
import contextlib
import itertools

import msgspec

from tests.campaign.history import Violation, answer_of
from threadline import ThreadlineError

_AGENTS = ["talk", "fragile", "research", "research", "shop", "shop", "exporter", "delegate"]
_LONG_QUEUE = 3
# What losing a race or a connection can cause. Any other error is a violation.
_EXPECTED = {"thread_busy", "already_started", "already_answered", "run_cancelled", "command_cancelled"}
_EXPECTED |= {"outcome_unknown"}


class User:
    """One client's hold on one thread. Each method that `_choices` names is an operation."""

    def __init__(self, name, client, thread_id, history, random, tasks):
        self.thread = client.thread(thread_id)
        self.events = []
        self.run_watchers = []
        self._name = name
        self._client = client
        self._history = history
        self._random = random
        self._tasks = tasks
        self._numbers = itertools.count(1)
        self._sent = []
        self._watcher = None

    async def open(self):
        await self.send()
        self._history.live_logs.append((self.thread.id, self.events))
        self._start(self._read_log())
        await self.reopen()

    async def work(self, stopping, habit):
        """`habit` names an operation to make far more often."""
        while not stopping.is_set():
            await asyncio.sleep(self._random.uniform(0.05, 0.5))
            choices = self._choices(self.thread.view)
            weights = [weight * (20 if each.__name__ == habit else 1) for each, weight in choices.items()]
            [operation] = self._random.choices(list(choices), weights)
            self._history.operations[operation.__name__] += 1
            with self._reporting(_EXPECTED):
                await operation()
            await self._take_drafts_back()

    async def unblock(self):
        """Does what the thread needs from a person in order to come to rest."""
        with self._reporting(_EXPECTED):
            if self.thread.view.queue_held:
                await self.release_queue()
            if _approvals(self.thread.view):
                await self.respond()

    def _choices(self, view):
        has_room, is_queued, is_active = len(view.queue) < _LONG_QUEUE, bool(view.queue), bool(view.active_run)
        return {
            self.look: 20 * is_active,
            self.send: 8 * has_room,
            self.steer: 3 * has_room,
            self.interrupt: 1,
            self.send_if_idle: 1,
            self.send_and_take_back: 1,
            self.resend: 2 * bool(self._sent),
            self.regenerate: 0.5 * bool(view.messages),
            self.stop: 1 * is_active,
            self.respond: 60 * bool(_approvals(view)),
            self.promote: 1 * is_queued,
            self.cancel_queued: 2 * is_queued,
            self.edit_queued: 3 * is_queued,
            self.move_queued: 2 * is_queued,
            self.hold_queue: 0.5,
            self.release_queue: 20 * view.queue_held,
            self.reopen: 1,
            self.reconnect: 5 * (self._client.connection == "offline"),
        }

    async def look(self):
        self._history.thread_views.append(self.thread.view)

    async def send(self, if_busy="queue"):
        text = self._type("message")
        options = {"id": text, "agent": self._random.choice(_AGENTS), "if_busy": if_busy}
        self._sent.append(options)
        receipt = await self._command(self.thread.send(text, **options))
        if receipt.run_id and self._random.random() < 0.3:
            self.run_watchers.append(self._start(self._watch_run(receipt.run_id)))

    async def steer(self):
        await self.send("steer")

    async def send_if_idle(self):
        await self.send("reject")

    async def interrupt(self):
        agent = self._random.choice(_AGENTS)
        await self._command(self.thread.send(self._type("message"), agent=agent, if_busy="interrupt"))

    async def send_and_take_back(self):
        text = self._type("message")

        async def send():
            with self._reporting(_EXPECTED):
                await self._command(self.thread.send(text, id=text, if_busy="queue"))

        sending = self._start(send())
        await asyncio.sleep(self._random.uniform(0, 0.01))
        if any(pending.id == text for pending in self.thread.view.pending):
            await self._command(self.thread.cancel(text))
        await sending

    async def resend(self):
        options = self._random.choice(self._sent[-5:])
        await self._command(self.thread.send(options["id"], **options))

    async def regenerate(self):
        asked = [message for message in self.thread.view.messages if message.role == "user"]
        await self._command(self.thread.regenerate(asked[-1].id))

    async def stop(self):
        await self._command(self.thread.stop())

    async def respond(self):
        request_id = _approvals(self.thread.view)[0]
        await self._command(self.thread.respond(request_id, approved=self._random.random() < 0.75))

    async def promote(self):
        await self._command(self.thread.promote(self._queued()))

    async def cancel_queued(self):
        await self._command(self.thread.cancel(self._queued()))

    async def edit_queued(self):
        await self._command(self.thread.edit_queued(self._queued(), self._type("edit")))

    async def move_queued(self):
        await self._command(self.thread.move_queued(self._queued(), self._random.randrange(_LONG_QUEUE)))

    async def hold_queue(self):
        await self._command(self.thread.hold_queue())

    async def release_queue(self):
        await self._command(self.thread.release_queue())

    async def reopen(self):
        """The view starts again from a snapshot."""
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        self._watcher = self._start(self._watch())

    async def reconnect(self):
        self._client.reconnect()

    async def _take_drafts_back(self):
        """A message whose fate is unknown is sent again. Any other draft is noted and dismissed."""
        while drafts := self.thread.view.returned:
            draft = drafts[0]
            if draft.outcome == "unknown" and draft.text.startswith("message"):
                self._history.operations["send_draft_again"] += 1
                with self._reporting(_EXPECTED):
                    await self._command(self.thread.send(draft.text, replaces=draft.id))
            else:
                self._history.handed_back[draft.text] = draft.outcome
                self.thread.dismiss(draft.id)

    async def _command(self, call):
        try:
            receipt = await call
        except ThreadlineError as error:
            if command_id := error.fields.get("command_id"):
                self._history.answers.append(answer_of(self.thread.id, command_id, {"code": error.code}))
            raise
        if receipt:
            self._history.answers.append(answer_of(self.thread.id, receipt.command_id, msgspec.to_builtins(receipt)))
        return receipt

    async def _read_log(self):
        async for event in self.thread.events():
            self.events.append(event)

    async def _watch(self):
        seq = 0
        async with contextlib.aclosing(self.thread.watch()) as views:
            async for view in views:
                if view.seq < seq:
                    detail = f"A view went back from event {seq} to {view.seq}."
                    self._history.mishaps.append(Violation("P2", detail, self.thread.id))
                seq = view.seq

    async def _watch_run(self, run_id):
        self._history.run_views.append(await self._client.run(run_id).wait())

    def _type(self, kind):
        text = f"{kind}-{self._name}-{next(self._numbers)}"
        self._history.typed[text] = self.thread.id
        return text

    def _queued(self):
        return self._random.choice(self.thread.view.queue).run_id

    def _start(self, coroutine):
        async def report():
            with self._reporting():
                await coroutine

        task = asyncio.create_task(report())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @contextlib.contextmanager
    def _reporting(self, expected=()):
        try:
            yield
        except Exception as error:
            if not (isinstance(error, ThreadlineError) and error.code in expected):
                self._history.mishaps.append(Violation("client", f"User {self._name} got {error!r}.", self.thread.id))


def _approvals(view):
    return [request.request_id for request in view.requests if request.kind == "approval"]
