"""Tools that run in the browser."""

import pytest

from tests.js.tabs import IN_BROWSER, lose_request, on_both_transports
from tests.support.api import of_type, until
from threadline import App, ToolFailed

pytestmark = IN_BROWSER

# The count is in localStorage, so that it spans tabs and reloads.
TOOLS = """tools: {
    count: ({by}) => (localStorage.calls = Number(localStorage.calls ?? 0) + by),
    slow: (_, {signal}) => new Promise((resolve) => Object.assign(window, {finish: resolve, signal})),
    broken: () => { throw new Error('No camera') },
    nothing: () => {},
    launch: async () => background((await client.startRun({id: 'job', agent: 'job'})).id),
}"""


@pytest.fixture
def app():
    app = App()

    @app.agent
    async def caller(run):
        try:
            return [await run.call_client(name, {"by": 1}) for name in run.input.text.split()]
        except ToolFailed as failure:
            return failure.message

    @app.agent
    async def job(run):
        pass

    return app


async def result_of(api, run_id):
    return (await api.finish(run_id))[-1].get("result")


@on_both_transports
async def test_a_report_that_was_lost_is_sent_after_a_reload_and_the_tool_is_not_run_again(tabs, proxy, api):
    tab = await tabs.open(TOOLS)
    lose_request(proxy, b'"respond"')
    run_id = await api.send("count")
    await tab.until("client.connection === 'offline'")
    await tab.reload()
    await tabs.go_online()
    assert await result_of(api, run_id) == [1]
    assert await tab.js("localStorage.calls") == "1"


async def test_two_tabs_run_each_call_once(tabs, api):
    tools = "tools: {count: () => (window.calls = (window.calls ?? 0) + 1)}"
    both = [await tabs.open(tools), await tabs.open(tools)]
    assert len(await result_of(api, await api.send("count " * 5))) == 5
    assert sum([await tab.js("window.calls ?? 0") for tab in both]) == 5


async def test_a_slow_tool_renews_its_claim_and_is_told_of_a_stop(tabs, api):
    tab = await tabs.open(TOOLS, fake_clock=True)
    run_id = await api.send("slow")
    await tab.until("window.finish")
    await tab.js("leave()")
    await tab.page.clock.fast_forward("01:00")

    async def is_renewed():
        return len(of_type(await api.log(), "request.claimed")) == 2

    await until(is_renewed)
    await api.command("cancel", run_id=run_id)
    await tab.until("signal.aborted")


async def test_a_tool_may_fail_return_nothing_or_go_on_in_the_background(tabs, api):
    await tabs.open(TOOLS)
    assert await result_of(api, await api.send("nothing launch")) == [None, {"status": "background", "run_id": "job"}]
    assert "No camera" in await result_of(api, await api.send("broken"))
