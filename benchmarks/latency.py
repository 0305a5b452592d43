"""Time from a send, and from an interrupt, to the first token at a reader.

Each sample is what a simple client does: POST the command, then open the run's event stream.
"""

import asyncio
import time

from benchmarks.machine import AGENTS, new_processes, report_times

SAMPLES = 300
WARM_UP = 20


async def to_first_token(api, thread, **fields):
    await asyncio.sleep(0.01)  # Lets the server fall idle.
    began = time.perf_counter()
    run = await api.send("Hi", thread, **fields)
    async with api.follow(f"/v1/runs/{run}/events") as follower:
        await follower.until("part.delta")
        return time.perf_counter() - began


async def main():
    async with new_processes() as processes:
        api = (await processes.serve(AGENTS)).api
        count = WARM_UP + SAMPLES
        sends = [await to_first_token(api, f"t{n}", agent="instant") for n in range(count)]
        report_times("Send to first token", sends[WARM_UP:])
        interrupts = [await to_first_token(api, "busy", agent="endless", if_busy="interrupt") for _ in range(count)]
        report_times("Interrupt to first token", interrupts[WARM_UP:])
