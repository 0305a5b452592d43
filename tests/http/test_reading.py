"""Every event once and in order, from any point, or an error that names what is missing."""

import asyncio

import pytest

from tests.support.api import of_type, problem, streamed_text, text_of, until
from tests.support.database import execute, query
from tests.support.servers import serve


async def write_blocks(api, stage, words):
    """Writes each word in a commit of its own, and leaves the run going."""
    run = await api.send("go")
    puppet = await stage.next()
    for word in words:
        await puppet.say(word)
        await api.wait_for(run, "part.delta", delta=word)
    return run, puppet


async def test_a_run_is_one_dense_sequence_that_closes(api):
    events = await api.turn("a b")

    assert [event["type"] for event in events] == [
        *("message.accepted", "run.started"),
        *("part.started", "part.delta", "part.delta", "part.ended"),
        "run.finished",
    ]
    assert [event["seq"] for event in events] == [event["run_seq"] for event in events] == list(range(1, 8))
    assert all(("at" in event) == (event["type"] != "part.delta") for event in events)


async def test_a_run_goes_on_when_its_reader_leaves_and_last_event_id_resumes_it(api, stage):
    run, puppet = await write_blocks(api, stage, ["one "])
    async with api.follow(f"/v1/runs/{run}/events") as first:
        await first.until("part.delta")
    await until(lambda: not api.node.engine.log.readers.by_name)
    await puppet.say("two")
    puppet.finish()

    async with api.follow(f"/v1/runs/{run}/events", {"Last-Event-ID": first.last_id}, offset="-1") as second:
        await second.to_end()

    assert first.events + second.events == await api.finish(run)
    assert streamed_text(first.events + second.events) == "one two"
    done = await api.http.get(f"/v1/runs/{run}/events?live=sse", headers={"Last-Event-ID": second.last_id})
    assert done.status_code == 204


async def test_a_snapshot_holds_the_text_in_progress_and_its_offset_continues_it(api, stage):
    _, puppet = await write_blocks(api, stage, ["one ", "tw"])
    snapshot = await api.snapshot()
    await puppet.say("o")

    async with api.follow("/v1/threads/t/events", offset=snapshot["offset"]) as follower:
        event = await follower.until("part.delta")

    assert (text_of(snapshot["messages"][1]), event["delta"], event["seq"]) == ("one tw", "o", snapshot["seq"] + 1)


async def test_a_runs_reader_sees_only_that_run_with_no_gap_in_run_seq(api, stage):
    first, puppet = await write_blocks(api, stage, ["one "])
    second = await api.send("queued", agent="echo")
    await puppet.do(lambda run: run.emit("decoy", {"run_id": second, "type": "run.finished"}))
    puppet.finish()

    for run in (first, second):
        events = await api.finish(run)
        assert events == [event for event in await api.log() if event.get("run_id") == run]
        assert [event["run_seq"] for event in events] == list(range(1, len(events) + 1))
        for count in range(1, len(events) + 2):
            assert await api.get(f"/v1/runs/{run}/events", from_seq=-count) == events[-count:]


async def test_from_seq_starts_anywhere_with_a_usable_offset(api):
    events = await api.turn("a b c d e f")
    for seq in range(1, len(events) + 2):
        assert await api.get("/v1/threads/t/events", from_seq=seq) == events[seq - 1 :]
    assert await api.get("/v1/threads/t/events", from_seq=-2) == events[-2:]
    assert await api.get("/v1/threads/t/events", from_seq=-999) == events
    assert problem(await api.http.get("/v1/threads/t/events?from_seq=999")) == (400, "invalid_parameter")


async def test_head_gives_the_tail_and_says_when_a_run_has_closed(api, stage):
    run, puppet = await write_blocks(api, stage, ["one"])
    head = await api.http.head(f"/v1/runs/{run}/events")
    assert head.headers["stream-next-offset"] == (await api.snapshot())["offset"]
    assert "stream-closed" not in head.headers

    puppet.finish()
    await api.turn("the thread goes on")
    head, whole = await api.http.head(f"/v1/runs/{run}/events"), await api.http.get(f"/v1/runs/{run}/events")
    assert head.headers["stream-closed"] == whole.headers["stream-closed"] == "true"
    assert head.headers["stream-next-offset"] == whole.headers["stream-next-offset"]
    assert "stream-closed" not in (await api.http.head("/v1/threads/t/events")).headers


async def test_an_unchanged_catch_up_is_not_sent_again(api):
    await api.turn("a")
    etag = (await api.http.get("/v1/threads/t/events")).headers["etag"]
    assert (await api.http.get("/v1/threads/t/events", headers={"if-none-match": etag})).status_code == 304
    await api.turn("b")
    assert (await api.http.get("/v1/threads/t/events", headers={"if-none-match": etag})).status_code == 200


