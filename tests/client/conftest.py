import asyncio
import contextlib

import pytest

from tests.support.api import until
from threadline import Client, File, ThreadlineError

SEND = b'"type":"send"'
RECEIPT = b'"duplicate":'
IMAGE = File(b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "image/png", "cat.png")


class Watcher:
    """Keeps every view that a watch gives."""

    def __init__(self, watch):
        self.views = []
        self.task = asyncio.create_task(self._keep(watch))

    @property
    def view(self):
        return self.views[-1]

    async def until(self, condition):
        await until(lambda: (self.views and condition(self.view)) or self.task.done())
        assert condition(self.view), self.task
        return self.view

    async def leave(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _keep(self, watch):
        async with contextlib.aclosing(watch):
            async for view in watch:
                self.views.append(view)


def texts(view):
    return [message.text for message in view.messages]


def queued(view):
    return [run.message.text for run in view.queue]


async def failure(call):
    with pytest.raises(ThreadlineError) as caught:
        await call
    return caught.value.code


async def outage(proxy, client):
    proxy.refusing = True
    proxy.cut()
    client.reconnect()
    await until(lambda: client.connection == "offline")


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


@pytest.fixture
def app(app):
    @app.agent
    async def caller(run):
        return await run.call_client(*run.context)

    return app


@pytest.fixture
async def client(proxy):
    async with Client(proxy.url) as client:
        await client.connect()
        yield client


@pytest.fixture
def thread(client):
    return client.thread("t")


@pytest.fixture
async def watch():
    """Starts watching a thread or a run, and returns once there is a view."""
    watchers = []

    async def start(target):
        watchers.append(Watcher(target.watch()))
        await watchers[-1].until(lambda view: True)
        return watchers[-1]

    yield start
    for watcher in watchers:
        await watcher.leave()
