"""The WebSocket gives the same receipts and offsets as HTTP."""

import contextlib
import json

import pytest
import websockets

from tests.support.api import until
from tests.support.servers import serve
from tests.support.socket import connect


async def test_a_command_has_one_receipt_whichever_way_it_is_sent(api):
    command = {"id": "c1", "type": "send", "text": "Hi", "agent": "echo"}
    async with connect(api) as socket:
        await socket.send("command", id=1, thread_id="t", command=command)
        answer = await socket.receive("receipt")

    again = await api.http.post("/v1/threads/t/commands", json=command)
    assert (answer["id"], answer["receipt"] | {"duplicate": True}) == (1, again.json())


async def test_subscriptions_share_a_socket_and_their_offsets_work_over_http(api):
    async with connect(api) as socket:
        await socket.send("subscribe", id="run", path="/v1/runs/job/events", wait=30)
        await socket.send("subscribe", id="thread", path="/v1/threads/t/events", wait=30)
        await api.http.post("/v1/runs", json={"id": "job", "input": "a b", "agent": "echo"})
        log, got = await api.turn("c"), {"run": [], "thread": []}
        expected = {"run": await api.finish("job"), "thread": log}
        while got != expected:
            frame = await socket.receive("events")
            await socket.send("ack", id=frame["id"])
            got[frame["id"]] += frame["events"]
            path = "/v1/runs/job/events" if frame["id"] == "run" else "/v1/threads/t/events"
            assert got[frame["id"]] + await api.get(path, offset=frame["offset"]) == expected[frame["id"]]
        await socket.send("unsubscribe", id="thread")
        await until(lambda: list(api.node.engine.log.readers.by_name) == [""])


async def test_a_subscription_that_is_not_acknowledged_pauses_alone_and_then_misses_nothing(api):
    await api.http.put("/v1/stream/s", json=[])
    async with connect(api) as socket:
        await socket.send("subscribe", id=1, path="/v1/stream/s")
        frames = [await socket.receive("events")]
        for number in range(7):
            await api.http.post("/v1/stream/s", json=number)
            frames.append(await socket.receive("events"))
        await api.http.post("/v1/stream/s", json=[7, 8])
        await socket.send("subscribe", id=2, path="/v1/stream/s", from_seq=-1)
        assert (await socket.receive("events"))["id"] == 2
        await socket.send("ack", id=1)
        frames.append(await socket.receive("events"))

    assert [event for frame in frames for event in frame["events"]] == list(range(9))


@pytest.mark.parametrize(
    ("kind", "fields", "code"),
    [
        ("subscribe", {"path": "/v1/threads/t/events"}, "thread_not_found"),
        ("subscribe", {"path": "/v1/threads"}, "route_not_found"),
        ("subscribe", {"path": "/v1/threads/t/events", "offset": "7"}, "invalid_parameter"),
        ("command", {"thread_id": "t", "command": {"id": "c", "type": "send"}}, "empty_message"),
        ("command", {"thread": "t"}, "invalid_command"),
    ],
)
async def test_a_mistake_ends_its_operation_and_not_the_socket(api, kind, fields, code):
    async with connect(api) as socket:
        await socket.send(kind, id=5, **fields)
        error = await socket.receive("error")
        await socket.send("ping")
        await socket.receive("heartbeat")

    assert (error["id"], error["problem"]["code"]) == (5, code)


async def test_an_idle_socket_has_heartbeats_and_is_told_of_a_shutdown(app, db):
    async with serve(app, db, long_poll_seconds=0.02) as api, connect(api) as socket:
        await socket.receive("heartbeat")
        api.node.engine.log.readers.release()
        frames = []
        with contextlib.suppress(websockets.ConnectionClosed):
            async for text in socket.raw:
                frames.append(json.loads(text))

    assert (frames[-1]["problem"]["code"], socket.raw.close_code) == ("shutting_down", 1012)
