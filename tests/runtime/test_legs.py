"""The bridge beneath the frameworks' wrappers, driven by a framework that is a few lines long."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import os
import threading
import uuid

import msgspec
import pydantic
import pytest

from threadline import App, ToolOutcomeUnknown
from threadline.agents._bridge import Approval, Finished, Paused, Question, Result, Suspended, converse
from threadline.testing import Harness


def harness_of(begin, resume=None, **options):
    class Adapter:
        def __init__(self, bridge):
            self.bridge = bridge

        async def begin(self, past):
            return await begin(self.bridge, past)

        async def resume(self, state, answers):
            return await resume(self.bridge, state, answers)

    async def agent(run):
        return await converse(run, "toy", Adapter, **{"repeatable": (), "history_limit": None} | options)

    app = App()
    app.agent(agent)
    return Harness(app)


def acting(effects, name, act=lambda: None):
    async def function():
        effects.append(name)
        act()
        return Result(name, f"did {name}")

    return function


def tools(run):
    return [(part["name"], part["status"]) for part in run.parts if part["type"] == "tool"]


async def test_leg_that_is_cut_short_is_given_what_it_recorded():
    effects = []

    async def begin(bridge, past):
        async def outer():
            await bridge.write("greeting", "Hello. ")
            await bridge.call("a", "first", {}, acting(effects, "first"))
            return await bridge.call("b", "second", {}, acting(effects, "second"))

        return Finished(await bridge.step("node", outer, name="node"))

    async with harness_of(begin) as harness:
        harness.crash(after="first")
        harness.crash(after="second")
        harness.crash(after="node")
        run = await harness.send("go")
    assert (run.result, run.text, effects) == ("second", "Hello. ", ["first", "second"])
    assert tools(run) == [("first", "completed"), ("second", "completed")]


@pytest.mark.parametrize(("repeatable", "count"), [((), 1), (("pay",), 2)])
async def test_call_that_is_cut_short_is_made_again_only_if_repeatable(repeatable, count):
    effects = []

    async def begin(bridge, past):
        try:
            return Finished(await bridge.call("a", "pay", {}, acting(effects, "pay")))
        except ToolOutcomeUnknown:
            return Finished("unknown")

    async with harness_of(begin, repeatable=repeatable) as harness:
        harness.crash(during="pay")
        run = await harness.send("go")
    assert (run.result, len(effects)) == ("pay" if repeatable else "unknown", count)


@pytest.mark.parametrize(("amount", "effects_wanted"), [(10, ["pay"]), (900, [])])
async def test_only_the_call_that_was_shown_is_made(amount, effects_wanted):
    effects = []

    async def begin(bridge, past):
        return Paused(None, [Approval("k", "pay", {"amount": 10})])

    async def resume(bridge, state, answers):
        return Finished(await bridge.call("k", "pay", {"amount": amount}, acting(effects, "pay")))

    async with harness_of(begin, resume) as harness:
        run = await harness.send("go")
        run = await harness.approve(run)
    assert effects == effects_wanted
    assert tools(run) == [("pay", "completed" if effects else "not_started")]
    assert run.status == ("completed" if effects else "failed")


async def test_tool_that_asks_keeps_one_part_and_its_inner_calls():
    effects = []

    async def delegate(bridge):
        await bridge.call("inner", "ticket", {}, acting(effects, "ticket"))
        return Suspended("why") if bridge.leg == 1 else Result("done", "done")

    async def begin(bridge, past):
        suspended = await bridge.call("k", "delegate", {}, lambda: delegate(bridge))
        return Paused(suspended.value, [Approval("k", "delegate", {})])

    async def resume(bridge, state, answers):
        return Finished([state, await bridge.call("k", "delegate", {}, lambda: delegate(bridge))])

    async with harness_of(begin, resume) as harness:
        harness.crash(after="delegate")
        run = await harness.send("go")
        run = await harness.approve(run)
    assert (run.result, effects) == (["why", "done"], ["ticket"])
    assert tools(run) == [("delegate", "completed"), ("ticket", "completed")]


class Colour(enum.Enum):
    RED = 1


class Item(pydantic.BaseModel):
    name: str
    tags: set[str] = set()


class Point(msgspec.Struct):
    x: int


@dataclasses.dataclass(slots=True)
class Line:
    item: Item
    count: int = 1


VALUES = [
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    collections.OrderedDict(b=1, a=2),
    collections.deque([1], 5),
    (1, [2, (3,)], {4: {5}}),
    2**80,
    float("inf"),
    "half a pair \ud800",
    b"\x00" * 1000,
    "é" * 1000,
    Colour.RED,
    Line(Item(name="tea " * 100, tags={"a", "b"})),
    Point(3),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    decimal.Decimal("1.10"),
    uuid.UUID(int=5),
    {"Authorization": "kept"},
    list(range(5000)),
    tuple(range(500)),
    {str(n): [n] for n in range(500)},
]


async def test_values_keep_their_types_across_a_wait():
    got = []

    @dataclasses.dataclass
    class Local:
        ring: list

    ring = Local([])
    ring.ring.append(ring)
    (cycle := []).append(cycle)

    async def begin(bridge, past):
        return Paused([VALUES, ring, bridge.shelf.put(cycle, "cycle")], [Question("?")])

    async def resume(bridge, state, answers):
        got.extend([*state[:2], await bridge.shelf.get(state[2])])
        return Finished()

    async with harness_of(begin, resume) as harness:
        run = await harness.send("go")
        assert (await harness.answer(run, 1)).status == "completed"
    assert [(type(each), each) for each in got[0]] == [(type(each), each) for each in VALUES]
    assert got[1].ring[0] is got[1]
    assert got[2][0] is got[2]


async def test_value_that_cannot_be_kept_is_named():
    async def begin(bridge, past):
        return Paused({"cart": Line(threading.Lock())}, [Question("?")])

    async with harness_of(begin) as harness:
        run = await harness.send("go")
    assert (run.status, run.error["code"]) == ("failed", "state_not_kept")
    assert "state.cart.item (a lock)" in run.error["message"]


@dataclasses.dataclass
class Deps:
    secret: str = "hunter2"
    lock: object = dataclasses.field(default_factory=threading.Lock)
    queue: object = dataclasses.field(default_factory=asyncio.Queue)
    lines: list = dataclasses.field(default_factory=lambda: [Line(Item(name="tea"))])
    notes: dict = dataclasses.field(default_factory=lambda: {"old": 1})
    item: Item = dataclasses.field(default_factory=lambda: Item(name="a"))
    current: object = None


async def deps_after(make, *writes, crash=False, meanwhile=lambda: None):
    """Each write is a tool, in a leg of its own."""
    seen = []

    async def leg(bridge, *_):
        deps = await bridge.track("deps", make)
        if bridge.leg > len(writes):
            seen.append(deps)
            return Finished()
        await bridge.call(f"{bridge.leg}", "write", {}, acting([], "write", lambda: writes[bridge.leg - 1](deps)))
        return Paused(None, [Question("?")])

    async with harness_of(leg, leg) as harness:
        for _ in writes if crash else ():
            harness.crash(after="write")
        run = await harness.send("go")
        while run.status == "waiting":
            meanwhile()
            run = await harness.answer(run, 1)
    return seen[0] if seen else run.error["message"]


@pytest.mark.parametrize("crash", [False, True])
async def test_what_tools_wrote_to_deps_is_there_after_a_wait(crash):
    def first(deps):
        deps.current = deps.lines[0]
        deps.notes["lock"] = deps.lock
        del deps.notes["old"]

    def second(deps):
        deps.current.count += 1
        deps.item.tags.add("new")

    secrets = iter(range(100))
    deps = await deps_after(lambda: Deps(secret=next(secrets)), first, second, crash=crash)
    assert deps.current is deps.lines[0]
    assert (deps.lines[0].count, deps.notes, deps.item.tags) == (2, {"lock": deps.lock}, {"new"})
    assert deps.secret > 0  # What no tool wrote is as the app makes it today.


@pytest.mark.parametrize("make", [list, dict, set])
async def test_deps_may_be_a_bare_collection(make):
    def write(deps):
        deps.append("a") if make is list else deps.update({"a": 1})

    assert list(await deps_after(make, write)) == ["a"]


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda deps: setattr(deps, "current", threading.Lock()), "deps.current (a lock)"),
        (lambda deps: deps.queue.put_nowait(1), "deps.queue (a Queue that was changed)"),
    ],
)
async def test_deps_that_cannot_be_kept_fail_the_run_by_name(write, name):
    assert name in await deps_after(Deps, write)


async def test_object_that_runs_share_is_not_set_back():
    shared = {"stock": 5}

    def write(deps):
        deps.notes.update(stock=4, lock=threading.Lock())

    deps = await deps_after(lambda: Deps(notes=shared), write, meanwhile=lambda: shared.update(stock=5))
    assert deps.notes["stock"] == 5


async def test_change_to_a_shared_object_is_put_back_in_a_new_process_from_the_same_parent(monkeypatch):
    shared, next_pid = {"stock": 5}, os.getpid() + 1

    def restart():
        shared.update(stock=5)
        monkeypatch.setattr(os, "getpid", lambda: next_pid)

    deps = await deps_after(lambda: Deps(notes=shared), lambda deps: deps.notes.update(stock=4), meanwhile=restart)
    assert deps.notes["stock"] == 4


async def test_withdrawn_text_stays_withdrawn():
    async def begin(bridge, past):
        await bridge.write("first", "41")
        bridge.withdraw("first")
        await bridge.step("check", lambda: asyncio.sleep(0), name="check")
        await bridge.write("second", "42")
        await bridge.count_usage(input_tokens=3)
        await bridge.step("last", lambda: asyncio.sleep(0), name="last")
        return Finished()

    async with harness_of(begin) as harness:
        harness.crash(after="check")
        harness.crash(after="last")
        run = await harness.send("go")
        record = await harness._engine.reads.run(run.id, None)
    assert (run.text, record.usage) == ("42", {"input_tokens": 3})


async def test_step_in_a_hook_is_recorded():
    made = []

    async def begin(bridge, past):
        first = await bridge.run.step(lambda: made.append(1) or len(made))
        await bridge.step("last", lambda: asyncio.sleep(0), name="last")
        return Finished(first)

    async with harness_of(begin) as harness:
        harness.crash(after="last")
        assert ((await harness.send("go")).result, made) == (1, [1])


class Refused(Exception):
    status_code = 400


def chatting(requests, refuses):
    async def begin(bridge, past):
        history = [] if past.keep == 0 else past.saved
        history = [*history, *(getattr(turn, "plain_text", None) or turn.text for turn in past.turns)]
        bridge.remember(history)

        async def request():
            requests.append(history)
            if refuses(history):
                raise Refused
            await bridge.run.write("ok")

        await bridge.ask_model("model", request)
        bridge.remember([*history, "native ok"])
        return Finished()

    return begin


@pytest.mark.parametrize(
    ("refuses", "texts", "last"),
    [
        (lambda history: False, "a b c", ["a", "native ok", "b", "native ok", "c"]),
        (lambda history: "bad" in history, "a bad c", ["a", "native ok", "c"]),
        (lambda history: "bad" in history, "a bad c d", ["a", "native ok", "c", "native ok", "d"]),
        (lambda history: "native ok" in history, "a b", ["a", "ok", "b"]),
        (lambda history: len(history) > 5, "a b c d", ["c", "ok", "d"]),
    ],
)
async def test_history_that_is_refused_is_sent_plainer(refuses, texts, last):
    requests = []
    async with harness_of(chatting(requests, refuses)) as harness:
        runs = [await harness.send(text) for text in texts.split()]
    assert [run.status for run in runs] == ["failed" if text == "bad" else "completed" for text in texts.split()]
    assert requests[-1] == last
