import pytest

from tests.console.page import expect, open_console
from threadline.agents import _demo as demo


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


@pytest.fixture
def quick_demo(monkeypatch):
    monkeypatch.setattr(demo, "_WORD_SECONDS", 0)
    monkeypatch.setattr(demo, "_WORK_SECONDS", 0)
    return demo.declare_demo


@pytest.fixture
async def console(proxy, browser):
    """Open on the thread `t`, which `api` addresses by default."""
    async with open_console(browser, f"{proxy.url}/#t") as console:
        await expect(console.page.get_by_label("Agent", exact=True)).to_be_visible()
        yield console
