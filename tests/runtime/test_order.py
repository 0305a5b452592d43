"""Ordinary asyncio decides on a replay as it did the first time."""

import asyncio
import contextlib
import time

import anyio
import pytest

from tests.runtime.harnesses import harness_for, nothing, replay, run_to_end
from tests.support.api import of_type, until
from tests.support.database import stalled_disk
from tests.support.servers import serve
from threadline import App, tool
from threadline.testing import Harness


async def quote(name, seconds):
    await asyncio.sleep(seconds)
    return name


async def forever():
    await asyncio.Event().wait()


def quotes(run):
    return [asyncio.create_task(run.step(quote, name, 0.05 * rank)) for rank, name in ((2, "c"), (0, "a"), (1, "b"))]


async def first_completed(run):
    tasks = quotes(run)
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait(tasks)
    return [task.result() for task in done]


async def as_completed(run):
    return [await each for each in asyncio.as_completed(quotes(run))]


async def the_set_that_wait_returns(run):
    done, _ = await asyncio.wait([asyncio.create_task(run.step(str, number)) for number in range(30)])
    return [task.result() for task in done]


async def steps_for_each_task_that_is_done(run):
    done, _ = await asyncio.wait(quotes(run))
    return [[await run.step(str, task.result()), await run.step(time.time)] for task in done]


async def as_completed_behind_a_semaphore(run):
    slots = asyncio.Semaphore(2)

    async def one(number):
        async with slots:
            return await run.step(quote, number, 0.001 * (number % 3))

    return [await each for each in asyncio.as_completed([one(number) for number in range(12)])]


async def wait_with_a_timeout(run):
    done, pending = await asyncio.wait([*quotes(run), asyncio.create_task(run.step(forever))], timeout=0.07)
    for task in pending:
        task.cancel()
    return sorted(task.result() for task in done)


async def a_failure_in_a_group(run):
    async def fail():
        await asyncio.sleep(0.07)
        raise KeyError

    seen = []

    async def note(name, seconds):
        seen.append(await run.step(quote, name, seconds))

    try:
        async with asyncio.TaskGroup() as group:
            for each in (note("late", 60), note("early", 0), run.step(fail)):
                group.create_task(each)
    except* KeyError:
        seen.append("failed")
    return seen


async def a_spinning_task(run):
    task, spins = asyncio.create_task(run.step(quote, "a", 0.01)), 0
    while not task.done():
        spins += 1
        await asyncio.sleep(0)
    return spins


async def a_task_that_spins_for_long(run):
    enough = asyncio.Event()
    task, spins = asyncio.create_task(run.step(enough.wait)), 0
    while not task.done():
        if (spins := spins + 1) == 5000:
            enough.set()
        await asyncio.sleep(0)
    return spins


async def a_timeout_of_anyio(run):
    with anyio.move_on_after(0.05) as scope:
        await run.step(forever)
    return scope.cancelled_caught


async def a_step_that_outlasts_its_cancellation(run):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        return "late"

    async with asyncio.timeout(0.05):
        return await run.step(stubborn)


async def a_deadline_that_has_passed(run):
    deadline, done = asyncio.get_running_loop().time() + 0.05, []
    for seconds in (0, 60, 0):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                done.append(await run.step(quote, seconds, seconds))
    return done


async def a_timeout_long_after_a_thread(run):
    parsed = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(3600):
            parsed = await asyncio.to_thread(lambda: time.sleep(0.05) or "parsed")
            await run.sleep(7200)
    return parsed


async def a_timeout_that_cuts_a_thread_short(run):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.05):
            return await asyncio.to_thread(time.sleep, 1 if run.attempt == 1 else 0.02) or "in time"


async def a_timer_that_sets_itself_again(run):
    timers = []

    def tick():
        timers.append(asyncio.get_running_loop().call_later(0.01, tick))

    tick()
    await run.step(quote, "a", 0.06)
    timers[-1].cancel()
    return len(timers)


async def writers_that_fill_the_buffer(run):
    order = []

    async def write(name):
        for _ in range(3):
            await run.write(name * 50_000)
            order.append(name)
            await asyncio.sleep(0)

    await asyncio.gather(write("a"), write("b"))
    return order


@pytest.mark.parametrize(
    "decide",
    [
        first_completed,
        as_completed,
        the_set_that_wait_returns,
        steps_for_each_task_that_is_done,
        as_completed_behind_a_semaphore,
        wait_with_a_timeout,
        a_failure_in_a_group,
        a_spinning_task,
        a_task_that_spins_for_long,
        a_timeout_of_anyio,
        a_step_that_outlasts_its_cancellation,
        a_deadline_that_has_passed,
        a_timeout_long_after_a_thread,
        a_timeout_that_cuts_a_thread_short,
        a_timer_that_sets_itself_again,
        writers_that_fill_the_buffer,
    ],
)
async def test_a_decision_is_the_same_after_each_wait(decide):
    decisions = []

    async def agent(run):
        decisions.append(await decide(run))
        await replay(run)
        await replay(run)

    run = await run_to_end(agent)
    assert (run.error, decisions) == (None, [decisions[0]] * 3)


