"""A draft that came back and is sent again: it arrives once, and whole."""

import pytest

from tests.js.tabs import IN_BROWSER, RECEIPT
from tests.support.api import of_type

pytestmark = IN_BROWSER


async def leave_in_doubt(tab, proxy, call):
    """The command arrives, and its reply cannot be read."""
    proxy.rewrite = lambda data: data.replace(RECEIPT, b"#" * len(RECEIPT))
    await tab.js(f"leave(); await null; track('doubt', {call});")
    assert await tab.outcome("doubt") == "malformed_reply"
    proxy.rewrite = lambda data: data
    return await tab.js("(window.draft = thread.view.returned[0]).id")


async def count_accepted(api):
    return len(of_type(await api.log(), "message.accepted"))


@pytest.mark.parametrize("reloads", [False, True])
async def test_a_draft_whose_message_has_appeared_since_does_not_go_twice(tab, proxy, api, reloads):
    draft_id = await leave_in_doubt(tab, proxy, "thread.send('pay')")
    await tab.js("watch();")
    await tab.until("view.messages.length && !view.returned.length")
    await tab.until_stored(0)
    if reloads:
        await tab.reload()
        await tab.ready()
    receipt = await tab.js(f"await thread.send('pay', {{replaces: {draft_id!r}}})")
    assert (receipt["command_id"], receipt["duplicate"], await count_accepted(api)) == (draft_id, True, 1)


@pytest.mark.parametrize(("text", "messages"), [("pay", 1), ("pay less", 2)])
async def test_a_double_click_sends_a_draft_once(tab, proxy, api, text, messages):
    await leave_in_doubt(tab, proxy, "thread.send('pay')")
    await tab.js(f"await Promise.all([1, 2].map(() => thread.send({text!r}, {{replaces: draft.id}})))")
    assert await count_accepted(api) == messages


@pytest.mark.parametrize("call", ["editQueued(view.queue[0].run_id, 'new')", "rewrite(view.messages[0].id, 'new')"])
async def test_an_edit_in_doubt_goes_again_as_the_same_edit(tab, proxy, call):
    await tab.js("await thread.send('first'); await thread.send('second');")
    await tab.until("view.queue.length")
    draft_id = await leave_in_doubt(tab, proxy, f"thread.{call}")
    receipt = await tab.js("await thread.send('new', {replaces: draft.id})")
    assert (receipt["command_id"], receipt["duplicate"]) == (draft_id, True)


async def test_a_refused_edit_keeps_its_attachments_when_it_is_sent_as_a_message(tab):
    await tab.js("await thread.send('first', {files: [image()]})")
    await tab.until("view.messages.length")
    await tab.js("track('edit', thread.editQueued(view.messages[0].id, 'late'))")
    assert await tab.outcome("edit") == "already_started"
    await tab.js("await thread.send('later', {files: [new File(['woof'], 'dog.txt')], replaces: view.returned[0].id})")
    await tab.until("view.queue.length")
    parts = await tab.js("view.queue[0].message.parts.map((part) => part.text ?? part.name)")
    assert parts == ["later", "cat.png", "dog.txt"]


async def test_a_command_id_belongs_to_its_thread(tab):
    await tab.js("track('send', thread.send('kept', {id: 'c1', agent: 'nobody'}))")
    assert await tab.outcome("send") == "unknown_agent"
    await tab.js("await Promise.all(['u', 'v'].map((id) => client.thread(id).send(id, {id: 'c1'})))")
    await tab.until_stored(1)
    await tab.reload()
    await tab.until("view.returned[0]?.text === 'kept'")
