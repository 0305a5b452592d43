"""The machine's own Chromium, driven by Playwright."""

import contextlib
import os
import shutil

from playwright.async_api import async_playwright

from tests.support.postgres import Missing

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def find_chromium():
    if path := os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome"):
        return path
    raise Missing("These tests need Chromium: `apt-get install chromium`, or set CHROMIUM to its path.")


@contextlib.asynccontextmanager
async def launch(path, *options):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=[*_QUIET, *options])
        try:
            yield browser
        finally:
            await browser.close()