async def test_a_replay_does_not_sleep_again():
    async def agent(run):
        seconds = 0.01 if run.attempt == 1 else 3600
        await asyncio.sleep(seconds)
        for timed in (asyncio.wait_for(run.step(forever), seconds), asyncio.wait_for(run.call(tool(forever)), seconds)):
            with pytest.raises(TimeoutError):
                await timed
        await replay(run)

    run = await run_to_end(agent)
    assert (run.status, run.attempt) == ("completed", 2)


async def test_a_timeout_that_lands_during_a_steps_commit_is_a_timeout_on_the_replay_too(sqlite_db):
    app, seen, deadlines, may_return = App(), [], [], asyncio.Event()

    @app.agent
    async def agent(run):
        try:
            async with asyncio.timeout(None) as deadline:
                deadlines.append(deadline)
                timer = asyncio.create_task(expire(deadline))
                seen.append(await run.step(may_return.wait))
        except TimeoutError:
            seen.append("timeout")
        timer.cancel()
        await run.ask("Go on?")

    async def expire(deadline):
        deadline.reschedule(asyncio.get_running_loop().time() + 0.3)

    async with serve(app, sqlite_db) as api:
        run = await api.send("Hi")
        await api.wait_for(run, "step.started")
        async with stalled_disk(api) as waiting:
            may_return.set()
            await until(lambda: waiting() and deadlines[0].expired())
        await api.wait_for(run, "step.finished")
        await api.wait_for(run, "run.waiting")
    async with serve(app, sqlite_db) as api:
        await api.respond(run, value="yes")
        await api.finish(run)
    assert seen == ["timeout", "timeout"]


async def test_answers_that_came_while_no_worker_ran_reach_the_agent_in_the_order_given(db):
    app = App()

    @app.agent
    async def agent(run):
        return [await each for each in asyncio.as_completed([run.ask(name) for name in "abc"])]

    async with serve(app, db) as api:
        run = await api.send("Hi")
        await until(lambda: has_requests(api, 3))
    async with serve(app, db, worker=False) as api:
        requests = {request["question"]: request["request_id"] for request in (await api.snapshot())["requests"]}
        for name in "cab":
            await api.command("respond", request_id=requests[name], value=name)
    async with serve(app, db) as api:
        assert (await api.finish(run))[-1]["result"] == ["c", "a", "b"]


async def has_requests(api, count):
    return len((await api.snapshot())["requests"]) == count


async def test_a_run_whose_tasks_wait_on_its_own_queue_and_semaphore_is_set_aside_and_keeps_its_text():
    async def agent(run):
        answers, slot = asyncio.Queue(), asyncio.Semaphore()

        async def ask(name):
            async with slot:
                answers.put_nowait(await asyncio.shield(run.ask(name)))

        async def report():
            for _ in "abc":
                await run.write(await answers.get())

        await asyncio.gather(report(), *map(ask, "abc"))

    async with harness_for(agent) as harness:
        run = await harness.send("Hi")
        for answer in "123":
            run = await harness.answer(run, answer)
    assert (run.text, run.attempt, of_type(run.events, "parts.retracted")) == ("123", 4, [])


async def test_a_run_stays_in_memory_while_a_task_waits_for_something_outside_it():
    shared, reached = asyncio.Event(), asyncio.Event()

    async def agent(run):
        question = asyncio.create_task(run.ask("There?"))
        await run.step(nothing)
        reached.set()
        await shared.wait()
        question.cancel()

    async with harness_for(agent) as harness:
        sending = asyncio.create_task(harness.send("Hi"))
        await reached.wait()
        assert not (await asyncio.wait([sending], timeout=0.5))[0]
        shared.set()
        run = await sending
    assert (run.status, run.attempt) == ("completed", 1)


async def test_a_branch_that_streams_outside_steps_may_come_out_differently_beside_one_that_records():
    async def agent(run):
        async def stream():
            await run.write(f"attempt {run.attempt}")
            await asyncio.sleep(0.05)

        await asyncio.gather(stream(), run.step(nothing))

    assert (await run_to_end(agent, {"after": "nothing"})).text == "attempt 2"


async def test_a_loop_that_polls_outside_steps_may_go_round_more_or_less_often():
    async def agent(run):
        for _ in range([3, 1, 5][run.attempt - 1]):
            await asyncio.sleep(0.001)
        await run.step(nothing)
        await replay(run)
        await replay(run)

    run = await run_to_end(agent)
    assert (run.status, run.attempt) == ("completed", 3)


