"""However and wherever a retry is cut short, what follows it does just what an uncut retry would have done."""

import asyncio
import contextlib
import itertools

import pytest

from tests.support.api import of_type, until
from tests.support.servers import serve
from threadline import App, ToolDenied, tool

FIRST_EFFECTS = ["lose", "card A", "card B", "left", "ship"]


class Order:
    """An agent that decides in each way that a retry inherits. The first retry is cut short at one of its places."""

    def __init__(self, how, place):
        self.how, self.place = how, place
        self.runs, self.effects, self.arrived = [], [], []
        self.is_cut, self.is_steered = asyncio.Event(), asyncio.Event()
        self.app = App()
        self.app.agent(self.order)
        self.act = tool(self.do, name="act")
        self.act_if_approved = tool(self.do, name="act_if_approved", approval=True)

    async def do(self, what):
        self.effects.append(what)
        if what == "card A" or (what == "ship" and len(self.runs) == 1):
            raise ConnectionError(what)

    async def order(self, run):
        if run.id not in self.runs:
            self.runs.append(run.id)
        places = itertools.count()

        async def here():
            if len(self.runs) == 2 and next(places) == self.place and not self.is_cut.is_set():
                if self.how in ("stop", "restart"):
                    await run._buffer.committed()
                self.is_cut.set()
                if self.how == "raise":
                    raise OSError
                if self.how != "sibling":
                    await asyncio.Event().wait()

        async def raise_at_the_cut():
            if self.how == "sibling" and len(self.runs) == 2:
                await self.is_cut.wait()
                raise OSError

        async with asyncio.TaskGroup() as group:
            decided = group.create_task(self.decide(run, here))
            sibling = group.create_task(raise_at_the_cut())
            decided.add_done_callback(lambda _: sibling.cancel())
        await run.call(self.act_if_approved, {"what": "ship"})
        return decided.result()

    async def decide(self, run, here):
        async def finish(name, behind):
            await until(lambda: behind in (*self.effects, *self.arrived))

        async def contend(name, behind):
            await run.step(finish, name, behind)
            self.arrived.append(name)
            await here()

        async def lose():
            self.effects.append("lose")
            await asyncio.Event().wait()

        self.arrived = []
        await here()
        loser = asyncio.create_task(run.step(lose))
        for _ in range(20):  # Long enough for the loser to begin, if it were let.
            await run.step(finish, "win", "lose")
        loser.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await loser
        await here()
        await asyncio.gather(contend("red", "blue"), contend("green", "red"), contend("blue", "lose"))
        await here()
        try:
            await run.call(self.act, {"what": "card A"})
        except ConnectionError:
            await here()
            await run.call(self.act, {"what": "card B"})
        await here()
        with contextlib.suppress(ToolDenied):
            await run.call(self.act_if_approved, {"what": "gift"})
        await here()
        await run.step(self.is_steered.wait)
        await here()
        steering = [message.text for message in await run.steering()]
        await here()
        await run.call(self.act, {"what": "left" if steering else "straight"})
        await here()
        parcel = await run.receive("parcel")
        await here()
        return [self.arrived, steering, parcel]


async def fail_at_shipping(api, order):
    async def respond(**answer):
        async def approvals():
            return [each for each in (await api.get("/v1/requests"))["requests"] if each["kind"] == "approval"]

        await api.command("respond", request_id=(await until(approvals))[0]["request_id"], **answer)

    run = await api.send("go")
    await api.command("signal", name="parcel", data=7)
    await respond(approved=False)
    await api.send("left", if_busy="steer")
    order.is_steered.set()
    await respond(approved=True)
    await api.finish(run)
    assert order.effects == FIRST_EFFECTS
    return run


async def play(db, how, place):
    """Returns whether the agent has that many places."""

    async def retry(run):
        return (await api.command("retry", run_id=run))["run_id"]

    order = Order(how, place)
    async with serve(order.app, db, drain_seconds=0) as api:
        run = await retry(await fail_at_shipping(api, order))
        await until(lambda: order.is_cut.is_set() or order.effects.count("ship") == 2)
        if order.is_cut.is_set() and how == "stop":
            await api.command("cancel", run_id=run)
        if order.is_cut.is_set() and how != "restart":
            await api.finish(run)
            run = await retry(run)
        if not (order.is_cut.is_set() and how == "restart"):
            await api.finish(run)
    async with serve(order.app, db) as api:
        events = await api.finish(run)
    assert events[-1].get("result") == [["blue", "red", "green"], ["left"], 7], (place, events[-1])
    assert (order.effects, of_type(events, "run.waiting")) == ([*FIRST_EFFECTS, "ship"], []), place
    return order.is_cut.is_set()


@pytest.mark.parametrize("how", ["raise", "sibling", "stop", "restart"])
async def test_nothing_is_decided_anew_or_done_again(sqlite_db, how):
    for place in itertools.count():
        if not await play(f"{sqlite_db}-{place}", how, place):
            break
    assert place == 13
