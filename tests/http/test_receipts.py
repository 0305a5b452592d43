"""A command takes effect once, however often it is sent."""

import asyncio

import pytest

from tests.support.api import of_type, problem
from tests.support.servers import serve


async def test_the_first_send_creates_the_thread_and_its_receipt_can_be_looked_up(api):
    receipt = await api.command("send", id="c", text="Hi", message_id="mine")

    assert receipt.items() >= {"command_id": "c", "message_id": "mine", "seq": 1, "duplicate": False}.items()
    assert await api.get("/v1/threads/t/commands/c") == receipt
    assert (await api.snapshot())["messages"][0] == {
        "id": "mine",
        "parent_id": None,
        "role": "user",
        "run_id": receipt["run_id"],
        "parts": [{"type": "text", "text": "Hi"}],
    }


async def test_lost_ack_starts_one_run(api):
    receipts = await asyncio.gather(*(api.command("send", id="c", text="Hi") for _ in range(10)))

    assert sorted(receipt.pop("duplicate") for receipt in receipts) == [False] + [True] * 9
    assert all(receipt == receipts[0] for receipt in receipts)
    assert len(of_type(await api.log(), "message.accepted")) == 1


async def test_a_receipt_outlives_the_process(app, db):
    async with serve(app, db) as api:
        receipt = await api.command("send", id="c", text="Hi", agent="echo")
    async with serve(app, db) as api:
        assert await api.command("send", id="c", text="Hi", agent="echo") == receipt | {"duplicate": True}


async def test_a_resend_may_order_its_keys_differently(api):
    await api.command("send", id="c", text="Hi", context={"a": 1, "b": 2})
    assert (await api.command("send", context={"b": 2, "a": 1}, agent=None, text="Hi", id="c"))["duplicate"]


async def test_an_id_reused_for_other_content_is_refused(api):
    await api.send("Hi", id="c")
    assert problem(await api.post("send", id="c", text="Bye")) == (409, "command_id_reused")
    assert await api.queue() == []


@pytest.mark.parametrize("where", ["transcript", "queue"])
async def test_a_message_id_cannot_be_used_twice(api, where):
    if where == "queue":
        await api.send("first")
    await api.send("Hi", message_id="m")
    assert problem(await api.post("send", text="Hi", message_id="m")) == (409, "message_id_reused")


async def test_a_cancel_can_overtake_its_send_even_on_a_new_thread(api):
    await api.command("cancel", command_id="late")
    assert problem(await api.http.get("/v1/threads/t")) == (404, "thread_not_found")
    assert (await api.get("/v1/threads"))["threads"] == []

    first, again = [await api.post("send", id="late", text="Hi") for _ in range(2)]
    assert problem(first) == (409, "command_cancelled")
    assert (first.json()["duplicate"], again.json()) == (False, first.json() | {"duplicate": True})
    assert (await api.command("send", text="Next"))["seq"] == 1


async def test_a_command_id_stands_for_its_run(api):
    first = await api.send("first", id="one")
    await api.send("typo", id="two")

    await api.command("edit_queued", command_id="two", text="fixed")
    await api.command("promote", command_id="two")

    assert (await api.status(first), await api.transcript()) == ("interrupted", ["first", "", "fixed", ""])


async def test_cancelling_a_finished_run_changes_nothing(api):
    events = await api.turn("Hi")
    assert (await api.command("cancel", run_id=events[0]["run_id"], hold_queue=True))["previous_status"] == "completed"
    assert await api.log() == events


async def test_a_command_cannot_reach_another_threads_run(api):
    theirs = await api.send("Hi", thread="other")
    await api.send("Hi")
    assert problem(await api.post("cancel", run_id=theirs)) == (404, "run_not_found")
    assert await api.status(theirs) == "running"


async def test_server_code_sends_with_the_same_receipts(app, api):
    receipt = await app.send("t", "from code", agent="echo", id="c")
    assert (await app.send("t", "from code", agent="echo", id="c")).duplicate
    await api.finish(receipt.run_id)
    assert await api.transcript() == ["from code", "from code "]
    with pytest.raises(TypeError, match="user must be a string"):
        await app.send("other", "Hi", user=42)
