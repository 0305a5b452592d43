from tests.js.tabs import IN_BROWSER, bundle

pytestmark = IN_BROWSER


async def test_components_share_a_reader_follow_their_thread_and_release_it(tab, proxy, api):
    await tab.page.add_script_tag(content=bundle("tests/js/chat.js"))
    await tab.js("mount('a')")
    await tab.js("await client.thread('a').send('hi', {agent: 'echo'})")
    await tab.until("document.body.textContent === 'hi,hi ;hi,hi ;'")
    assert proxy.count(b"/v1/threads/a/events") == 1

    await api.turn("other", "b")
    await tab.js("mount('b')")
    await tab.until("document.body.textContent === 'other,other ;other,other ;' && !client.thread('a').view.fresh")
