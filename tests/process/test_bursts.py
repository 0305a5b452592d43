"""What was acknowledged or shown under load is there after a crash, once."""

import asyncio
import contextlib

import httpx2

from benchmarks.burst import burst
from tests.support.api import until
from tests.support.streams import JSON, producer, read_all


async def test_a_burst_of_runs_reads_the_same_live_just_after_after_compaction_and_after_a_crash(processes, db):
    outcome = await burst(processes, db, lengths=[9000, *[400] * 20])
    assert outcome.faults == dict.fromkeys(["live", "just after", "after compaction", "after a crash"], (0, 0))


async def test_producers_that_retry_across_kill_9_are_stored_exactly_once(processes, db):
    server = await processes.serve("--db", db)
    await server.api.http.put("/v1/stream/s", headers=JSON)
    acknowledged = dict.fromkeys(map(str, range(10)), 0)

    async def produce(name, count):
        # Each begins by sending its last acknowledged append again, as one that missed the answer would.
        for seq in range(max(0, acknowledged[name] - 1), count):
            response = await server.api.http.post("/v1/stream/s", json={name: seq}, headers=producer(seq, name))
            assert response.is_success, response.text
            acknowledged[name] = seq + 1

    async def produce_until_cut(name):
        with contextlib.suppress(httpx2.TransportError):
            await produce(name, 10**6)

    for crash_at in (10, 20):
        producing = asyncio.gather(*map(produce_until_cut, acknowledged))
        await until(lambda count=crash_at: min(acknowledged.values()) >= count)
        await server.stop()
        await producing
        server = await processes.serve("--db", db)
    count = max(acknowledged.values()) + 2
    await asyncio.gather(*(produce(name, count) for name in acknowledged))

    stored = await read_all(server.api, "/v1/stream/s")
    for name in acknowledged:
        assert [message[name] for message in stored if name in message] == list(range(count))
