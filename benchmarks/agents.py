"""The agents that benchmarks run."""

import asyncio
import time

from threadline import App

app = App()


@app.agent
async def instant(run):
    yield "token"


@app.agent
async def endless(run):
    while True:
        yield "token "
        await asyncio.sleep(0.02)


@app.agent
async def resuming(run):
    while True:
        await run.emit("clock", time.time())
        await asyncio.sleep(3600)


@app.agent
async def stoppable(run):
    try:
        await run.write("token")
        await asyncio.sleep(3600)
    finally:
        print("stopped at", time.time(), flush=True)


@app.agent
async def waiting(run):
    await (run.ask("Go on?") if run.input.text == "ask" else run.sleep(86400))
