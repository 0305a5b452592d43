"""A long thread costs what a short one does."""

import asyncio

from tests.conftest import only_on
from tests.support.api import streamed_text, text_of
from threadline.store import sqlite


@only_on("sqlite")
async def test_a_thread_of_thousands_of_turns_opens_and_answers_with_the_work_of_a_short_one(app, api, monkeypatch):
    """Counts the instructions that SQLite executes, which unlike time is the same on every machine."""
    instructions = 0

    def count():
        nonlocal instructions
        instructions += 1
        return False

    class Counted(sqlite._Transaction):
        def __init__(self, connection):
            connection.set_progress_handler(count, 1)
            super().__init__(connection)

    async def grow(turns):
        for _ in range(turns // 10):
            receipts = await asyncio.gather(*(app.send("t", "a b", agent="echo") for _ in range(10)))
            await api.finish(receipts[-1].run_id)

    async def cost():
        nonlocal instructions
        instructions = 0
        with monkeypatch.context() as patch:
            patch.setattr(sqlite, "_Transaction", Counted)
            page = await api.snapshot()
            await api.get("/v1/threads/t/messages", before=page["messages"][0]["id"])
            await api.get("/v1/threads/t/events", from_seq=-5)
            await api.turn("a b")
        return instructions

    await grow(100)
    short = await cost()
    await grow(1900)
    assert await cost() < short * 1.25


async def test_results_of_megabytes_arrive_whole_and_a_page_stays_bounded(api, stage):
    big = "é" * 1_500_000
    for _ in range(4):
        run = await api.send("fetch")
        puppet = await stage.next()
        await puppet.do(lambda run: run.emit("result", big))
        await puppet.say("done")
        puppet.finish()
        events = await api.finish(run)
        assert (events[2]["data"], streamed_text(events)) == (big, "done")

    snapshot = await api.snapshot()
    assert [text_of(message) for message in snapshot["messages"]] == ["done", "fetch", "done"]
    assert snapshot["has_more"]
    assert snapshot["messages"][-1]["parts"][0]["data"] == big
