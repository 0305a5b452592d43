"""The processes under test, each started again whenever it ends."""

import asyncio
import contextlib
import re
import signal

from tests.campaign.history import Violation
from tests.campaign.links import Link
from tests.support.postgres import Cluster
from tests.support.servers import Processes

LEASE_SECONDS = 0.6
_APP = "tests.campaign.agents:app"
_TIMES = ("--lease", LEASE_SECONDS, "--drain", 0.1)
_SERVE = ("serve", _APP, "--port", 0, "--long-poll", 0.3, *_TIMES)
_WORK = ("worker", _APP, *_TIMES)


class Member:
    """A place for one server or worker. `process` is None from when it is told to end until the next is ready."""

    def __init__(self, name, *arguments):
        self.name = name
        self.process = None
        self.is_frozen = False
        self._arguments = arguments

    @property
    def is_running(self):
        return self.process is not None and not self.is_frozen

    def end(self, number):
        process, self.process = self.process, None
        process.send(number)

    def freeze(self):
        self.is_frozen = True
        self.process.send(signal.SIGSTOP)

    def thaw(self):
        if self.is_frozen and self.process:
            self.process.send(signal.SIGCONT)
        self.is_frozen = False

    async def keep_up(self, processes, environment, mishaps):
        ready = "try  " if self._arguments[0] == "serve" else "database  "
        while True:
            try:
                started = await processes.python("-m", "threadline", *self._arguments, ready=ready, **environment)
            except AssertionError as exit_at_start:
                if re.search("Cannot (connect to|prepare) postgresql", str(exit_at_start)):
                    continue
                raise
            except TimeoutError:
                mishaps.append(Violation("process", f"{self.name} hung as it started."))
                continue
            self.process = started
            code = await started.process.wait()
            if self.process or code not in (0, -signal.SIGKILL):
                mishaps.append(Violation("process", f"{self.name} exited with {code}:\n{started.log[-2000:]}"))
            self.process = None


class Database(Cluster):
    def shut_down(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()


class Deployment:
    def __init__(self, db, members, database=None, database_link=None):
        self.db = db
        self.members = members
        self.database = database
        self.database_link = database_link

    def apis(self):
        return [member.process.api for member in self.members if member.process and member.process.api]

    def ports(self):
        return [api.port for api in self.apis()]

    def is_whole(self):
        return all(member.is_running for member in self.members)


@contextlib.asynccontextmanager
async def deploy(store, folder, environment, mishaps):
    async with contextlib.AsyncExitStack() as stack:
        deployment = await _on_postgres(stack) if store == "postgres" else _on_sqlite(folder)
        processes = Processes(folder)
        stack.push_async_callback(processes.close)
        group = await stack.enter_async_context(asyncio.TaskGroup())
        for member in deployment.members:
            stack.callback(group.create_task(member.keep_up(processes, environment, mishaps)).cancel)
        yield deployment


def _on_sqlite(folder):
    db = folder / "threadline.db"
    return Deployment(db, [Member("server", *_SERVE, "--db", db)])


async def _on_postgres(stack):
    database = Database()
    stack.callback(database.remove)
    database.start()
    link = await stack.enter_async_context(Link(lambda: [database.port], {}))
    direct = database.new_url()
    linked = direct.replace(f":{database.port}/", f":{link.port}/")
    members = [
        Member("server 1", *_SERVE, "--db", linked, "--no-worker"),
        Member("server 2", *_SERVE, "--db", direct),
        Member("worker 1", *_WORK, "--db", linked),
        Member("worker 2", *_WORK, "--db", direct),
    ]
    return Deployment(direct, members, database, link)
