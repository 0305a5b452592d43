"""Messages sent into a run that is under way."""

from tests.support.api import of_type, text_of


async def steering(puppet):
    return [message.text for message in await puppet.do(lambda run: run.steering())]


async def test_a_run_reads_each_steering_message_once_and_it_joins_the_transcript(api, stage):
    run = await api.send("plan a trip")
    puppet = await stage.next()
    assert await steering(puppet) == []
    receipt = await api.command("send", text="by train", if_busy="steer")
    assert "run_id" not in receipt
    assert [text_of(message) for message in (await api.snapshot())["steering"]] == ["by train"]

    assert (await steering(puppet), await steering(puppet)) == (["by train"], [])
    await puppet.say("All aboard")
    puppet.finish()

    [steered] = of_type(await api.finish(run), "message.steered")
    assert steered["message_ids"] == [receipt["message_id"]]
    assert await api.transcript() == ["plan a trip", "by train", "All aboard"]


async def test_unread_steering_becomes_the_next_run_ahead_of_the_queue(api, stage):
    await api.send("first")
    await api.send("queued")
    for text in ("one", "two"):
        await api.send(text, if_busy="steer")
    (await stage.next("first")).finish()

    puppet = await stage.next("two")
    assert [message.text for message in await puppet.do(lambda run: run.history())] == ["first", "one", "two"]
    assert await api.queue() == ["queued"]
    assert len(of_type(await api.log(), "run.queued")[0]["message_ids"]) == 2


async def test_steering_an_idle_thread_starts_a_run(api, stage):
    await api.send("hello", if_busy="steer")
    await stage.next("hello")


async def test_unread_steering_survives_an_interrupt(api):
    await api.send("first")
    await api.send("steer", if_busy="steer")
    await api.send("urgent", if_busy="interrupt")
    assert (await api.transcript(), await api.queue()) == (["first", "", "urgent", ""], ["steer"])


async def test_cancelling_a_steering_message_withdraws_it_and_spares_the_run(api, stage):
    run = await api.send("first")
    puppet = await stage.next()
    await api.send("read", id="read", if_busy="steer")
    await steering(puppet)
    await api.send("oops", id="oops", if_busy="steer")

    await api.command("cancel", command_id="oops")
    await api.command("cancel", command_id="read")

    assert (await steering(puppet), await api.status(run)) == ([], "running")


async def test_unread_messages_for_different_agents_get_a_run_each(api):
    run = await api.send("first")
    await api.send("one", if_busy="steer", agent="echo")
    await api.send("two", if_busy="steer")
    await api.command("cancel", run_id=run, hold_queue=True)
    queue = (await api.snapshot())["queue"]
    assert [(text_of(entry["message"]), entry["agent"]) for entry in queue] == [("one", "echo"), ("two", "puppet")]


async def test_a_steering_sends_command_id_stands_for_the_run_that_it_became(api):
    run = await api.send("first")
    for text in ("one", "two", "three"):
        await api.send(text, id=text, if_busy="steer", agent="echo")
    await api.command("cancel", run_id=run, hold_queue=True)

    await api.command("edit_queued", command_id="one", text="uno")
    await api.command("cancel", command_id="three")
    await api.finish((await api.command("promote", command_id="one"))["run_id"])

    assert await api.transcript() == ["first", "", "uno", "two", "two "]
    assert (await api.command("promote", command_id="one"))["previous_status"] == "completed"
