"""The writing half of the Durable Streams protocol, for free-standing streams and for those of a run."""

import functools
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from urllib.parse import quote, unquote

from starlette.requests import Request
from starlette.responses import Response

from threadline.core.errors import ThreadlineError
from threadline.core.limits import check_id
from threadline.core.streams import Producer, StreamSettings
from threadline.core.thread import RunRecord
from threadline.engine import Engine
from threadline.engine.following import Start
from threadline.engine.state import run_stream_name
from threadline.engine.stream_state import settings_of
from threadline.engine.streams import Append, Written
from threadline.log.readers import Reader
from threadline.server import requests
from threadline.server.reading import StreamResponse
from threadline.server.responses import PRIVATE

_PREFIX = "/v1/stream/"
_MAX_PATH_LENGTH = 512
_MAX_HEADER_LENGTH = 256
_MAX_INTEGER = 2**53 - 1


class StreamRoutes:
    def __init__(self, engine: Engine, long_poll_seconds: float) -> None:
        self._engine = engine
        self._long_poll_seconds = long_poll_seconds

    async def read(self, request: Request, user: str | None) -> Response:
        @asynccontextmanager
        async def open_reader(start: Start, wait: float) -> AsyncIterator[Reader]:
            name = await self._name(request, user, wait)
            async with self._engine.streams.follow(name, user, start, wait, renews=request.method == "GET") as reader:
                yield reader

        query = request.query_params
        if "path" in request.path_params and "live" in query and not ("offset" in query or "from_seq" in query):
            raise ThreadlineError("invalid_parameter", "A live read needs an `offset`. The start is -1.")
        return StreamResponse(request, open_reader, self._long_poll_seconds)

    async def create(self, request: Request, user: str | None) -> Response:
        wanted = _settings(request, user)
        first = Append(body=await requests.body(request), content_type=wanted.content_type, close=_closes(request))
        if "path" in request.path_params:
            written = await self._engine.streams.create(await self._name(request, user), wanted, first)
        elif wanted.fork or wanted.ttl_seconds is not None or wanted.expires_at is not None:
            raise ThreadlineError(
                "invalid_parameter", "A run's stream lives with its run. It cannot expire or be a fork."
            )
        else:
            run, name = await self._run(request, user), check_id(request.path_params["name"], "stream name")
            written = await self._engine.streams.create_for_run(run.thread_id, run.id, name, wanted, first)
        headers = _headers(written) | {"content-type": settings_of(written.stream).content_type}
        if written.is_new:
            headers["location"] = str(request.base_url.replace(path=quote(request.scope["path"])))
        return Response(status_code=201 if written.is_new else 200, headers=headers)

    async def append(self, request: Request, user: str | None) -> Response:
        append = Append(
            body=await requests.body(request),
            content_type=_content_type(request),
            close=_closes(request),
            seq=_header(request, "Stream-Seq"),
            producer=_producer(request),
        )
        if not (append.body or append.close):
            raise ThreadlineError("empty_message", "The body is empty. To close the stream, send Stream-Closed: true.")
        if append.body and not append.content_type:
            raise ThreadlineError("invalid_parameter", "An append needs the stream's Content-Type.")
        written = await self._engine.streams.append(await self._name(request, user), user, append)
        is_first_copy = written.is_new and append.producer and append.body
        return Response(status_code=200 if is_first_copy else 204, headers=_headers(written))

    async def delete(self, request: Request, user: str | None) -> Response:
        await self._engine.streams.delete(await self._name(request, user), user)
        return Response(status_code=204, headers=PRIVATE)

    async def _name(self, request: Request, user: str | None, wait: float = 0) -> str:
        if "path" in request.path_params:
            return _free_name(request.path_params["path"])
        run = await self._run(request, user, wait)
        return run_stream_name(run.thread_id, run.id, check_id(request.path_params["name"], "stream name"))

    async def _run(self, request: Request, user: str | None, wait: float = 0) -> RunRecord:
        run_id = requests.path_id(request, "run")
        look = functools.partial(self._engine.reads.run, run_id, user)
        return await self._engine.following.once_run_exists(run_id, wait, look)


def _free_name(path: str) -> str:
    """Quoted, so that it is plain ASCII with a lock to itself."""
    quoted = quote(path, safe="")
    if not path or len(quoted) > _MAX_PATH_LENGTH or path.split("/")[0] == "__ds":
        raise ThreadlineError(
            "invalid_id", f"A stream's path has 1 to {_MAX_PATH_LENGTH} characters once quoted, and is not under __ds."
        )
    return f"stream/{quoted}"


def _settings(request: Request, user: str | None) -> StreamSettings:
    fork, ttl, expires_at = _fork(request), _number(request, "Stream-TTL"), _expiry(request)
    if ttl is not None and expires_at is not None:
        raise ThreadlineError("invalid_parameter", "Give Stream-TTL or Stream-Expires-At, not both.")
    content_type = _content_type(request) or ("" if fork else "application/octet-stream")
    return StreamSettings(
        owner=user or "", content_type=content_type, ttl_seconds=ttl, expires_at=expires_at, fork=fork
    )


def _fork(request: Request) -> tuple[str, str | None, int] | None:
    source, offset = request.headers.get("stream-forked-from"), _header(request, "Stream-Fork-Offset")
    sub_offset = _number(request, "Stream-Fork-Sub-Offset")
    if source is None and offset is None and sub_offset is None:
        return None
    if source is None or _PREFIX not in source:
        raise requests.invalid_parameter("Stream-Forked-From", f"a path under {_PREFIX}", source or "")
    return _free_name(unquote(source.partition(_PREFIX)[2])), offset, sub_offset or 0


def _expiry(request: Request) -> float | None:
    if (text := _header(request, "Stream-Expires-At")) is None:
        return None
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None or not 1 < moment.year < 9999:
        raise requests.invalid_parameter("Stream-Expires-At", "a time with its zone, like 2030-01-31T12:00:00Z", text)
    return moment.timestamp()


def _producer(request: Request) -> Producer | None:
    name, epoch, seq = (
        _header(request, "Producer-Id"),
        _number(request, "Producer-Epoch"),
        _number(request, "Producer-Seq"),
    )
    if name is None and epoch is None and seq is None:
        return None
    if not name or epoch is None or seq is None:
        raise ThreadlineError("invalid_parameter", "Give Producer-Id, Producer-Epoch and Producer-Seq together.")
    return Producer(name, epoch, seq)


def _content_type(request: Request) -> str:
    media_type, semicolon, parameters = (_header(request, "Content-Type") or "").partition(";")
    return media_type.strip().lower() + semicolon + parameters


def _closes(request: Request) -> bool:
    return request.headers.get("stream-closed", "").lower() == "true"


def _header(request: Request, name: str) -> str | None:
    text = request.headers.get(name)
    if text and len(text) > _MAX_HEADER_LENGTH:
        raise requests.invalid_parameter(name, f"at most {_MAX_HEADER_LENGTH} characters", text)
    return text


def _number(request: Request, name: str) -> int | None:
    text = _header(request, name)
    if text is not None and not (re.fullmatch(r"0|[1-9][0-9]*", text) and int(text) <= _MAX_INTEGER):
        raise requests.invalid_parameter(name, "a whole number, in digits alone", text)
    return None if text is None else int(text)


def _headers(written: Written) -> dict[str, str]:
    headers = PRIVATE | {"stream-next-offset": str(written.stream.tail)}
    if written.stream.closed:
        headers["stream-closed"] = "true"
    if written.producer:
        headers |= {"producer-epoch": str(written.producer.epoch), "producer-seq": str(written.producer.seq)}
    return headers
