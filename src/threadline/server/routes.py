"""The route table. Every handler is given a session, so none can forget to authenticate."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from urllib.parse import unquote

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute, compile_path
from starlette.websockets import WebSocket

from threadline.core.errors import ThreadlineError
from threadline.engine import Engine
from threadline.engine.following import Start
from threadline.engine.session import Authorize, Session
from threadline.log.readers import Reader
from threadline.server import chats, console, files, openai, requests, streams, threads
from threadline.server.admission import Admission
from threadline.server.reading import Opener, StreamResponse
from threadline.server.responses import ERROR_HANDLERS, json_response
from threadline.server.socket import Connection

Authenticate = Callable[[Request], str | Awaitable[str | None] | None]
_Handler = Callable[[Request, Session], Awaitable[Response]]

# What can be read as a stream, over HTTP and over the socket alike.
_READABLE: dict[str, Opener] = {
    "/v1/threads/{thread}/events": threads.open_thread_events,
    "/v1/runs/{run}/events": threads.open_run_events,
    "/v1/runs/{run}/streams/{name}": streams.open_stream,
    "/v1/stream/{path:path}": streams.open_stream,
}
_READABLE_PATTERNS = [(compile_path(path)[0], opener) for path, opener in _READABLE.items()]


class Api:
    def __init__(
        self,
        engine: Engine,
        authenticate: Authenticate | None,
        authorize: Authorize | None,
        long_poll_seconds: float,
        cors_origins: Sequence[str],
    ) -> None:
        self._engine = engine
        self._authenticate = authenticate
        self._authorize = authorize
        self._long_poll_seconds = long_poll_seconds
        self._admission = Admission()
        routes = [
            self._route("/v1/threads/{thread}/commands", POST=threads.submit),
            self._route("/v1/threads/{thread}/events"),
            self._route("/v1/runs/{run}/events"),
            self._route("/v1/threads/{thread}/commands/{command}", GET=threads.receipt),
            self._route("/v1/threads/{thread}/messages", GET=threads.messages),
            self._route("/v1/threads/{thread}", GET=threads.snapshot, DELETE=threads.delete),
            self._route("/v1/threads", GET=threads.list_threads),
            self._route("/v1/runs/{run}", GET=threads.run),
            self._route("/v1/runs", GET=threads.list_runs, POST=threads.start_run),
            self._route("/v1/runs/{run}/streams/{name}", PUT=streams.create, POST=streams.append),
            self._route("/v1/stream/{path:path}", PUT=streams.create, POST=streams.append, DELETE=streams.delete),
            self._route("/v1/files/{sha256}", GET=files.download, PUT=files.upload),
            self._route("/v1/agents", GET=threads.list_agents),
            WebSocketRoute("/v1/socket", self._socket),
            self._route("/ai-sdk/{agent}", POST=chats.ai_sdk_post),
            self._route("/ai-sdk/{agent}/{thread}", GET=chats.ai_sdk_history),
            self._route("/ai-sdk/{agent}/{thread}/stream", GET=chats.ai_sdk_resume),
            self._route("/ag-ui/{agent}", POST=chats.ag_ui_post),
            self._route("/openai/v1/responses", POST=openai.create_response),
            self._route("/openai/v1/responses/{run}", GET=openai.get_response),
            self._route("/openai/v1/responses/{run}/cancel", POST=openai.cancel_response),
            self._route("/openai/v1/conversations", POST=openai.create_conversation),
            self._route(
                "/openai/v1/conversations/{thread}", GET=openai.get_conversation, DELETE=openai.delete_conversation
            ),
            self._route("/openai/v1/conversations/{thread}/items", GET=openai.list_items),
            self._route("/openai/v1/models", GET=openai.list_models),
            self._route("/console/markdown", POST=console.render_markdown),
            *console.static_routes(),
            Route("/healthz", self._health),
        ]
        cors = Middleware(CORSMiddleware, cors_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
        self.asgi = Starlette(
            routes=routes, middleware=[cors] if cors_origins else [], exception_handlers=ERROR_HANDLERS
        )
        self.asgi.state.long_poll_seconds = long_poll_seconds
        self.asgi.router.redirect_slashes = False

    def _route(self, path: str, **handlers: _Handler) -> Route:
        async def read(request: Request, session: Session) -> Response:
            return StreamResponse(request, session, _READABLE[path], self._long_poll_seconds)

        async def endpoint(request: Request) -> Response:
            handler = handlers.get(request.method) or handlers["GET"]
            session = await self._sign_in(request)
            if request.method not in ("POST", "PUT"):
                return await handler(request, session)
            with self._admission.admit(requests.declared_size(request)):
                return await handler(request, session)

        if path in _READABLE:
            handlers["GET"] = read
        return Route(path, endpoint, methods=list(handlers))

    async def _socket(self, socket: WebSocket) -> None:
        async def sign_in(token: str | None) -> Session:
            given = [(b"authorization", f"Bearer {token}".encode())] if token else []
            scope = {**socket.scope, "type": "http", "method": "GET", "headers": given + socket.scope["headers"]}
            return await self._sign_in(Request(scope))

        await Connection(socket, _open_path, self._admission, self._long_poll_seconds).serve(sign_in)

    async def _sign_in(self, request: Request) -> Session:
        return Session(self._engine, await self._user(request), self._authorize)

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


def _open_path(session: Session, path: str, start: Start, wait: float) -> AbstractAsyncContextManager[Reader]:
    for pattern, opener in _READABLE_PATTERNS:
        if match := pattern.match(unquote(path)):
            return opener(session, match.groupdict(), start, wait)
    raise ThreadlineError("route_not_found", f"There is no stream at {path[:200]}. Use one of: {', '.join(_READABLE)}.")
