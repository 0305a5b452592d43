"""The commands that talk to a running server. The client and the screens are imported only when one is run."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from threadline.cli.terminal import GrowingText, fail, flag, inert, note
from threadline.core.errors import ThreadlineError
from threadline.core.thread import RunRecord

if TYPE_CHECKING:
    from threadline import Client, File, RunView
    from threadline.client.run import RunHandle
    from threadline.client.thread import ThreadHandle

_PATIENCE_SECONDS = 30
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

    async def work(client: "Client") -> None:
        handle = client.thread(thread or None)
        screen = Chat(client, handle.id, agent)
        error = await screen.run_async()
        for text in screen.unsent():
            note(f"Not sent, or not confirmed: {text}")
        if error:
            raise error
        note(f"To rejoin: threadline chat --thread {handle.id}{f' --agent {agent}' if agent else ''}{_url_flag(url)}")

    _talk(url, token, work)


def send(
    text: Annotated[str, typer.Argument(help="The message, or - to read it from standard input.")],
    thread: _Thread = None,
    agent: _Agent = None,
    paths: Annotated[list[Path] | None, flag("--file", "Attach this file. Repeatable.")] = None,
    now: Annotated[bool, flag("--now", "Interrupt the thread's active run instead of queueing.")] = False,
    url: _Url = _DEFAULT_URL,
    token: _Token = None,
    as_json: _Json = False,
) -> None:
    """Send a message and print the answer. Exits with 1 unless the run completes."""
    try:
        raw = sys.stdin.buffer.read() if text == "-" else text.encode(errors="surrogateescape")
        message = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        fail(f"The message is not UTF-8: {error}.")
    files = [_read_attachment(path) for path in paths or ()]

    async def work(client: "Client") -> None:
        handle = client.thread(thread)
        receipt = await handle.send(message, files=files, agent=agent, if_busy="interrupt" if now else None)
        assert receipt.run_id
        if thread is None:
            note(f"Thread {handle.id}")
        try:
            await _print_run(client.run(receipt.run_id), as_json)
        except asyncio.CancelledError:
            note(f"\nThe run goes on. To rejoin: threadline tail {receipt.run_id}{_url_flag(url)}")
            raise

    _talk(url, token, work)


def tail(target: _ThreadOrRun, url: _Url = _DEFAULT_URL, token: _Token = None, as_json: _Json = False) -> None:
    """Follow a thread until Ctrl-C, or a run to its end. With --json, print every event."""

    async def work(client: "Client") -> None:
        if await _find_run(client, target):
            await _print_run(client.run(target), as_json)
        elif as_json:
            async for event in client.thread(target).events():
                _print_json(event)
        else:
            await client.thread(target).get()
            await _print_thread(client.thread(target))

    _talk(url, token, work)


def threads(limit: _Limit = 50, url: _Url = _DEFAULT_URL, token: _Token = None, as_json: _Json = False) -> None:
    """List threads, newest first."""

    def row(thread: dict[str, Any]) -> list[str]:
        state = "running" if thread["active_run_id"] else "idle"
        queued = f", {thread['queue_length']} queued" if thread["queue_length"] else ""
        return [thread["id"], state + queued, _when(thread["updated_at"]), thread["title"] or thread["preview"]]

    async def work(client: "Client") -> None:
        page = await client.threads(limit=limit)
        _print_list(page, "threads", ["Thread", "State", "Updated", "Title"], row, as_json)

    _talk(url, token, work, _PATIENCE_SECONDS)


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

    async def work(client: "Client") -> None:
        page = await client.runs(thread_id=thread, status=status, limit=limit)
        _print_list(page, "runs", ["Run", "Status", "Created", "Agent", "Thread"], row, as_json)

    _talk(url, token, work, _PATIENCE_SECONDS)


def cancel(
    target: _ThreadOrRun,
    hold_queue: Annotated[bool, flag("--hold-queue", "Do not start the next queued message.")] = False,
    url: _Url = _DEFAULT_URL,
    token: _Token = None,
    as_json: _Json = False,
) -> None:
    """Stop a run, or a thread's active run."""

    async def work(client: "Client") -> None:
        if run := await _find_run(client, target):
            thread_id, run_id = run.thread_id, target
        elif active := (await client.thread(target).get()).active_run:
            thread_id, run_id = target, active.id
        else:
            note(f"Thread {target} has no active run.")
            receipt = await client.thread(target).hold_queue() if hold_queue else None
            if as_json:
                _print_json(receipt)
            return
        receipt = await client.thread(thread_id).cancel(run_id, hold_queue=hold_queue)
        assert receipt
        if as_json:
            _print_json(receipt)
        elif receipt.previous_status in ("queued", "running", "waiting"):
            print(f"Cancelled {run_id}.")
        else:
            print(f"{run_id} had already ended: {receipt.previous_status}.")

    _talk(url, token, work, _PATIENCE_SECONDS)


def _talk(
    url: str, token: str | None, work: Callable[["Client"], Awaitable[None]], patience_seconds: float | None = None
) -> None:
    """Once the server has answered, work that has no `patience_seconds` waits out any outage."""
    from threadline import Client

    try:
        client = Client(url, token=token, resends=None)
    except ValueError as error:
        fail(str(error))

    async def connected() -> None:
        async with client:
            await asyncio.wait_for(client.connect(), _PATIENCE_SECONDS)
            async with asyncio.timeout(patience_seconds):
                await work(client)

    try:
        asyncio.run(connected())
    except ThreadlineError as error:
        fail(str(error))
    except TimeoutError:
        fail(f"{url} did not answer within {_PATIENCE_SECONDS} seconds. Check the server, or give its --url.")


def _read_attachment(path: Path) -> "File":
    from threadline import File

    try:
        return File.from_path(path)
    except OSError as error:
        fail(f"Cannot read {path}: {error.strerror}.")
    except ThreadlineError as error:
        fail(str(error))


async def _find_run(client: "Client", run_id: str) -> RunRecord | None:
    try:
        return await client.run(run_id).get()
    except ThreadlineError as error:
        if error.code != "run_not_found":
            raise
        return None


async def _print_run(run: "RunHandle", as_json: bool) -> None:
    if as_json:
        async for event in run.events():
            _print_json(event)
        status, failure = event["status"], event["error"] and event["error"]["message"]
    else:
        last = await _print_answer(run)
        status, failure = last.status, last.error and last.error.message
    if status != "completed":
        fail(f"The run was {status}." if failure is None else f"The run failed. {failure}")


async def _print_answer(run: "RunHandle") -> "RunView":
    output, announced = GrowingText(), set()
    async for view in run.watch():
        output.show(view.text)
        for request in view.requests:
            if view.fresh and request.kind in ("approval", "question") and request.request_id not in announced:
                announced.add(request.request_id)
                note(f"\n[The run is waiting for a person ({request.kind}). `threadline chat --thread` can answer.]")
    output.show(view.text, final=True)
    if view.result is not None and not view.text:
        _print_json(view.result)
    return view


async def _print_thread(thread: "ThreadHandle") -> None:
    growing: dict[str, GrowingText] = {}
    done: set[str] = set()
    async for view in thread.watch():
        for message in view.messages:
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
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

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
