"""Browser tabs that run the JavaScript client, and what tests say to them."""

import asyncio
import subprocess

import pytest
from playwright.async_api import TimeoutError as PlaywrightTimeoutError

from tests.conftest import only_on
from tests.support.api import PATIENCE_SECONDS, until
from tests.support.servers import ROOT

IN_BROWSER = [only_on("sqlite"), pytest.mark.asyncio(loop_scope="session")]
INSECURE_HOST = "plain.test"
on_both_transports = pytest.mark.parametrize("transport", ["socket", "http"])
SEND = b'"type":"send"'
RECEIPT = b'"duplicate"'


def bundle(entry, *options):
    command = [ROOT / "node_modules/.bin/esbuild", ROOT / entry, "--bundle", "--log-level=error", *options]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Tab:
    def __init__(self, page, proxy, options):
        self.page = page
        self._proxy = proxy
        self._options = options

    async def js(self, code):
        """Runs statements, or evaluates an expression. Either may `await`."""
        return await self.page.evaluate(f"async () => {{ {code} }}" if ";" in code else f"async () => ({code})")

    async def until(self, condition):
        try:
            await self.page.wait_for_function(f"() => ({condition})", polling=10, timeout=PATIENCE_SECONDS * 1000)
        except PlaywrightTimeoutError:
            state = await self.js("JSON.stringify({connections, outcomes, view})")
            raise AssertionError(f"Never true: {condition}\n{state}") from None

    async def outcome(self, name):
        await self.until(f"{name!r} in outcomes")
        return await self.js(f"outcomes[{name!r}]")

    async def start(self):
        await self.js(f"start({self._options});")

    async def ready(self):
        await self.until("view.fresh && client.connection === 'online'")

    async def reload(self):
        """The page itself loads even in an outage, as it would from a cache."""
        if self._proxy.refusing:
            url = self.page.url
            await self.page.goto("about:blank")
            self._proxy.refusing = False
            await self.page.goto(url)
            self._proxy.refusing = True
            self._proxy.cut()
        else:
            await self.page.reload()
        await self.start()

    async def until_stored(self, count):
        await until(lambda: self.js(f"(await stored()).length === {count}"))

    async def let_time_pass_until(self, condition, step_seconds=2):
        """Needs `fake_clock`. As in a throttled tab, each timer fires at most once in a step."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not await self.js(condition):
                await self.page.clock.fast_forward(step_seconds * 1000)


class Tabs:
    """They share one profile, and reach the server through the proxy."""

    def __init__(self, browser, proxy, transport):
        self.errors = []
        self._browser = browser
        self._proxy = proxy
        self._transport = transport
        self._tabs = []
        self._own_profile = None

    async def open(self, options="", *, ready=True, host="127.0.0.1", fake_clock=False):
        if fake_clock:  # One cannot be taken out again, so it gets a profile of its own.
            self._browser = self._own_profile = await self._browser.browser.new_context()
            await self._browser.clock.install()
        idle = [page for page in self._browser.pages if all(page is not tab.page for tab in self._tabs)]
        page = idle[0] if idle else await self._browser.new_page()
        page.on("pageerror", self._note_error)
        await page.goto(f"http://{host}:{self._proxy.port}/page")
        if not self._tabs:  # An earlier test may have had this port.
            await page.evaluate("localStorage.clear(); void indexedDB.deleteDatabase(`threadline:${location.origin}`)")
        tab = Tab(page, self._proxy, f"{{transport: {self._transport!r}, {options}}}")
        self._tabs.append(tab)
        await tab.start()
        if ready:
            await tab.ready()
        return tab

    async def go_offline(self):
        self._proxy.refusing = True
        self._proxy.cut()
        for tab in self._open():
            await tab.until("client.connection === 'offline'")

    async def go_online(self):
        self._proxy.refusing = False
        for tab in self._open():
            await tab.js("dispatchEvent(new Event('online'))")

    async def close(self):
        if self._own_profile:
            await self._own_profile.close()
        for tab in self._open():
            await tab.page.goto("about:blank")
            tab.page.remove_listener("pageerror", self._note_error)

    def _note_error(self, error):
        self.errors.append(error.message)

    def _open(self):
        return [tab for tab in self._tabs if not tab.page.is_closed()]


def lose_acknowledgement(proxy):
    """The next command arrives. Its answer cuts every connection, and new ones are refused."""

    def cut_when(data):
        if RECEIPT in data:
            proxy.refusing, proxy.cut_when = True, lambda data: False
        return RECEIPT in data

    proxy.cut_when = cut_when


def lose_request(proxy, text):
    """The next request that holds `text` does not arrive. It cuts every connection, and new ones are refused."""

    def cut_when(data):
        if text in data:
            proxy.refusing, proxy.cut_request_when = True, lambda data: False
        return text in data

    proxy.cut_request_when = cut_when
