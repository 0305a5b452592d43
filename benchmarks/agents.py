"""The agents that benchmarks run."""

import asyncio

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
