"""The route table, and a handler for each route."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import get_args

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from threadline.core.commands import parse_command, parse_start_run
from threadline.core.errors import ThreadlineError
from threadline.core.limits import check_id
from threadline.core.messages import Status
from threadline.engine import Engine
from threadline.engine.state import log_name
from threadline.server import requests
from threadline.server.admission import Admission
from threadline.server.reading import StreamResponse
from threadline.server.responses import ERROR_HANDLERS, json_response
from threadline.server.streams import StreamRoutes

Authenticate = Callable[[Request], str | Awaitable[str | None] | None]
_Handler = Callable[[Request, str | None], Awaitable[Response]]
_STATUSES = [status for group in get_args(Status) for status in get_args(group)]


class Api:
    def __init__(
        self, engine: Engine, authenticate: Authenticate | None, long_poll_seconds: float, cors_origins: Sequence[str]
    ) -> None:
        self._engine = engine
        self._authenticate = authenticate
        self._long_poll_seconds = long_poll_seconds
        self._admission = Admission()
        streams = StreamRoutes(engine, long_poll_seconds)
        routes = [
            self._route("/v1/threads/{thread}/commands", POST=self._submit),
            self._route("/v1/threads/{thread}/events", GET=self._thread_events),
            self._route("/v1/runs/{run}/events", GET=self._run_events),
            self._route("/v1/threads/{thread}/commands/{command}", GET=self._receipt),
            self._route("/v1/threads/{thread}/messages", GET=self._messages),
            self._route("/v1/threads/{thread}", GET=self._snapshot, DELETE=self._delete),
            self._route("/v1/threads", GET=self._threads),
            self._route("/v1/runs/{run}", GET=self._run),
            self._route("/v1/runs", GET=self._runs, POST=self._start_run),
            self._route("/v1/runs/{run}/streams/{name}", GET=streams.read, PUT=streams.create, POST=streams.append),
            self._route(
                "/v1/stream/{path:path}",
                GET=streams.read,
                PUT=streams.create,
                POST=streams.append,
                DELETE=streams.delete,
            ),
            Route("/healthz", self._health),
        ]
        cors = Middleware(CORSMiddleware, cors_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
        self.asgi = Starlette(
            routes=routes, middleware=[cors] if cors_origins else [], exception_handlers=ERROR_HANDLERS
        )
        self.asgi.router.redirect_slashes = False

    def _route(self, path: str, **handlers: _Handler) -> Route:
        """Every handler is told who is asking, so none can forget to authenticate."""

        async def endpoint(request: Request) -> Response:
            handler = handlers.get(request.method) or handlers["GET"]
            user = await self._user(request)
            if request.method not in ("POST", "PUT"):
                return await handler(request, user)
            with self._admission.admit(request):
                return await handler(request, user)

        return Route(path, endpoint, methods=list(handlers))

    async def _user(self, request: Request) -> str | None:
        if self._authenticate is None:
            return None
        user = self._authenticate(request)
        if inspect.isawaitable(user):
            user = await user
        if not user:
            raise ThreadlineError("unauthenticated", "The request has no valid credentials. Sign in and retry.")
        if not isinstance(user, str):
            raise TypeError(f"authenticate must return the user's id as a string, or None, not {type(user)}.")
        return user

    async def _health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def _submit(self, request: Request, user: str | None) -> Response:
        thread_id = requests.path_id(request, "thread")
        command = parse_command(await requests.json_body(request))
        return json_response(await self._engine.commands.submit(thread_id, command, user))

    async def _start_run(self, request: Request, user: str | None) -> Response:
        start = parse_start_run(await requests.json_body(request))
        return json_response(await self._engine.commands.start_run(start, user))

    async def _delete(self, request: Request, user: str | None) -> Response:
        await self._engine.commands.delete(requests.path_id(request, "thread"), user)
        return Response(status_code=204)

    async def _receipt(self, request: Request, user: str | None) -> Response:
        thread_id, command_id = (requests.path_id(request, "thread"), requests.path_id(request, "command"))
        return json_response(await self._engine.reads.receipt(thread_id, command_id, user))

    async def _snapshot(self, request: Request, user: str | None) -> Response:
        thread_id = requests.path_id(request, "thread")
        look = functools.partial(self._engine.reads.snapshot, thread_id, user, requests.limit(request))
        wait = requests.wait(request)
        async with requests.while_connected(request):
            return json_response(await self._engine.following.once_created(log_name(thread_id), wait, look))

    async def _messages(self, request: Request, user: str | None) -> Response:
        thread_id, before = (requests.path_id(request, "thread"), requests.parameter(request, "before"))
        if before is not None:
            check_id(before, "message id")
        return json_response(await self._engine.reads.messages(thread_id, user, before, requests.limit(request)))

    async def _threads(self, request: Request, user: str | None) -> Response:
        found, cursor = await self._engine.reads.threads(user, requests.cursor(request), requests.limit(request))
        return json_response({"threads": found, "next_cursor": requests.format_cursor(cursor)})

    async def _run(self, request: Request, user: str | None) -> Response:
        run_id = requests.path_id(request, "run")
        look = functools.partial(self._engine.reads.run, run_id, user)
        async with requests.while_connected(request):
            return json_response(await self._engine.following.once_run_exists(run_id, requests.wait(request), look))

    async def _runs(self, request: Request, user: str | None) -> Response:
        filters = {
            name: check_id(value, name)
            for name in ("thread_id", "agent", "status")
            if (value := requests.parameter(request, name)) is not None
        }
        if filters.get("status", "queued") not in _STATUSES:
            raise requests.invalid_parameter("status", f"one of {', '.join(_STATUSES)}", filters["status"])
        before, limit = requests.cursor(request), requests.limit(request)
        found, cursor = await self._engine.reads.runs(user, filters, before, limit)
        return json_response({"runs": found, "next_cursor": requests.format_cursor(cursor)})

    async def _thread_events(self, request: Request, user: str | None) -> Response:
        open_reader = functools.partial(self._engine.following.thread, requests.path_id(request, "thread"), user)
        return StreamResponse(request, open_reader, self._long_poll_seconds)

    async def _run_events(self, request: Request, user: str | None) -> Response:
        open_reader = functools.partial(self._engine.following.run, requests.path_id(request, "run"), user)
        return StreamResponse(request, open_reader, self._long_poll_seconds)
