"""The commands that talk to a running server."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from threadline.cli.terminal import GrowingText, fail, flag, inert, note
from threadline.client.connection import Connection, Unreachable, new_id, run_path, thread_path
from threadline.core.answer import Answer
from threadline.core.errors import ThreadlineError
from threadline.core.events import RunFinished, RunWaiting, event_from_json

_DEFAULT_URL = "http://127.0.0.1:8440"
_Url = Annotated[str, flag("--url", "The server.")]
_Token = Annotated[str | None, flag("--token", "Sent as a bearer token.")]
_Json = Annotated[bool, flag("--json", "Print JSON.")]
_Agent = Annotated[str | None, flag("--agent", "The agent to ask. By default the server's first.")]
_Thread = Annotated[str | None, flag("--thread", "The thread. By default a new one.")]
_Limit = Annotated[int, flag("--limit", "How many to list.", min=1, max=1000)]
_ThreadOrRun = Annotated[str, typer.Argument(metavar="ID", help="A thread or a run.")]


def chat(thread: _Thread = None, agent: _Agent = None, url: _Url = _DEFAULT_URL, token: _Token = None) -> None:
    """Chat in the terminal. You can type while it answers."""
    from threadline.cli.chat import Chat

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        fail("`threadline chat` needs a terminal. In a script, use `threadline send`.")
    thread_id = thread or new_id()

    async def work(server: Connection) -> None:
        thread_path(thread_id)
        await server.get("/v1/threads", limit=1)  # Fail here, before the screen is taken over.
        screen = Chat(server, thread_id, agent)
        error = await screen.run_async()
        for text in screen.unsent():
            note(f"Not sent, or not confirmed: {text}")
        if error:
            raise error
        note(f"To rejoin: threadline chat --thread {thread_id}{f' --agent {agent}' if agent else ''}{_url_flag(url)}")

    _talk(url, token, work)


def send(
    text: Annotated[str, typer.Argument(help="The message, or - to read it from standard input.")],
    thread: _Thread = None,
    agent: _Agent = None,
    now: Annotated[bool, flag("--now", "Interrupt the thread's active run instead of queueing.")] = False,
    url: _Url = _DEFAULT_URL,
    token: _Token = None,
    as_json: _Json = False,
) -> None:
    """Send a message and print the answer. Exits with 1 unless the run completes."""
    thread_id = new_id() if thread is None else thread
    try:
        raw = sys.stdin.buffer.read() if text == "-" else text.encode(errors="surrogateescape")
        message = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        fail(f"The message is not UTF-8: {error}.")

    async def work(server: Connection) -> None:
        if_busy = "interrupt" if now else None
        receipt = await server.command(thread_id, "send", text=message, agent=agent, if_busy=if_busy)
        assert receipt.run_id
        if thread is None:
            note(f"Thread {thread_id}")
        try:
            await _print_run(server, receipt.run_id, as_json)
        except asyncio.CancelledError:
            note(f"\nThe run goes on. To rejoin: threadline tail {receipt.run_id}{_url_flag(url)}")
            raise

    _talk(url, token, work)


def tail(target: _ThreadOrRun, url: _Url = _DEFAULT_URL, token: _Token = None, as_json: _Json = False) -> None:
    """Follow a thread until Ctrl-C, or a run to its end. With --json, print every event."""

    async def work(server: Connection) -> None:
        if await _find_run(server, target):
            await _print_run(server, target, as_json)
        elif as_json:
            async for batch in server.events(thread_path(target)):
                _print_json(*batch)
        else:
            await server.snapshot(target)
            await _print_thread(server, target)

    _talk(url, token, work)


def threads(limit: _Limit = 50, url: _Url = _DEFAULT_URL, token: _Token = None, as_json: _Json = False) -> None:
    """List threads, newest first."""

    def row(thread: dict[str, Any]) -> list[str]:
        state = "running" if thread["active_run_id"] else "idle"
        queued = f", {thread['queue_length']} queued" if thread["queue_length"] else ""
        return [thread["id"], state + queued, _when(thread["updated_at"]), thread["title"] or thread["preview"]]

    async def work(server: Connection) -> None:
        page = await server.get("/v1/threads", limit=limit)
        _print_list(page, "threads", ["Thread", "State", "Updated", "Title"], row, as_json)

    _talk(url, token, work)


def runs(
    thread: Annotated[str | None, flag("--thread", "Only this thread's.")] = None,
    status: Annotated[str | None, flag("--status", "Only those with this status.")] = None,
    limit: _Limit = 50,
    url: _Url = _DEFAULT_URL,
    token: _Token = None,
    as_json: _Json = False,
) -> None:
    """List runs, newest first."""

    def row(run: dict[str, Any]) -> list[str]:
        state = f"{run['status']}: {run['error']['code']}" if run["error"] else run["status"]
        return [run["id"], state, _when(run["created_at"]), run["agent"], run["thread_id"]]

    async def work(server: Connection) -> None:
        page = await server.get("/v1/runs", thread_id=thread, status=status, limit=limit)
        _print_list(page, "runs", ["Run", "Status", "Created", "Agent", "Thread"], row, as_json)

    _talk(url, token, work)


def cancel(
    target: _ThreadOrRun,
    hold_queue: Annotated[bool, flag("--hold-queue", "Do not start the next queued message.")] = False,
    url: _Url = _DEFAULT_URL,
    token: _Token = None,
    as_json: _Json = False,
) -> None:
    """Stop a run, or a thread's active run."""

    async def work(server: Connection) -> None:
        if run := await _find_run(server, target):
            thread_id, run_id = run["thread_id"], target
        elif active := (await server.snapshot(target)).active_run:
            thread_id, run_id = target, active.id
        else:
            note(f"Thread {target} has no active run.")
            receipt = await server.command(target, "hold_queue") if hold_queue else None
            if as_json:
                _print_json(receipt)
            return
        receipt = await server.command(thread_id, "cancel", run_id=run_id, hold_queue=hold_queue)
        if as_json:
            _print_json(receipt)
        elif receipt.previous_status in ("queued", "running", "waiting"):
            print(f"Cancelled {run_id}.")
        else:
            print(f"{run_id} had already ended: {receipt.previous_status}.")

    _talk(url, token, work)