async def test_a_long_poll_waits_for_the_next_event_and_ends_at_once_when_closed(api, stage):
    run, puppet = await write_blocks(api, stage, ["one"])
    path, offset = f"/v1/runs/{run}/events", (await api.snapshot())["offset"]
    poll = asyncio.create_task(api.http.get(path, params={"offset": offset, "live": "long-poll"}))
    await puppet.say("two")
    assert [event["delta"] for event in (await poll).json()] == ["two"]
    assert (await poll).headers["stream-cursor"].isdecimal()

    puppet.finish()
    await api.finish(run)
    closed = await api.http.get(path, params={"offset": "now", "live": "long-poll"})
    assert (closed.status_code, closed.headers["stream-closed"]) == (204, "true")


async def test_a_quiet_stream_has_heartbeats_and_a_quiet_long_poll_ends(app, db):
    async with serve(app, db, long_poll_seconds=0.05) as api:
        await api.turn("a")
        poll = await api.http.get("/v1/threads/t/events?offset=now&live=long-poll")
        assert (poll.status_code, poll.headers["stream-up-to-date"]) == (204, "true")
        async with api.http.stream("GET", "/v1/threads/t/events?offset=now&live=sse") as response:
            beats = 0
            async for line in response.aiter_lines():
                if (beats := beats + line.startswith(":")) == 3:
                    break
        assert beats == 3


async def test_wait_joins_a_thread_or_a_run_that_is_not_created_yet(api):
    assert problem(await api.http.get("/v1/runs/job/events?wait=0.01")) == (404, "run_not_found")
    paths = ["/v1/threads/t/events", "/v1/threads/t", "/v1/runs/job/events", "/v1/runs/job"]
    early = [asyncio.create_task(api.http.get(path, params={"wait": 30})) for path in paths]
    await until(lambda: sum(map(len, api.node.engine.log.readers.by_name.values())) >= len(paths))

    await api.send("Hi")
    await api.http.post("/v1/runs", json={"id": "job", "input": "Hi"})

    assert [(await request).status_code for request in early] == [200] * len(paths)


async def test_a_reader_that_leaves_while_it_waits_is_forgotten(api):
    waiting = asyncio.create_task(api.http.get("/v1/threads/t/events?wait=300"))
    await until(lambda: api.node.engine.log.readers.by_name)
    waiting.cancel()
    await until(lambda: not api.node.engine.log.readers.by_name)


async def test_a_slow_reader_falls_back_to_the_store_and_misses_nothing(api, stage):
    run = await api.send("go")
    puppet = await stage.next()
    async with api.follow(f"/v1/runs/{run}/events") as follower:
        for number in range(200):
            await puppet.say(f"{number:03}" + "x" * 100_000)
        puppet.finish()
        await api.turn("all of it is on disk before the reader reads any")
        events = await follower.to_end()

    assert [int(event["delta"][:3]) for event in of_type(events, "part.delta")] == list(range(200))


async def test_an_offset_from_another_history_is_log_replaced(api):
    await api.turn("a", thread="other")
    foreign = (await api.snapshot("other"))["offset"]
    await api.send("short")
    assert problem(await api.http.get("/v1/threads/t/events", params={"offset": foreign})) == (409, "log_replaced")
    await api.turn("now the log is longer than the offset", if_busy="interrupt")
    assert problem(await api.http.get("/v1/threads/t/events", params={"offset": foreign})) == (409, "log_replaced")


@pytest.mark.parametrize("damage", ["DELETE FROM blocks", "UPDATE blocks SET data = substr(data, 2)"])
async def test_a_hole_is_named_at_once_and_can_be_stepped_over(api, stage, damage):
    run, _ = await write_blocks(api, stage, ["one ", "two ", "three"])
    [lost] = [event["seq"] for event in await api.log() if event.get("delta") == "two "]
    await execute(api, f"{damage} WHERE stop = $1", lost)

    async with api.follow("/v1/threads/t/events") as follower:
        assert streamed_text(await follower.to_end()) == "one "

    error = follower.error
    assert (error["code"], error["first_seq"], error["last_seq"]) == ("stream_damaged", lost, lost)
    assert error["retryable"] is False
    direct = await api.http.get("/v1/threads/t/events", params={"offset": follower.last_id})
    assert problem(direct) == (422, "stream_damaged")
    assert streamed_text(await api.get("/v1/threads/t/events", offset=error["next_offset"])) == "three"
    await api.turn("the thread still works", if_busy="interrupt")
    assert await api.status(run) == "interrupted"
    answer = (await api.snapshot())["messages"][1]
    assert (text_of(answer), answer["parts"][1]["name"]) == ("one three", "stream_damaged")


async def test_a_missing_last_block_is_a_hole_and_not_a_wait(api):
    events = await api.turn("a")
    [(start,)] = await query(api, "SELECT max(start) FROM blocks")
    await execute(api, "DELETE FROM blocks WHERE start = $1", start)

    async with api.follow(f"/v1/runs/{events[0]['run_id']}/events") as follower:
        await follower.to_end()

    assert (follower.error["first_seq"], follower.error["last_seq"]) == (start + 1, len(events))
