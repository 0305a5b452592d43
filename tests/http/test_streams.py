"""Streams that agents and other processes write. The protocol's own suite is in tests/conformance."""

import asyncio

import pytest

from tests.conftest import limited
from tests.support.api import of_type, problem, until
from tests.support.database import execute, query, stalled_disk
from tests.support.servers import serve
from tests.support.streams import JSON, producer, read_all


async def test_a_runs_streams_are_listed_and_close_in_the_commit_that_ends_it(api, stage):
    run = await api.send("go")
    puppet = await stage.next()
    mine, theirs = f"/v1/runs/{run}/streams/progress", f"/v1/runs/{run}/streams/sandbox"
    await puppet.do(lambda run: run.stream("progress").write({"done": 1}))
    assert (await api.http.put(theirs, headers=JSON)).status_code == 201
    assert (await api.http.post(theirs, json=["line 1", "line 2"])).status_code == 204

    async with api.follow(mine, wait=30) as one, api.follow(theirs) as other:
        assert "stream-closed" not in (await api.http.head(theirs)).headers
        await api.command("cancel", run_id=run)
        closed = [(await api.http.head(path)).headers.get("stream-closed") for path in (mine, theirs)]
        assert (await one.to_end(), await other.to_end()) == ([{"done": 1}], ["line 1", "line 2"])

    assert closed == ["true", "true"]
    assert sorted((await api.get(f"/v1/runs/{run}"))["streams"]) == ["progress", "sandbox"]
    assert len(of_type(await api.finish(run), "stream.opened")) == 2


async def test_nothing_is_written_to_the_streams_of_a_run_that_has_ended(api, stage):
    run = await api.send("go")
    puppet = await stage.next()
    stream, path = puppet.run.stream("log"), f"/v1/runs/{run}/streams/log"
    await stream.write("before")
    await api.wait_for(run, "stream.opened")
    await api.command("cancel", run_id=run)
    await puppet.stopped.wait()

    late = asyncio.create_task(stream.write("after"))
    await asyncio.wait([late])

    assert late.cancelled()
    assert problem(await api.http.post(path, json="after")) == (409, "stream_closed")
    assert problem(await api.http.put(f"/v1/runs/{run}/streams/new")) == (409, "stream_closed")
    assert await read_all(api, path) == ["before"]


async def test_across_waits_each_message_and_usage_outside_steps_is_stored_once(app, db):
    @app.agent
    async def reporter(run):
        async def report(*messages):
            for message in messages:
                await run.stream("progress").write(message)
                await run.add_usage(tokens=1)

        early = asyncio.create_task(run.step(asyncio.sleep, 0))
        await asyncio.gather(report("a", "a"), run.sleep(0))
        await run.sleep(0.05)
        await report("a", "b")
        await run.sleep(0.05)
        await early

    async with serve(app, db) as api:
        last = (await api.turn("go", agent="reporter"))[-1]
        assert await read_all(api, f"/v1/runs/{last['run_id']}/streams/progress") == ["a", "a", "a", "b"]
        assert last["usage"] == {"tokens": 4}


async def test_an_agent_that_writes_to_a_stream_closed_from_outside_fails_and_drops_nothing_silently(api, stage):
    run = await api.send("go")
    puppet = await stage.next()
    await api.http.put(f"/v1/runs/{run}/streams/log", headers=JSON | {"stream-closed": "true"})
    await puppet.do(lambda run: run.stream("log").write("lost"))

    assert (await api.finish(run))[-1]["error"]["code"] == "stream_closed"


async def test_deleting_a_thread_removes_its_runs_streams(api, stage):
    run = await api.send("go")
    puppet = await stage.next()
    await puppet.do(lambda run: run.stream("log").write("secret"))
    async with api.follow(f"/v1/runs/{run}/streams/log", wait=30) as follower:
        await api.http.delete("/v1/threads/t")
        await follower.to_end()

    assert follower.error["code"] == "stream_not_found"
    assert await query(api, "SELECT name FROM streams") == [("thread/t",)]


