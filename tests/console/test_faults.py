import pytest

from tests.console.page import expect, open_console
from tests.support.api import of_type


async def test_with_the_connection_dropped_a_send_waits_and_the_answer_catches_up(console, api, stage):
    await console.send("Hi")
    puppet = await stage.next()
    await puppet.say("one ")
    await console.shows("Hi", "one")
    await console.switch_on("Drop the connection")
    await expect(console.connection).to_have_text("Offline")
    await puppet.say("two ")
    await console.send("Taken back")
    await console.send("Kept")
    await expect(console.queued).to_contain_text(["Waiting to send"] * 2)
    await console.press("Remove", console.queued.first)
    await expect(console.returned).to_contain_text("Taken back")
    await console.shows("Hi", "one")
    assert await api.queue() == []

    await console.press("Reconnect")
    await console.shows("Hi", "one two")
    await console.press("Send again")
    await expect(console.button("Move up")).to_have_count(2)
    await expect(console.returned).to_have_count(0)
    assert await api.queue() == ["Kept", "Taken back"]


@pytest.mark.parametrize("transport", ["socket", "http"])
async def test_a_dropped_acknowledgement_leaves_one_message(browser, proxy, api, stage, transport):
    if transport == "http":
        proxy.rewrite = lambda data: data.replace(b"HTTP/1.1 101", b"HTTP/1.1 403")
    async with open_console(browser, f"{proxy.url}/#t") as console:
        await expect(console.connection).to_have_text("Online")
        await console.switch_on("Drop the next acknowledgement")
        await console.send("Once")
        await expect(console.page.get_by_text("An acknowledgement was dropped")).to_be_visible()
        await (await stage.next("Once")).say("Got it")
        await console.send("Next")  # It cannot go until the first has been settled.
        await expect(console.button("Move up")).to_be_visible()
        await console.shows("Once", "Got it")
        await expect(console.returned).to_have_count(0)
    assert len(of_type(await api.log(), "message.accepted")) == 2
    assert proxy.count(b"GET /v1/threads/t/commands/") == 1, "The client had to ask for the receipt."
    assert bool(proxy.count(b"POST /v1/threads/t/commands")) == (transport == "http")


async def test_a_reload_in_the_middle_of_an_answer_loses_no_word_no_send_and_no_draft(console, api, stage):
    await console.send("Hi")
    puppet = await stage.next()
    await puppet.say("one ")
    await console.shows("Hi", "one")
    await console.switch_on("Drop the connection")
    await console.send("Unsent")
    await console.has_queued("Unsent")
    await console.draft.fill("Still typing")
    await puppet.say("two ")
    await console.page.reload()
    await console.shows("Hi", "one two")
    await puppet.say("three")
    puppet.finish()
    await console.shows("Hi", "one two three", "Unsent", "")
    await expect(console.draft).to_have_value("Still typing")


async def test_text_is_plain_while_it_cannot_be_rendered(console, stage):
    await console.page.route("**/console/markdown", lambda route: route.fulfill(status=503))
    await console.send("Hi")
    async with console.page.expect_response("**/console/markdown"):
        await (await stage.next()).say("*soon*")
    await console.shows("Hi", "*soon*")
    await console.page.unroute("**/console/markdown")
    await expect(console.answers.locator("em")).to_have_text("soon")


async def test_a_draft_in_doubt_keeps_its_id_and_its_files_through_an_edit_and_a_reload(browser, proxy, api):
    proxy.cut_request_when = lambda data: b'"type":"send"' in data
    async with open_console(browser, f"{proxy.url}/#t") as console:
        await expect(console.connection).to_have_text("Online")
        file = {"name": "bill.txt", "mimeType": "text/plain", "buffer": b"42"}
        await console.page.locator("#file-picker").set_input_files(file)
        await console.send("Pay")
        await console.press("Edit", console.returned)
        proxy.cut_request_when = lambda data: False
        await console.page.reload()
        await expect(console.button("Remove bill.txt")).to_be_visible()
        await console.draft.press("Enter")
        await expect(console.answers).to_have_count(1)
        await expect(console.questions).to_contain_text("bill.txt")
        await expect(console.returned).to_have_count(0)
    [accepted] = of_type(await api.log(), "message.accepted")
    assert proxy.count(f'"message_id":"{accepted["message"]["id"]}"'.encode()) == 4, "Three were lost."
