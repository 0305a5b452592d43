"""Each limit, just below and far above."""

import asyncio
import contextlib
import hashlib
import resource

import pytest

from tests.conftest import limited, only_on
from tests.support.api import problem, until
from tests.support.database import stalled_disk
from tests.support.servers import ROOT
from tests.support.socket import connect
from tests.support.tokens import token
from threadline.core.limits import MIB, Limits
from threadline.runtime.fairness import Rota


def refusal(response):
    assert response.json()["limit"] in response.json()["detail"]
    return *problem(response), response.json()["limit"]


async def test_under_a_memory_cap_sizes_just_below_the_defaults_work_and_endless_ones_are_refused(processes):
    server = await processes.serve("tests.support.agents:app", "--max", "output_bytes=20MiB")
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (600 * MIB, 600 * MIB))
    api, commands = server.api, "/v1/threads/t/commands"

    async def endless(method, path):
        """The status that comes while a body of no declared length is still being sent."""
        reader, writer = await asyncio.open_connection("127.0.0.1", api.port)
        writer.write(f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n".encode())
        answer = asyncio.create_task(reader.readline())
        while not answer.done():
            writer.write(b"100000\r\n%b\r\n" % bytes(MIB))
            await writer.drain()
            await asyncio.sleep(0)
        writer.transport.abort()
        return int(answer.result().split()[1])

    def nested(depth):
        context = "[" * (depth - 1) + "]" * (depth - 1)
        return f'{{"id": "d{depth}", "type": "send", "text": "a", "context": {context}}}'

    assert (await api.turn("x" * (4 * MIB - 100)))[-1]["status"] == "completed"
    assert await endless("POST", commands) == await endless("POST", "/ai-sdk/echo") == 413
    file = bytes(20 * MIB)
    assert (await api.http.put(f"/v1/files/{hashlib.sha256(file).hexdigest()}", content=file)).status_code == 200
    assert await endless("PUT", "/v1/files/" + "0" * 64) == 413
    assert (await api.http.post(commands, content=nested(64))).status_code == 200
    for depth in (65, 1_000_000):
        assert refusal(await api.http.post(commands, content=nested(depth))) == (413, "too_large", "json_depth")

    async def write(size, count):
        await api.http.post("/v1/runs", json={"id": f"{size}x{count}", "agent": "writer", "input": [size, count]})
        async with api.follow(f"/v1/runs/{size}x{count}/events", offset="now") as follower:
            await follower.to_end()
        return ((await api.get(f"/v1/runs/{size}x{count}"))["error"] or {}).get("code")

    assert (await write(16 * MIB - 2, 1), await write(64 * MIB, 1)) == (None, "agent_error")
    assert (await write(MIB, 20), await write(MIB, 10**6)) == (None, "output_limit")
    assert ("event_bytes" in server.log, "MemoryError" in server.log) == (True, False)


@limited(queue_length=3, queue_bytes=10_000)
async def test_a_queue_is_bounded_by_length_and_by_bytes(api):
    await api.send("active")
    assert refusal(await api.post("send", text="x" * 100_000)) == (409, "queue_full", "queue_bytes")
    await api.send("x" * 7000)
    responses = await asyncio.gather(*(api.post("send", text="x") for _ in range(30)))
    assert [refusal(r) for r in responses if r.is_error] == [(409, "queue_full", "queue_length")] * 28


@limited(active_runs_per_user=3)
async def test_a_user_has_so_many_runs_and_can_still_queue_and_send_now(as_user):
    flood, other = await as_user("flood"), await as_user("other")
    responses = await asyncio.gather(*(flood.post("send", f"t{n}", text="go") for n in range(30)))
    assert [refusal(r) for r in responses if r.is_error] == [(429, "rate_limited", "active_runs_per_user")] * 27

    thread = next(r.json()["thread_id"] for r in responses if r.is_success)
    await flood.send("queued", thread)
    await flood.send("now", thread, if_busy="interrupt")
    assert (await other.turn("mine", "other"))[-1]["status"] == "completed"


@limited(commands_per_second=1)
async def test_a_flood_of_commands_is_refused_and_a_stop_still_gets_through(as_user):
    flood, other = await as_user("flood"), await as_user("other")
    responses = [await flood.post("send", text="go") for _ in range(60)]

    assert all(response.is_success for response in responses[:10])
    assert {refusal(r) for r in responses if r.is_error} == {(429, "rate_limited", "commands_per_second")}
    await flood.command("cancel", run_id=responses[0].json()["run_id"])
    await other.send("mine", "other")


@only_on("sqlite")
@limited(connections_per_user=3, connections=5)
async def test_connections_are_bounded_for_a_user_and_for_the_process(as_user):
    flood, other = await as_user("flood"), await as_user("other")
    for api, thread in ((flood, "t"), (other, "other")):
        await api.turn("a", thread)
    async with contextlib.AsyncExitStack() as held:
        socket = await held.enter_async_context(connect(flood, token("flood")))
        await held.enter_async_context(flood.follow("/v1/threads/t/events"))
        await socket.send("subscribe", id=0, path="/v1/threads/t/events")
        await socket.receive("events")
        for number in range(1, 30):
            await socket.send("subscribe", id=number, path="/v1/threads/t/events")
            assert (await socket.receive("error"))["problem"]["limit"] == "connections_per_user"
        assert refusal(await flood.http.get("/v1/runs/none?wait=30")) == (429, "rate_limited", "connections_per_user")
        for _ in range(2):
            await held.enter_async_context(other.follow("/v1/threads/other/events"))
        assert refusal(await other.http.get("/v1/threads/other/events")) == (429, "overloaded", "connections")


@only_on("sqlite")
@limited(waiting_bytes=100_000)
async def test_one_users_uploads_take_only_a_share_of_the_room_for_writes(as_user):
    flood, other = await as_user("flood"), await as_user("other")
    async with stalled_disk(flood):
        sends = [asyncio.create_task(flood.post("send", text="x" * 12_000)) for _ in range(20)]
        await until(lambda: sum(send.done() for send in sends) == 18)
        assert {refusal(send.result()) for send in sends if send.done()} == {(429, "overloaded", "waiting_bytes")}
        theirs = asyncio.create_task(other.post("send", "other", text="x" * 12_000))
    assert sum(response.is_success for response in await asyncio.gather(*sends, theirs)) == 3


async def test_one_users_backlog_does_not_stand_in_front_of_anothers_run(app, as_user, stage):
    app.agent(stage.puppet, name="scarce", concurrency=1)
    flood, other = await as_user("flood"), await as_user("other")
    for number in range(10):
        await flood.send("flood", f"t{number}", agent="scarce")
    puppet = await stage.next()
    await other.send("other", "other", agent="scarce")

    order = []
    for _ in range(2):
        puppet.finish()
        puppet = await stage.next()
        order.append(puppet.run.user)

    assert "other" in order


@pytest.mark.parametrize(("owners", "places", "chosen"), [("aaab", 2, [0, 3]), ("aab", 9, [0, 2, 1]), ("", 1, [])])
def test_users_take_turns(owners, places, chosen):
    assert Rota().choose(list(enumerate(owners)), places) == chosen


def test_the_manual_has_every_limit_with_its_default():
    rows = [line.split("|") for line in (ROOT / "docs/limits.md").read_text().splitlines() if line.startswith("| `")]
    documented = [f"{row[1].strip(' `')}={row[2].replace(',', '')}" for row in rows]
    assert (Limits.parse(documented), len(documented)) == (Limits(), len(Limits.__struct_fields__))
