"""Generated programs. A retry that ends early and is retried must do, in all, what one whole retry does."""

import asyncio
import itertools
import os
import random

import pytest

from tests.runtime.harnesses import harness_for
from threadline import tool


def generate(rng, numbers, depth=2):
    def call():
        traits = {"is_tool": 0.3, "is_keyed": 0.2, "fails": 0.25, "is_added": 0.2}
        chosen = {name: rng.random() < chance for name, chance in traits.items()}
        argument = rng.choice(["number", "nothing", "results", *["time"] * (not chosen["is_tool"])])
        name = "added" if chosen["is_added"] else f"call{rng.randrange(rng.choice([2, 100]))}"
        fallback = rng.choice([None, "in line", "in a task"])
        return {"number": next(numbers), "name": name, "argument": argument, "fallback": fallback, **chosen}

    return [
        (rng.choice(["task", "loop"]), generate(rng, numbers, depth - 1)) if depth and rng.random() < 0.3 else call()
        for _ in range(rng.randint(2, 4))
    ]


class Play:
    """Calls fail only in the original run, and added ones are only in its retries."""

    def __init__(self, program, cut_at):
        self.program, self.cut_at = program, cut_at
        self.runs, self.effects, self.was_cut, self.clock = [], [], False, itertools.count()
        self.distinct = []  # The calls that succeeded, of those whose arguments tell them from all others.

    async def agent(self, run):
        self.runs += [] if run.id in self.runs else [run.id]
        self.places, self.results, self.errors = itertools.count(), [], []
        await self.follow(run, self.program, ())
        if self.errors:
            raise ExceptionGroup("Some failed.", self.errors)
        if len(self.runs) == 1:
            raise OSError
        return self.results

    async def follow(self, run, program, rounds):
        for node in program:
            match node:
                case ("task", inner):
                    await asyncio.create_task(self.follow(run, inner, rounds))
                case ("loop", inner):
                    for item in "ab":
                        await self.follow(run, inner, (*rounds, item))
                case _ if len(self.runs) > 1 or not node["is_added"]:
                    await self.visit(run, node, f"{node['number']}{''.join(rounds)}")

    async def visit(self, run, node, place):
        if len(self.runs) == 2 and next(self.places) == self.cut_at:
            self.was_cut = True
            raise OSError

        async def act(argument):
            self.effects.append(place)
            if node["fails"] and len(self.runs) == 1:
                raise ConnectionError
            if node["argument"] == "number":
                self.distinct.append(place)
            return place

        async def report(what):
            self.effects.append(f"report {what}")

        act.__name__ = act.__qualname__ = node["name"]
        arguments = {"number": place, "nothing": None, "results": len(self.results), "time": next(self.clock)}
        argument, key = arguments[node["argument"]], place if node["is_keyed"] else None
        try:
            if node["is_tool"]:
                self.results.append(await run.call(tool(act), {"argument": argument}, key=key))
            else:
                self.results.append(await run.step(act, argument, key=key))
        except ConnectionError as error:
            self.errors.append(error)
            if node["fallback"]:
                reporting = run.step(report, place)
                await (asyncio.create_task(reporting) if node["fallback"] == "in a task" else reporting)

    async def outcome(self):
        async with harness_for(self.agent) as harness:
            run = await harness.retry(await harness.send("go"))
            run = await harness.retry(run) if self.was_cut else run
        return run.error and run.error["code"], run.result, self.effects


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", "12"))))
async def test_where_a_retry_is_cut_short_makes_no_difference(seed):
    rng = random.Random(seed)
    program = generate(rng, itertools.count())
    whole = Play(program, None)
    expected = await whole.outcome()
    assert len(whole.distinct) == len(set(whole.distinct)), program
    places = range(next(whole.places))
    for cut_at in rng.sample(places, min(5, len(places))):
        assert await Play(program, cut_at).outcome() == expected, (cut_at, program)
