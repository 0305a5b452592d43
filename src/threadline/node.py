"""One running process's share of a deployment: its store, engine, worker and routes, started and stopped together."""

import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from threadline.engine import Engine
from threadline.engine.commands import Catalog
from threadline.log.commits import Log
from threadline.runtime.agent import Agent
from threadline.runtime.worker import Worker
from threadline.server.routes import Api, Authenticate
from threadline.server.signals import on_shutdown_signal
from threadline.store import open_store


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What an operator chooses, as opposed to what the app's code does."""

    db: str
    long_poll_seconds: float = 10.0


@dataclass(frozen=True)
class Node:
    engine: Engine
    api: Api
    worker: Worker

    def drain(self, _: signal.Signals) -> None:
        self.engine.log.readers.release()
        self.worker.drain()


@asynccontextmanager
async def start_node(
    settings: Settings, agents: Sequence[Agent], default_agent: str, authenticate: Authenticate | None
) -> AsyncIterator[Node]:
    async with AsyncExitStack() as stack:
        store = await open_store(settings.db)
        stack.push_async_callback(store.close)
        log = Log(store)
        stack.push_async_callback(log.close)
        engine = Engine(log, Catalog([agent.name for agent in agents], default_agent))
        worker = Worker(engine, agents)
        stack.push_async_callback(worker.close)
        node = Node(engine, Api(engine, authenticate, settings.long_poll_seconds), worker)
        stack.enter_context(on_shutdown_signal(node.drain))
        yield node
