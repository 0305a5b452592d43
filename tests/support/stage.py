"""An agent that does what the test tells it, one action at a time, so that no test depends on timing."""

import asyncio

from tests.support.api import PATIENCE_SECONDS


class Puppet:
    def __init__(self, run):
        self.run = run
        self.stopped = asyncio.Event()
        self.may_unwind = asyncio.Event()
        self.may_unwind.set()
        self._orders = asyncio.Queue()

    async def do(self, action):
        """Awaits `action(run)` in the agent's own task, and returns its result."""
        done = asyncio.get_running_loop().create_future()
        self._orders.put_nowait((action, done))
        return await asyncio.wait_for(done, PATIENCE_SECONDS)

    async def say(self, text):
        await self.do(lambda run: run.write(text))

    def finish(self, result=None):
        self._orders.put_nowait((None, result))

    async def perform(self):
        try:
            while True:
                action, outcome = await self._orders.get()
                if action is None:
                    return outcome
                try:
                    outcome.set_result(await action(self.run))
                except Exception as error:
                    outcome.set_exception(error)
        except asyncio.CancelledError:
            self.stopped.set()
            await self.may_unwind.wait()
            raise


class Stage:
    def __init__(self):
        self.entered = asyncio.Queue()

    async def puppet(self, run):
        puppet = Puppet(run)
        self.entered.put_nowait(puppet)
        return await puppet.perform()

    async def next(self, expected_input=None):
        puppet = await asyncio.wait_for(self.entered.get(), PATIENCE_SECONDS)
        assert expected_input in (None, puppet.run.input.text)
        return puppet


async def echo(run):
    for word in run.input.text.split():
        yield word + " "
