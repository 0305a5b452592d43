"""One running process's share of a deployment: its store, engine, worker and routes, started and stopped together."""

import math
import os
import secrets
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from threadline.core.durations import parse_retention
from threadline.core.errors import StartupError
from threadline.engine import Engine
from threadline.engine.commands import Catalog
from threadline.engine.session import Authorize
from threadline.log.commits import Log
from threadline.maintenance.housekeeping import housekeeping
from threadline.runtime.agent import Agents
from threadline.runtime.branches import tracking_branches
from threadline.runtime.worker import Worker
from threadline.server.routes import Api, Authenticate
from threadline.server.signals import on_shutdown_signal
from threadline.store import open_store

# Whoever presses Ctrl-C is waiting, so steps in flight get less time than in a deploy.
_INTERRUPT_DRAIN_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What an operator chooses, as opposed to what the app's code does."""

    db: str
    long_poll_seconds: float = 10.0
    lease_seconds: float = 10.0
    drain_seconds: float = 20.0
    retention_seconds: float | None = None
    cors_origins: Sequence[str] = ()
    worker: bool = True

    @classmethod
    def from_environment(cls, db: str) -> Self:
        """For an app that is mounted, and so has the variables of `threadline serve` but not its flags."""
        chosen: dict[str, Any] = {"worker": os.environ.get("THREADLINE_NO_WORKER", "").lower() not in ("1", "true")}
        for name in ("long_poll", "lease", "drain"):
            if text := os.environ.get(variable := f"THREADLINE_{name.upper()}"):
                try:
                    chosen[f"{name}_seconds"] = float(text)
                except ValueError:
                    raise StartupError(f"{variable} must be a number of seconds. It is {text!r}.") from None
        return cls(db=db, retention_seconds=parse_retention(os.environ.get("THREADLINE_RETENTION")), **chosen)

    def __post_init__(self) -> None:
        if not (
            0 < self.long_poll_seconds < math.inf and 0 < self.lease_seconds < math.inf and self.drain_seconds >= 0
        ):
            raise StartupError(
                "The long poll and the lease must be more than zero seconds, and the drain zero or more."
            )


@dataclass(frozen=True)
class Node:
    settings: Settings
    engine: Engine
    api: Api
    worker: Worker | None

    def drain(self, cause: signal.Signals) -> None:
        self.engine.log.readers.release()
        if self.worker:
            seconds = self.settings.drain_seconds
            self.worker.drain(min(seconds, _INTERRUPT_DRAIN_SECONDS) if cause == signal.SIGINT else seconds)


@asynccontextmanager
async def start_node(
    settings: Settings,
    agents: Agents,
    default_agent: str,
    authenticate: Authenticate | None,
    authorize: Authorize | None,
) -> AsyncIterator[Node]:
    async with AsyncExitStack() as stack:
        store = await open_store(settings.db)
        stack.push_async_callback(store.close)
        log = Log(store)
        stack.push_async_callback(log.close)
        engine = Engine(log, Catalog(agents.names, default_agent), claim_seconds=settings.lease_seconds)
        worker = None
        if settings.worker:
            worker_id = secrets.token_hex(8)
            await stack.enter_async_context(store.lease(worker_id, settings.lease_seconds))
            stack.enter_context(tracking_branches())
            worker = Worker(engine, agents, worker_id, settings.lease_seconds)
            stack.push_async_callback(worker.close, settings.drain_seconds)
        await stack.enter_async_context(housekeeping(engine, settings.retention_seconds))
        node = Node(
            settings,
            engine,
            Api(engine, authenticate, authorize, settings.long_poll_seconds, settings.cors_origins),
            worker,
        )
        stack.enter_context(on_shutdown_signal(node.drain))
        yield node
