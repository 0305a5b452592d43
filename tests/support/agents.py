"""The app that server processes run. Tests steer its agents through files in the working folder."""

import asyncio
import threading
from pathlib import Path

from tests.support.stage import echo
from threadline import App

app = App()
app.agent(echo)


async def gate(name):
    while not Path(name).exists():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


@app.agent
async def gated(run):
    yield "before "
    await gate("open")
    yield "after"


app.agent(gated, name="fragile", on_crash="fail")


@app.agent
async def stuck_in_a_thread(run):
    yield "waiting"
    await asyncio.to_thread(threading.Event().wait)
