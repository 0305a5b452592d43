"""A retry leaves out what the old run did about a failure, but does not mistake later work for that."""

import asyncio
import contextlib
import itertools
import time

import pytest

from tests.runtime.harnesses import Runs
from threadline import tool


class Trip:
    """Its agents collect errors and carry on. Only the first run's fetch from "main" fails."""

    def __init__(self):
        self.runs, self.booked, self.errors = Runs(), [], []
        self.references = references = itertools.count()
        self.new_reference = lambda: next(references)  # A method's calls would be told apart by the trip's state.
        self.booking = tool(self.note_booking, name="book")

    async def fetch(self, source="main"):
        if self.runs.generation == 0 and source == "main":
            raise ConnectionError

    async def note_booking(self, what, reference):
        self.booked.append((what, reference))

    async def book(self, run, what):
        await run.call(self.booking, {"what": what, "reference": await run.step(self.new_reference)})

    @contextlib.contextmanager
    def carrying_on(self):
        try:
            yield
        except ConnectionError as error:
            self.errors.append(error)

    async def retry(self, body, *, error=None):
        async def agent(run):
            self.errors = []
            await body(run)
            if self.errors:
                raise ExceptionGroup("Some failed.", self.errors)

        async with self.runs.harness(agent) as harness:
            run = await harness.retry(await harness.send("go"))
        assert error in run.error["message"] if error else run.status == "completed", run.error
        return self.booked


@pytest.fixture
def trip():
    return Trip()


async def test_a_task_that_the_old_run_never_started_does_not_take_the_calls_of_another(trip):
    async def body(run):
        async def flight():
            await trip.book(run, "flight")

        async def hotel():
            await trip.book(run, "hotel")

        jobs = []
        with trip.carrying_on():
            await run.step(trip.fetch)
            jobs.append(flight())
        await asyncio.gather(*jobs, hotel())

    assert await trip.retry(body) == [("hotel", 0), ("flight", 1)]


@pytest.mark.parametrize("has_own_name", [False, True], ids=["of one name", "of two"])
async def test_a_finished_tool_is_recognised_when_the_retry_starts_a_task_before_it(trip, has_own_name):
    async def body(run):
        async def book(what):
            await run.call(trip.booking, {"what": what, "reference": 7})

        async def flight():
            await book("flight")

        jobs = []
        with trip.carrying_on():
            await run.step(trip.fetch)
            jobs.append(flight() if has_own_name else book("flight"))
        await asyncio.gather(*jobs, book("hotel"))

    assert await trip.retry(body) == [("hotel", 7), ("flight", 7)]


async def test_a_retry_that_finds_it_took_a_later_call_fails_before_it_repeats_anything(trip):
    async def body(run):
        with trip.carrying_on():
            await run.step(trip.fetch)
            await trip.book(run, "flight")
        await run.step(str, "There are rooms.")
        await trip.book(run, "hotel")

    booked = await trip.retry(body, error="to an earlier call that looks the same")
    assert [what for what, _ in booked] == ["hotel", "flight"]


async def book_in_turn(trip, run):
    wishes = [("flight", "main"), ("hotel", "mirror")]
    while wishes:
        what, source = wishes.pop(0)
        with trip.carrying_on():
            await run.step(trip.fetch, source)
            await trip.book(run, what)


async def test_a_round_that_the_failure_had_cut_short_does_not_take_a_call_of_the_next(trip):
    assert await trip.retry(lambda run: book_in_turn(trip, run)) == [("hotel", 0), ("flight", 1)]


def test_an_event_loop_that_was_started_in_an_except_block_makes_no_call_a_handler(trip):
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        booked = asyncio.run(trip.retry(lambda run: book_in_turn(trip, run)))
    assert booked == [("hotel", 0), ("flight", 1)]


async def test_a_fallback_to_the_same_function_is_left_out(trip):
    async def body(run):
        try:
            await run.step(trip.fetch, "main")
        except ConnectionError as error:
            trip.errors.append(error)
            await run.step(trip.fetch, "mirror")
        await trip.book(run, "hotel")

    assert await trip.retry(body) == [("hotel", 0)]


async def test_the_further_tries_of_a_loop_are_left_out(trip):
    async def body(run):
        for _ in range(3):
            try:
                await run.step(trip.fetch)
                break
            except ConnectionError as error:
                trip.errors.append(error)
                await run.step(asyncio.sleep, 0)
        await trip.book(run, "hotel")

    assert await trip.retry(body) == [("hotel", 0)]


async def test_a_report_that_was_made_outside_the_except_block_is_left_out(trip):
    async def body(run):
        with trip.carrying_on():
            await run.step(trip.fetch)
        if trip.errors:
            await run.step(str, "It is missing.")
        await trip.book(run, "hotel")

    assert await trip.retry(body) == [("hotel", 0)]


async def test_a_sleep_that_the_failure_had_prevented_does_not_fail_the_retry(trip):
    async def body(run):
        with trip.carrying_on():
            await run.step(trip.fetch)
            await run.sleep(1)
        await trip.book(run, "hotel")
        await run.sleep(1)
        await trip.book(run, "car")

    assert await trip.retry(body) == [("hotel", 0), ("car", 1)]


async def test_a_loop_that_polls_does_not_go_back_to_the_pause_of_a_handler(trip):
    async def is_ready():
        return next(trip.references) >= 2

    async def body(run):
        try:
            await run.step(trip.fetch)
        except ConnectionError as error:
            trip.errors.append(error)
            await run.step(asyncio.sleep, 0)
        while not await run.step(is_ready):
            await run.step(asyncio.sleep, 0)
        await trip.book(run, "hotel")

    assert await trip.retry(body) == [("hotel", 3)]


async def test_new_code_may_add_a_call_like_a_later_one_before_the_failure(trip):
    async def body(run):
        if trip.runs.generation:
            await run.step(time.time)
        await trip.book(run, "hotel")
        await run.step(time.time)
        await run.step(trip.fetch)

    assert await trip.retry(body) == [("hotel", 0)]
