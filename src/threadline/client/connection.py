"""Commands and reads over HTTP that outlast a dropped connection."""

import asyncio
import random
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any, Self

import httpx2
import msgspec

from threadline.core.commands import Receipt
from threadline.core.errors import ThreadlineError
from threadline.core.events import event_from_json
from threadline.core.limits import check_id, check_url
from threadline.core.view import Snapshot, View

_RESEND_SECONDS = 30.0
# A live stream has a heartbeat well within this, so a silence this long is a dead socket.
_SILENCE_SECONDS = 45.0


class Unreachable(Exception):
    """No Threadline server answered. A command that ends this way may still have taken effect."""


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def thread_path(thread_id: str) -> str:
    return f"/v1/threads/{check_id(thread_id, 'thread id')}"


def run_path(run_id: str) -> str:
    return f"/v1/runs/{check_id(run_id, 'run id')}"


class Connection:
    def __init__(self, url: str, token: str | None = None) -> None:
        self.url = check_url(url if "://" in url else f"http://{url}", "The server's URL")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("The token may hold only printable ASCII.")
        self.on_connected: Callable[[bool], None] = lambda connected: None
        headers = {"authorization": f"Bearer {token}"} if token else {}
        timeout = httpx2.Timeout(_SILENCE_SECONDS, connect=5)
        self._http = httpx2.AsyncClient(base_url=self.url, headers=headers, timeout=timeout)
        self._has_connected = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def command(self, thread_id: str, kind: str, **fields: Any) -> Receipt:
        command = {"id": new_id(), "type": kind} | {name: v for name, v in fields.items() if v is not None}
        answer = await self._request("POST", f"{thread_path(thread_id)}/commands", content=msgspec.json.encode(command))
        return msgspec.convert(answer, Receipt)

    async def get(self, path: str, **query: Any) -> Any:
        return await self._request("GET", path, params={name: v for name, v in query.items() if v is not None})

    async def snapshot(self, thread_id: str) -> Snapshot:
        return msgspec.convert(await self.get(thread_path(thread_id)), Snapshot)

    async def events(self, path: str, offset: str = "-1", wait: float = 0) -> AsyncGenerator[list[dict[str, Any]]]:
        """Batches of events, each event once, until the stream closes. It reconnects for as long as it takes."""
        delays = _backoff()
        while True:
            try:
                query = {"offset": offset, "live": "sse", "wait": str(wait)}
                async with self._http.sse(f"{path}/events", params=query, max_event_size=None) as source:
                    await self._check(source.response)
                    self.on_connected(True)
                    async for frame in source:
                        body = msgspec.json.decode(frame.data)
                        if frame.event == "error":
                            raise ThreadlineError.from_problem(body)
                        offset, delays = frame.id, _backoff()
                        if frame.event == "data":
                            yield body
                        elif body.get("streamClosed"):
                            return
            except ThreadlineError as error:
                if wait and error.status == 404:
                    continue
                if not error.retryable:
                    raise
            except httpx2.TransportError as error:
                if not self._has_connected:
                    raise self._unreachable(error) from None
            self.on_connected(False)
            await asyncio.sleep(next(delays))

    async def watch(self, thread_id: str) -> AsyncIterator[View]:
        """The thread's view after each change. A thread that does not exist yet is empty."""
        while True:
            try:
                view = View(await self.snapshot(thread_id))
            except ThreadlineError as error:
                if error.code != "thread_not_found":
                    raise
                view = View(Snapshot(id=thread_id))
            yield view
            try:
                async with aclosing(self.events(thread_path(thread_id), view.offset, wait=30)) as batches:
                    async for batch in batches:
                        for event in batch:
                            view.apply(event_from_json(event))
                        if view.stale:
                            break
                        yield view
            except ThreadlineError as error:
                if error.code != "log_replaced":
                    raise

    async def _request(self, method: str, path: str, **options: Any) -> Any:
        """Repeats the identical request while its outcome is unknown. A command's id makes that safe."""
        loop, delays = asyncio.get_running_loop(), _backoff()
        deadline = loop.time() + _RESEND_SECONDS
        while True:
            try:
                response = await self._http.request(method, path, **options)
                await self._check(response)
                return msgspec.json.decode(response.content)
            except msgspec.DecodeError:
                raise Unreachable(f"{self.url} did not answer in JSON. Is it a Threadline server?") from None
            except ThreadlineError as error:
                if not error.retryable or loop.time() > deadline:
                    raise
            except httpx2.TransportError as error:
                never_sent = httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.UnsupportedProtocol
                self._has_connected |= not isinstance(error, never_sent)
                if not self._has_connected or loop.time() > deadline:
                    raise self._unreachable(error) from None
            await asyncio.sleep(next(delays))

    async def _check(self, response: httpx2.Response) -> None:
        self._has_connected = True
        if response.is_success:
            return
        if response.headers.get("content-type") == "application/problem+json":
            raise ThreadlineError.from_problem(msgspec.json.decode(await response.aread()))
        if response.status_code in (502, 503, 504):
            raise httpx2.ProxyError(f"HTTP {response.status_code}")
        raise Unreachable(f"{self.url} answered HTTP {response.status_code}. Is it a Threadline server?")

    def _unreachable(self, error: httpx2.TransportError) -> Unreachable:
        cause = str(error) or type(error).__name__
        return Unreachable(f"Cannot reach {self.url} ({cause}). Start `threadline serve`, or give its --url.")


def _backoff() -> Iterator[float]:
    delay = 0.05
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(delay * 2, 2)
