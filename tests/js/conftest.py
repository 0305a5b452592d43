"""These tests share one event loop, and so one Chromium: starting it costs more than most of them do."""

import pytest
import pytest_asyncio
from starlette.responses import HTMLResponse

from tests.conftest import needing_binaries
from tests.js.tabs import INSECURE_HOST, Tabs, bundle
from tests.support.browser import find_chromium, launch
from tests.support.node import find_node
from tests.support.proxy import Proxy
from tests.support.servers import serve, serve_asgi

fixture = pytest_asyncio.fixture(loop_scope="session")


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def chromium():
    with needing_binaries():
        path = find_chromium()
    async with launch(path, f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1") as browser:
        yield browser


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browser(chromium):
    """Tests take turns with its pages, which are slow to make. Each test has an origin, and so storage, of its own."""
    return await chromium.new_context()


@pytest.fixture(scope="session")
def page_html():
    with needing_binaries():
        find_node()
    return f'<!doctype html><link rel="icon" href="data:,"><script>{bundle("tests/js/page.js")}</script>'


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def transport():
    return "socket"


@fixture
async def api(app, db, settings):
    async with serve(app, db, **settings) as api:
        yield api


@fixture
async def proxy(app, api, page_html):
    """In front of the test page, and of `proxy.behind`, which a test may replace to wrap the app."""

    async def site(scope, receive, send):
        await (HTMLResponse(page_html) if scope["path"] == "/page" else proxy.behind)(scope, receive, send)

    async with serve_asgi(site) as url, Proxy(int(url.rpartition(":")[2])) as proxy:
        proxy.behind = app
        yield proxy


@fixture
async def tabs(proxy, browser, transport):
    tabs = Tabs(browser, proxy, transport)
    yield tabs
    await tabs.close()
    assert tabs.errors == []


@fixture
async def tab(tabs):
    return await tabs.open()
