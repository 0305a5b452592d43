"""The server's process: its app, its socket, its log and its signals."""

import dataclasses
import errno
import logging
import signal
import socket
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

import uvicorn

from threadline.agents import chat_model
from threadline.agents.demo import demo
from threadline.app import App
from threadline.cli.loading import load_app
from threadline.cli.terminal import fail, note
from threadline.core.errors import StartupError
from threadline.node import Settings

if TYPE_CHECKING:
    from threadline.cli.serve import ServeOptions

_SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Streams end by themselves at a shutdown. This is for a client that has stopped reading or sending.
_STUCK_CONNECTION_SECONDS = 1


def run_server(options: "ServeOptions") -> None:
    try:
        app = _build_app(options)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        db = app._database() if options.db is None else options.db
        settings = Settings(db=db, long_poll_seconds=options.long_poll_seconds)
        # Bound first, so that a port in use leaves no new database behind.
        with _listen(options.host, options.port) as listener:
            # uvicorn raises a signal again once it has shut down for it. A clean stop should exit with 0.
            for number in _SHUTDOWN_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            _Server(app, settings).run([listener])
    except StartupError as error:
        fail(str(error))


class _Server(uvicorn.Server):
    """Starts the app itself, so that a `StartupError` arrives as it is and not as a logged traceback."""

    def __init__(self, app: App, settings: Settings) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            access_log=False,
            log_config=None,
            server_header=False,
            timeout_graceful_shutdown=_STUCK_CONNECTION_SECONDS,
        )
        super().__init__(config)
        self._app = app
        self._settings = settings
        self._running = AsyncExitStack()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._running:
            await super().serve(sockets)
            for number in _SHUTDOWN_SIGNALS:
                signal.signal(number, signal.SIG_DFL)  # From here, a second signal ends the process at once.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        node = await self._running.enter_async_context(self._app._start(self._settings))
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        note(f"Threadline is serving on {url}")
        note(f"  agents    {', '.join(agent.name for agent in self._app._agents)}")
        note(f"  database  {node.engine.log.store}")
        note(f"  try       threadline chat{'' if url == 'http://127.0.0.1:8440' else f' --url {url}'}")


def _build_app(options: "ServeOptions") -> App:
    app = load_app(options.target) if options.target else App()
    if options.model:
        try:
            app.agent(chat_model(**dataclasses.asdict(options.model)))
        except ValueError as error:
            raise StartupError(str(error)) from None
    elif not options.target:
        app.agent(demo)
    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is already in use. Choose another --port.") from None
        raise StartupError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
