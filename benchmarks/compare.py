"""Threadline beside FastAPI with no durability, Redis Streams and DBOS: 285 runs, each with a live reader.

Every system gets the same runs through the same client, in turn within each round. Each event is counted at its reader.
"""

import asyncio
import contextlib
import statistics
import subprocess
import time
from collections import defaultdict

import msgspec

from benchmarks import wire
from benchmarks.machine import AGENTS, cpu_seconds, new_cluster, new_processes, percentile, spread
from tests.support.servers import ROOT, free_port

RUNS = 285
ROUNDS = 3
PACES = (10, 25, 50)
PACED_SECONDS = 10
SQLITE, POSTGRES, FASTAPI = "Threadline, SQLite", "Threadline, PostgreSQL", "FastAPI, no durability"
REDIS, PIPELINED, DBOS = "Redis Streams, per event", "Redis Streams, pipelined", "DBOS streams"
# Events in each run, chosen so that every system is saturated for several seconds.
LENGTHS = {SQLITE: 7000, POSTGRES: 7000, FASTAPI: 2000, PIPELINED: 600, REDIS: 150, DBOS: 40}
PACED = (SQLITE, POSTGRES, FASTAPI, PIPELINED)  # The others cannot keep the higher paces on two cores.


class Event(msgspec.Struct, gc=False):
    delta: str | None = None


decode = msgspec.json.Decoder(list[Event]).decode


@contextlib.contextmanager
def redis_server(folder):
    port = free_port()
    settings = [
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--appendonly",
        "yes",
        "--appendfsync",
        "always",
        "--save",
        "",
    ]
    with subprocess.Popen(["redis-server", *settings], cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def start(name):
    """Yields the system's URL, and the processes whose CPU time is its own."""
    async with contextlib.AsyncExitStack() as stack:
        cluster = stack.enter_context(new_cluster()) if name in (POSTGRES, DBOS) else None
        processes = await stack.enter_async_context(new_processes())
        if name in (SQLITE, POSTGRES):
            server = await processes.serve(AGENTS, *(["--db", cluster.new_url()] if cluster else []))
        else:
            kind = {FASTAPI: "fastapi", REDIS: "redis", PIPELINED: "redis-pipelined", DBOS: "dbos"}[name]
            urls = [cluster.new_url().partition("?")[0]] if cluster else []
            urls += [stack.enter_context(redis_server(processes.folder))] if "redis" in kind else []
            server = await processes.python("-m", "benchmarks.baselines", kind, *urls, ready="Serving on")
        yield server.api.url, [server.process.pid, *([cluster.pid] if cluster else [])]


async def run_all(url, prefix, load, on_data):
    """Starts every run, each with its reader. Returns the seconds until the last has ended."""

    async def run(run_id):
        reading = asyncio.create_task(wire.follow(f"{url}/v1/runs/{run_id}/events?live=sse&wait=60", on_data))
        async with wire.connect(url) as connection:
            await connection.post("/v1/runs", {"id": run_id, "agent": "load", "input": load})
        await reading

    began = time.perf_counter()
    await asyncio.gather(*(run(f"{prefix}{number:027}") for number in range(RUNS)))
    return time.perf_counter() - began


async def saturated(url, length, prefix="s"):
    counts = []
    seconds = await run_all(url, prefix, [length, 0], lambda payload: counts.append(payload.count(b'"part.delta"')))
    assert sum(counts) == RUNS * length
    return sum(counts) / seconds


async def paced(url, pids, pace):
    """Returns the 99th percentile of the delay in milliseconds, and the microseconds of CPU for each event."""
    arrivals, before = [], sum(map(cpu_seconds, pids))
    await run_all(
        url, f"p{pace}-", [pace * PACED_SECONDS, pace], lambda payload: arrivals.append((time.time(), payload))
    )
    used = sum(map(cpu_seconds, pids)) - before
    delays = [at - float(event.delta) for at, payload in arrivals for event in decode(payload) if event.delta]
    assert len(delays) == RUNS * pace * PACED_SECONDS
    return percentile(delays, 99) * 1000, used / len(delays) * 1e6


def plot(rates):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.9), layout="constrained")
    axes, names = figure.subplots(), sorted(rates, key=lambda name: statistics.median(rates[name]))
    medians = [statistics.median(rates[name]) for name in names]
    ranges = [[abs(end(rates[name]) - m) for name, m in zip(names, medians, strict=True)] for end in (min, max)]
    colours = ["#0b6e5f" if name in (SQLITE, POSTGRES) else "#9ca3af" for name in names]
    axes.bar_label(axes.barh(names, medians, xerr=ranges, color=colours), [f"{m:,.0f}" for m in medians], padding=4)
    axes.set_title(f"Events per second to live readers, {RUNS} runs (median and range)", loc="left")
    axes.set(xticks=[], xlim=(0, max(map(max, rates.values())) * 1.14))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs/benchmark.png", dpi=130)


async def main():
    rates, delays, costs = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for name, length in LENGTHS.items():
            async with start(name) as (url, pids):
                await saturated(url, 1, "warm")
                for pace in PACES if name in PACED else ():
                    for figures, figure in zip((delays, costs), await paced(url, pids, pace), strict=True):
                        figures[name, pace].append(figure)
                rates[name].append(await saturated(url, length))

    def ratios(figures, one, other):
        return spread([a / b for a, b in zip(figures[one], figures[other], strict=True)], ".2f")

    for name in LENGTHS:
        print(f"{name:26} {spread(rates[name])} events/s. SQLite over it: {ratios(rates, SQLITE, name)}")
    for name, pace in delays:
        ratio = ratios(costs, (name, pace), (FASTAPI, pace))
        cost = f"{spread(costs[name, pace])} µs of CPU an event, over FastAPI {ratio}"
        print(f"{name:26} at {pace}/s a run: p99 {spread(delays[name, pace], '.1f')} ms, {cost}")
    plot(rates)
