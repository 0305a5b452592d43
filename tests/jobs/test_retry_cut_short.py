"""However and wherever a retry is cut short, what follows it does just what an uncut retry would have done."""

import asyncio
import contextlib
import itertools
import time

import pytest

from tests.runtime.harnesses import Runs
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


@pytest.mark.parametrize("is_in_tasks", [False, True], ids=["in one task", "in tasks"])
@pytest.mark.parametrize("how", ["step", "keyed step", "tool"])
async def test_what_was_made_from_a_batch_with_a_gap_is_made_again_and_only_once(how, is_in_tasks):
    runs, summaries = Runs(), []

    async def fetch(item):
        if item == "b" and runs.generation == 0:
            raise ConnectionError(item)
        return item

    async def summarise(batch):
        summaries.append(batch)
        return batch

    async def outcome_of(call):
        try:
            return await (asyncio.create_task(call) if is_in_tasks else call)
        except ConnectionError as error:
            return error

    async def agent(run):
        outcomes = [await outcome_of(run.step(fetch, item)) for item in "abc"]
        batch = "".join(each for each in outcomes if isinstance(each, str))
        if runs.generation == 1:
            raise OSError
        if how == "tool":
            summary = await outcome_of(run.call(tool(summarise), {"batch": batch}))
        else:
            summary = await outcome_of(run.step(summarise, batch, key="summary" if how == "keyed step" else None))
        if errors := [each for each in outcomes if isinstance(each, Exception)]:
            raise ExceptionGroup("Some failed.", errors)
        if runs.generation == 2:
            raise OSError
        return summary

    async with runs.harness(agent) as harness:
        run = await harness.send("go")
        for _ in range(3):
            run = await harness.retry(run)
    assert (run.error, run.result, summaries) == (None, "abc", ["ac", "abc"])


async def test_a_call_that_was_made_anew_and_failed_just_as_before_is_not_taken_for_inherited():
    runs, published = Runs(), []

    async def fetch():
        if runs.generation == 0:
            raise LookupError
        return "whole"

    async def publish(what):
        published.append(what)
        if runs.generation < 2:
            raise ConnectionError

    async def agent(run):
        what, missing = "draft", None
        try:
            what = await run.step(fetch)
        except LookupError as error:
            missing = error
        with contextlib.suppress(*[ConnectionError] if missing else []):
            await run.step(publish, what, key="publish")
        if missing:
            await run.step(asyncio.sleep, 0)
            raise missing

    async with runs.harness(agent) as harness:
        run = await harness.retry(await harness.retry(await harness.send("go")))
    assert (run.status, published) == ("completed", ["draft", "whole", "whole"])


@pytest.mark.parametrize("flag", ["repeat_unknown", "repeat_failed"])
async def test_leave_to_repeat_a_call_ends_with_the_retry_that_had_it(flag):
    runs, charges = Runs(), []

    @tool
    async def charge():
        charges.append(runs.generation)
        if flag == "repeat_failed" or runs.generation:
            raise ConnectionError
        await asyncio.Event().wait()

    async def agent(run):
        async def pay():
            with contextlib.suppress(ConnectionError):
                await run.call(charge, {})
            await run.step(asyncio.sleep, 0)

        async def beside():
            if runs.generation == 1:
                raise OSError
            await run.step(until, lambda: charges)
            if flag == "repeat_unknown" and runs.generation == 0:
                raise OSError

        async with asyncio.TaskGroup() as group:
            group.create_task(pay())
            group.create_task(beside())
        raise OSError

    async with runs.harness(agent) as harness:
        await harness.retry(await harness.retry(await harness.send("go"), **{flag: True}))
    assert (runs.generation, charges) == (2, [0])


async def test_a_retry_ends_after_new_code_has_moved_a_repeated_call_and_given_up_on_it():
    runs, shipped = Runs(), []

    async def fetch():
        if runs.generation == 0:
            raise ConnectionError

    async def charge():
        if runs.generation == 0:
            raise LookupError
        await asyncio.Event().wait()

    async def ship():
        shipped.append(runs.generation)

    async def original(run):
        try:
            await run.step(fetch)
        finally:
            await run.step(str, "reserve")
            with contextlib.suppress(LookupError):
                await run.step(charge)
            await run.step(ship)

    async def reordered(run):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.01):
                await run.step(charge)
        await run.step(str, "reserve")
        raise OSError

    async def shortened(run):
        await run.step(fetch)
        await run.step(ship)

    async with runs.harness(lambda run: [original, reordered, shortened][runs.generation](run)) as harness:
        run = await harness.retry(await harness.retry(await harness.send("go"), repeat_failed=True))
    assert (run.status, shipped) == ("completed", [0])


@pytest.mark.parametrize("is_cut", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("shape", ["one task", "first in a task", "later in a task"])
async def test_a_tool_is_still_recognised_once_the_error_handler_before_it_is_left_out(shape, is_cut):
    runs, shipped = Runs(), []

    async def fetch():
        if runs.generation == 0:
            raise ConnectionError

    @tool
    async def ship():
        shipped.append(runs.generation)

    async def agent(run):
        async def finish(is_handler=False):
            if is_handler:
                return await run.step(repr, "It is missing.")
            for item in "xy" if shape == "later in a task" else ():
                await run.step(str, item)
            if is_cut and runs.generation == 1:
                raise OSError
            return await run.call(ship, {})

        go, errors = (lambda call: call) if shape == "one task" else asyncio.create_task, []
        try:
            await run.step(fetch)
        except ConnectionError as error:
            errors.append(error)
            await go(finish(is_handler=True))
        await go(finish())
        if errors:
            raise ExceptionGroup("Some failed.", errors)

    async with runs.harness(agent) as harness:
        run = await harness.retry(await harness.send("go"))
        run = await harness.retry(run) if is_cut else run
    assert (run.status, shipped) == ("completed", [0])


async def test_steps_that_new_code_adds_are_still_additions_after_a_retry_that_ended_between_them():
    runs, charged = Runs(), []

    async def charge(at):
        charged.append(runs.generation)

    async def agent(run):
        for what in "ab" if runs.generation else ():
            await run.step(str, what)
            if runs.generation == 1:
                raise OSError
        await run.step(charge, time.time())
        if runs.generation == 0:
            raise OSError

    async with runs.harness(agent) as harness:
        run = await harness.retry(await harness.retry(await harness.send("go")))
    assert (run.status, charged) == ("completed", [0])
