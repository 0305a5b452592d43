"""`threadline chat`: a view of one thread above a composer that is never locked."""

import asyncio
from typing import Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Footer, Static

from threadline.cli.terminal import inert
from threadline.cli.widgets import Composer, Turn, fill, prompt_for
from threadline.client.connection import Connection, Unreachable, new_id, run_path
from threadline.core.errors import ThreadlineError
from threadline.core.messages import Message
from threadline.core.thread import Request
from threadline.core.view import Snapshot, View

_FRAME_SECONDS = 0.04


class Chat(App[Exception]):
    """Exits with the error that ended the thread's view, if one did."""

    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Composer"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c,ctrl+q", "quit", "Leave", priority=True),
        Binding("pageup", "scroll(-1)", show=False, priority=True),
        Binding("pagedown", "scroll(1)", show=False, priority=True),
    ]
    CSS = """
    #transcript { padding: 0 1; scrollbar-size-vertical: 1; }
    Turn.user { margin-bottom: 1; border-left: outer $accent; background: $boost; padding: 0 1; }
    Turn Markdown { padding: 0; }
    Turn MarkdownList MarkdownParagraph { margin: 0; }
    .aside { color: $text-muted; text-style: italic; margin-bottom: 1; }
    #queue { color: $warning; padding: 0 2; max-height: 8; }
    Composer, Composer:focus { height: auto; max-height: 10; border: round $accent; }
    """

    def __init__(self, server: Connection, thread_id: str, agent: str | None) -> None:
        super().__init__()
        self._server = server
        self._chat_thread_id = thread_id
        self._agent = agent
        self._view = View(Snapshot(id=thread_id))
        self._changed = asyncio.Event()
        self._connected = True
        self._in_order = asyncio.Lock()
        self._pending: dict[str, str] = {}  # Text by command id, until the view has reached the message.
        self._accepted_at: dict[str, int] = {}
        self._turns: dict[str, Turn] = {}
        self._failures: dict[str, str] = {}
        self._transcript = VerticalScroll(id="transcript", can_focus=False)
        self._queue = Static(id="queue", markup=False)
        self._composer = Composer(highlight_cursor_line=False, placeholder="Enter sends. Ctrl-J starts a new line.")

    def unsent(self) -> list[str]:
        texts = [text for command_id, text in self._pending.items() if command_id not in self._accepted_at]
        return [text for text in (*texts, self._composer.text) if text.strip()]

    def compose(self) -> ComposeResult:
        yield from (self._transcript, self._queue, self._composer, Footer())

    def on_mount(self) -> None:
        self._server.on_connected = self._on_connected
        self._transcript.anchor()
        self.run_worker(self._follow())
        self.run_worker(self._draw_changes())

    def on_composer_submitted(self, draft: Composer.Submitted) -> None:
        request = next((r for r in self._view.snapshot().requests if r.kind in ("approval", "question")), None)
        if request and not draft.now and (answer := _as_answer(request, draft.text.strip())):
            self.run_worker(self._respond(request, answer, draft.text))
        elif draft.text.strip():
            self._send(draft.text, if_busy="interrupt" if draft.now else None)
        elif draft.now:
            self._promote_first()

    def _promote_first(self) -> None:
        if queue := self._view.snapshot().queue:
            self.run_worker(self._command("promote", run_id=queue[0].run_id, interrupts=self._run_in_view()))
        elif self._pending:
            self.run_worker(
                self._command("promote", command_id=next(reversed(self._pending)), interrupts=self._run_in_view())
            )

    def _run_in_view(self) -> str | None:
        """The run that the user means to stop. A command that is delayed must not stop a later one."""
        active = self._view.snapshot().active_run
        return active.id if active else next(iter(self._pending), None)

    def on_composer_stopped(self) -> None:
        if active := self._view.snapshot().active_run:
            self.run_worker(self._command("cancel", run_id=active.id))
        elif self._pending:
            self.run_worker(self._command("cancel", command_id=next(iter(self._pending))))

    def action_scroll(self, pages: int) -> None:
        (self._transcript.scroll_page_up if pages < 0 else self._transcript.scroll_page_down)()

    def _send(self, text: str, if_busy: str | None) -> None:
        command_id = new_id()
        interrupts = self._run_in_view() if if_busy else None
        self._pending[command_id] = text
        self._changed.set()
        self._transcript.anchor()
        self.run_worker(self._deliver(command_id, text, if_busy=if_busy, interrupts=interrupts))

    async def _deliver(self, command_id: str, text: str, **options: str | None) -> None:
        """Only a refusal hands the text back. While the outcome is unknown, the same command goes again."""
        fields = {"id": command_id, "message_id": command_id, "text": text, "agent": self._agent, **options}
        async with self._in_order:
            while command_id in self._pending and command_id not in self._accepted_at:
                try:
                    self._accepted_at[command_id] = (
                        await self._server.command(self._chat_thread_id, "send", **fields)
                    ).seq
                except Unreachable:
                    await asyncio.sleep(1)
                except ThreadlineError as refusal:
                    if refusal.retryable or refusal.status >= 500:
                        await asyncio.sleep(1)
                    else:
                        self._pending.pop(command_id, None)
                        self._hand_back(text, refusal)
        self._changed.set()

    async def _respond(self, request: Request, answer: dict[str, Any], text: str) -> None:
        try:
            await self._server.command(self._chat_thread_id, "respond", request_id=request.request_id, **answer)
        except (ThreadlineError, Unreachable) as error:
            self._hand_back(text, error)

    def _hand_back(self, text: str, error: Exception) -> None:
        self._composer.insert(f"{text}\n" if self._composer.text else text, (0, 0))
        self._complain(error)

    async def _command(self, kind: str, **fields: str | None) -> None:
        try:
            async with self._in_order:
                await self._server.command(self._chat_thread_id, kind, **fields)
        except (ThreadlineError, Unreachable) as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        self.notify(inert(str(error)), severity="error", markup=False, timeout=10)

    def _on_connected(self, connected: bool) -> None:
        self._connected = connected
        self._changed.set()

    async def _follow(self) -> None:
        try:
            async for view in self._server.watch(self._chat_thread_id):
                self._view = view
                self._changed.set()
        except (ThreadlineError, Unreachable) as error:
            self.exit(error)

    async def _draw_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            snapshot = self._view.snapshot()
            await self._draw_transcript(snapshot.messages)
            self._draw_queue(snapshot)
            state = "reconnecting…" if not self._connected else "answering" if snapshot.active_run else "idle"
            self._composer.border_title = f"{self._chat_thread_id} · {state}"
            await asyncio.sleep(_FRAME_SECONDS)

    async def _draw_transcript(self, messages: list[Message]) -> None:
        shown = list(self._turns)
        for index, message_id in enumerate(shown):
            if index >= len(messages) or messages[index].id != message_id:
                await self._transcript.remove_children([self._turns.pop(stale) for stale in shown[index:]])
                break
        for message in messages:
            if message.id not in self._turns:
                self._turns[message.id] = Turn(message)
                await self._transcript.mount(self._turns[message.id])
            await self._turns[message.id].show(message, await self._failure(message))

    async def _failure(self, message: Message) -> str | None:
        if message.status == "failed" and message.run_id and message.id not in self._failures:
            try:
                self._failures[message.id] = (await self._server.get(run_path(message.run_id)))["error"]["message"]
            except (ThreadlineError, Unreachable) as error:
                self._failures[message.id] = f"The reason could not be fetched. {error}"
        return self._failures.get(message.id)

    def _draw_queue(self, snapshot: Snapshot) -> None:
        queued = [run.message for run in snapshot.queue]
        seen = {message.id for message in [*queued, *snapshot.messages]}
        for command_id in list(self._pending):
            if command_id in seen or self._accepted_at.get(command_id, snapshot.seq + 1) <= snapshot.seq:
                del self._pending[command_id]
        rows = [prompt_for(request) for request in snapshot.requests]
        rows += [("held" if snapshot.queue_held else "queued", message.text) for message in queued]
        rows += [("steering", message.text) for message in snapshot.steering]
        rows += [("sending", text) for text in self._pending.values()]
        fill(self._queue, [f"{state}: {' '.join(text[:500].split())}" for state, text in rows])


def _as_answer(request: Request, text: str) -> dict[str, Any] | None:
    if request.kind == "question":
        return {"value": text} if text else None
    return {"approved": text.lower().startswith("y")} if text.lower() in ("y", "yes", "n", "no") else None