@pytest.mark.parametrize("method", ["PUT", "POST", "DELETE"])
async def test_the_events_of_threads_and_runs_cannot_be_written(api, method):
    events = await api.turn("a")
    for path in ("/v1/threads/t/events", f"/v1/runs/{events[0]['run_id']}/events"):
        assert problem(await api.http.request(method, path, json=1)) == (405, "method_not_allowed")
    await api.http.request(method, "/v1/stream/thread/t", json=1)
    assert await api.log() == events


async def test_an_append_sent_again_while_its_first_copy_commits_late_is_stored_once(api):
    await api.http.put("/v1/stream/s", headers=JSON)
    async with stalled_disk(api) as waiting:
        first = asyncio.create_task(api.http.post("/v1/stream/s", json="once", headers=producer(0)))
        await until(waiting)
        first.cancel()
        second = asyncio.create_task(api.http.post("/v1/stream/s", json="once", headers=producer(0)))
        await until(lambda: waiting() == 2)

    assert (await second).status_code == 204
    assert await read_all(api, "/v1/stream/s") == ["once"]


@limited(waiting_writes=5)
async def test_writers_that_outrun_the_disk_get_429_and_nothing_acknowledged_is_dropped(api):
    await api.http.put("/v1/stream/s", headers=JSON)
    async with stalled_disk(api):
        writes = [asyncio.create_task(api.http.post("/v1/stream/s", json=number)) for number in range(20)]
        await until(lambda: sum(write.done() for write in writes) == 15)
    responses = await asyncio.gather(*writes)

    refused = [response for response in responses if response.status_code != 204]
    assert {(problem(r), r.headers["retry-after"], r.json()["retryable"]) for r in refused} == {
        ((429, "overloaded"), "1", True)
    }
    assert sorted(await read_all(api, "/v1/stream/s")) == [n for n, r in enumerate(responses) if r not in refused]


async def test_reading_from_chunk_100_000_takes_one_request(api):
    await api.http.put("/v1/stream/s", headers=JSON)
    for first in range(1, 100_010, 10_001):
        await api.http.post("/v1/stream/s", json=list(range(first, first + 10_001)))

    assert await api.get("/v1/stream/s", from_seq=100_000) == list(range(100_000, 100_011))


async def test_a_character_cut_across_two_appends_reaches_a_live_reader_whole(api):
    plain, euro = {"content-type": "text/plain"}, "€".encode()
    await api.http.put("/v1/stream/s", headers=plain, content=b"5 " + euro[:1])
    async with api.http.sse("/v1/stream/s", params={"offset": "-1", "live": "sse"}) as source:
        await api.http.post("/v1/stream/s", headers=plain | {"stream-closed": "true"}, content=euro[1:])
        assert [frame.data async for frame in source if frame.event == "data"] == ["5 ", "€"]


async def test_a_stream_does_not_exist_for_anyone_but_its_owner(app, db):
    app._authenticate = lambda request: request.headers["user"]
    async with serve(app, db) as api:
        await api.http.put("/v1/stream/s", json=[1], headers={"user": "owner"})
        other = {"user": "other"}
        for method in ("GET", "PUT", "POST", "DELETE"):
            assert problem(await api.http.request(method, "/v1/stream/s", json=1, headers=other))[0] == 404
        fork = await api.http.put("/v1/stream/f", headers=other | {"stream-forked-from": "/v1/stream/s"})
        assert problem(fork) == (404, "stream_not_found")


async def test_half_a_character_ahead_of_a_hole_does_not_hide_the_hole(api):
    plain = {"content-type": "text/plain"}
    await api.http.put("/v1/stream/s", headers=plain, content=b"\xe2")
    await api.http.post("/v1/stream/s", headers=plain, content=b"\x82\xac")
    await execute(api, "DELETE FROM blocks WHERE start = 1")
    async with api.http.sse("/v1/stream/s", params={"offset": "-1", "live": "sse"}) as source:
        assert [frame async for frame in source][-1].json()["code"] == "stream_damaged"
