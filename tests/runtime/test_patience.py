"""How long a replay waits for an agent that has not come to its next recorded call."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.runtime.harnesses import harness_for
from tests.runtime.test_legs import harness_of
from threadline.agents._bridge import Finished, Paused, Question
from threadline.core.errors import storage_unavailable
from threadline.engine.reads import Reads
from threadline.runtime import replay


class Clock:
    """The clock of replays. It stands still until a test moves it."""

    def __init__(self):
        self.now, self.seconds_per_look = time.monotonic(), 0
        self.looks, self.next_look = 0, None

    async def work_outside(self, seconds):
        """Takes that long, and is seen at work before and after."""
        for step in (0, seconds):
            self.now += step
            self.next_look = asyncio.get_running_loop().create_future()
            await self.next_look


@pytest.fixture
def clock(monkeypatch):
    clock, detour = Clock(), replay.Replay.detour

    def look(*arguments):
        clock.looks += 1
        clock.now += clock.seconds_per_look
        if clock.next_look and not clock.next_look.done():
            clock.next_look.set_result(None)
        return detour(*arguments)

    monkeypatch.setattr(replay, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(replay.Replay, "detour", look)
    return clock


async def replayed(agent):
    async with harness_for(agent) as harness:
        return await harness.answer(await harness.send("go"), "yes")


@pytest.mark.parametrize(
    ("shape", "seconds"), [("one task", 3600), ("slow code in a task", 60), ("steps in tasks", 60)]
)
async def test_time_spent_in_the_agents_own_code_is_not_time_that_it_is_stuck(clock, shape, seconds):
    async def connect(run):
        if run.attempt > 1:  # This time a slow request fails, and is made again after a pause.
            await clock.work_outside(seconds)
            await asyncio.sleep(0.05)

    async def agent(run):
        await (asyncio.create_task(connect(run)) if shape == "slow code in a task" else connect(run))
        step = run.step(asyncio.sleep, 0)
        await (asyncio.gather(step) if shape == "steps in tasks" else step)
        return await run.ask("Go on?")

    run = await replayed(agent)
    assert (run.error, run.result) == (None, "yes")


async def test_a_task_that_polls_does_not_keep_a_replay_that_has_diverged_for_ever(clock):
    async def poll():
        while True:
            await clock.work_outside(100)

    async def agent(run):
        if run.attempt > 1:
            await asyncio.create_task(poll())
        await run.step(asyncio.sleep, 0)
        return await run.ask("Go on?")

    assert (await replayed(agent)).error["code"] == "replay_diverged"


async def test_a_replay_waits_out_an_outage_that_keeps_it_from_loading_its_memory(clock, monkeypatch):
    async def leg(bridge, *_):
        return Paused(None, [Question("?")]) if bridge.leg == 1 else Finished("done")

    async def state(*arguments, state=Reads.state):
        if clock.looks < 3:
            raise storage_unavailable("it did not answer in time")
        return await state(*arguments)

    async with harness_of(leg, leg) as harness:
        run = await harness.send("go")
        clock.looks, clock.seconds_per_look = 0, 3600
        monkeypatch.setattr(Reads, "state", state)
        run = await harness.answer(run, 1)
    assert (run.error, run.result) == (None, "done")