def _talk(url: str, token: str | None, work: Callable[[Connection], Awaitable[None]]) -> None:
    try:
        server = Connection(url, token)
    except ValueError as error:
        fail(str(error))

    async def connected() -> None:
        async with server:
            await work(server)

    try:
        asyncio.run(connected())
    except (ThreadlineError, Unreachable) as error:
        fail(str(error))


async def _find_run(server: Connection, run_id: str) -> Any:
    try:
        return await server.get(run_path(run_id))
    except ThreadlineError as error:
        if error.code != "run_not_found":
            raise
        return None


async def _print_run(server: Connection, run_id: str, as_json: bool) -> None:
    answer, output, last = Answer(), GrowingText(), None
    async for batch in server.events(run_path(run_id)):
        events = [event_from_json(event) for event in batch]
        last = events[-1]
        if isinstance(last, RunWaiting) and last.kind in ("approval", "question") and not as_json:
            note(f"\n[The run is waiting for a person ({last.kind}). `threadline chat --thread` can answer.]")
        if as_json:
            _print_json(*batch)
        else:
            answer.apply(events)
            output.show(answer.text(), final=isinstance(last, RunFinished))
    assert isinstance(last, RunFinished)
    if last.result is not None and not (as_json or answer.text()):
        _print_json(last.result)
    if last.status != "completed":
        fail(f"The run failed. {last.error.message}" if last.error else f"The run was {last.status}.")


async def _print_thread(server: Connection, thread_id: str) -> None:
    growing: dict[str, GrowingText] = {}
    done: set[str] = set()
    async for view in server.watch(thread_id):
        for message in view.snapshot().messages:
            if message.id in done:
                continue
            if message.id not in growing:
                growing[message.id] = GrowingText()
                print(f"[{message.role}]")
            final = message.status not in ("running", "waiting")
            growing[message.id].show(message.text, final=final)
            if final:
                done.add(message.id)
                del growing[message.id]
                print("" if message.status in (None, "completed") else f"[{message.status}]\n", flush=True)


def _print_list(
    page: dict[str, Any], key: str, columns: list[str], row: Callable[[dict[str, Any]], list[str]], as_json: bool
) -> None:
    if as_json:
        _print_json(page[key])
    elif not page[key]:
        note(f"No {key}.")
    else:
        table = Table(*columns, box=None, pad_edge=False)
        table.columns[0].no_wrap = True  # An id is of use only whole.
        for item in page[key]:
            table.add_row(*(Text(inert(cell), overflow="fold") for cell in row(item)))
        Console(width=None if sys.stdout.isatty() else 1000).print(table)


def _print_json(*values: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(values))
    sys.stdout.buffer.flush()


def _when(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M}"


def _url_flag(url: str) -> str:
    return "" if url == _DEFAULT_URL else f" --url {url}"
