"""Time from a send, and from an interrupt, to the first token at a reader: uv run python -m benchmarks.latency

Each sample is what a simple client does: POST the command, then open the run's event stream.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.servers import Processes

SAMPLES = 300
WARM_UP = 20


def report(name, seconds):
    cuts = statistics.quantiles([value * 1000 for value in seconds], n=100, method="inclusive")
    figures = {"median": cuts[49], "p99": cuts[98], "max": max(seconds) * 1000}
    print(f"{name:44}", *(f"{label} {ms:7.1f} ms  " for label, ms in figures.items()), f"n={len(seconds)}")


async def to_first_token(api, thread, **fields):
    await asyncio.sleep(0.01)  # Lets the server fall idle.
    began = time.perf_counter()
    run = await api.send("Hi", thread, **fields)
    async with api.follow(f"/v1/runs/{run}/events") as follower:
        await follower.until("part.delta")
        return time.perf_counter() - began


async def main():
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(Path(folder))
        try:
            api = (await processes.serve("benchmarks.agents:app")).api
            count = WARM_UP + SAMPLES
            sends = [await to_first_token(api, f"t{n}", agent="instant") for n in range(count)]
            report("Send to first token", sends[WARM_UP:])
            interrupts = [await to_first_token(api, "busy", agent="endless", if_busy="interrupt") for _ in range(count)]
            report("Interrupt to first token", interrupts[WARM_UP:])
        finally:
            await processes.close()


if __name__ == "__main__":
    asyncio.run(main())