async def stops_short(run):
    await asyncio.create_task(run.step(nothing) if run.attempt == 1 else asyncio.Event().wait())


async def skips_a_task(run):
    if run.attempt == 1:
        await asyncio.gather(run.step(nothing))


async def no_longer_cancels(run):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(run.step(forever), 0.01 if run.attempt == 1 else None)


async def now_cancels(run):
    task = asyncio.create_task(run.step(nothing))
    await asyncio.sleep(0)
    if run.attempt > 1:
        task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize(
    ("before", "how"),
    [
        (stops_short, "did not come to the step nothing"),
        (skips_a_task, "came to the tool pay without coming to the step nothing"),
        (no_longer_cancels, "did not cancel the step forever"),
        (now_cancels, "cancelled the step nothing"),
    ],
)
async def test_an_agent_that_cannot_follow_the_recorded_order_fails_and_does_not_act(before, how):
    paid = []

    async def agent(run):
        await before(run)
        await run.call(tool(lambda: paid.append(1), name="pay", approval=True))

    async with harness_for(agent) as harness:
        run = await harness.approve(await harness.send("Hi"))
    assert (run.error["code"], paid) == ("replay_diverged", [])
    assert how in run.error["message"]


async def test_steering_is_read_once_among_steps_with_keys():
    app = App()

    @app.agent
    async def agent(run):
        read = []
        for number in range(4):
            await run.step(steer, number, key=f"step {number}")
            read.append([message.text for message in await run.steering()])
        await replay(run)
        return read

    async def steer(number):
        if number % 2:
            await app.send("test", f"after {number}", if_busy="steer")

    async with Harness(app) as harness:
        assert (await harness.send("Hi")).result == [[], ["after 1"], [], ["after 3"]]


async def test_wait_for_gives_a_step_the_id_that_it_has_without():
    """Up to Python 3.11 it makes a task, and later it does not."""

    async def direct(run):
        await run.step(nothing)

    async def timed(run):
        await asyncio.wait_for(run.step(nothing), 60)

    ids = [of_type((await run_to_end(agent)).events, "step.started")[0]["step_id"] for agent in (direct, timed)]
    assert ids[0] == ids[1]


async def test_the_timers_of_a_task_that_outlives_its_run_still_end():
    tasks = []

    async def agent(run):
        tasks.append(asyncio.create_task(quote("done", 0.05)))
        await asyncio.sleep(0)

    await run_to_end(agent)
    assert await tasks[0] == "done"


async def test_a_timeout_reaches_an_agent_that_does_nothing_but_write():
    async def agent(run):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.01):
                while True:
                    await run.write("x" * 100)

    assert (await run_to_end(agent)).status == "completed"


async def test_results_that_are_ready_together_pass_the_gate_together():
    """Each passage takes several turns of the loop, so one by one they would crawl on a busy server."""
    turns = 0

    def count():
        nonlocal turns, timer
        turns, timer = turns + 1, asyncio.get_running_loop().call_soon(count)

    async def agent(run):
        before, results = turns, []
        await asyncio.gather(*(note(run, results, lambda: turns) for _ in range(200)))
        return len({turn - before for turn in results})

    async def note(run, results, now):
        await run.step(nothing)
        results.append(now())

    timer = asyncio.get_running_loop().call_soon(count)
    try:
        assert (await run_to_end(agent)).result < 20
    finally:
        timer.cancel()


async def test_replays_that_share_a_semaphore_do_not_hold_each_other_up_for_ever(sqlite_db):
    app, permits = App(), asyncio.Semaphore(2)

    @app.agent
    async def agent(run):
        async def chain(length, seconds):
            for number in range(length):
                async with permits:
                    await run.step(quote, number, seconds)

        await asyncio.gather(chain(1, 0.3), chain(4, 0))
        await run.ask("Go on?")

    async with serve(app, sqlite_db) as api:
        runs = {}
        for thread in "abc":
            runs[thread] = await api.send("Hi", thread)
            await api.wait_for(runs[thread], "run.waiting")
    async with serve(app, sqlite_db, worker=False) as api:
        for thread, run in runs.items():
            await api.respond(run, thread, value="yes")
    async with serve(app, sqlite_db) as api:
        assert [(await api.finish(run))[-1]["status"] for run in runs.values()] == ["completed"] * 3


async def test_setting_a_run_aside_spares_a_task_that_it_started_for_the_whole_process():
    refreshers = []

    async def agent(run):
        refreshers.append(refreshers[0] if refreshers else asyncio.create_task(asyncio.sleep(7200)))
        await replay(run)

    assert (await run_to_end(agent)).attempt == 2
    assert refreshers[0].cancel()
