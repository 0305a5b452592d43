"""examples/use-chat, served by Vite to Chromium."""

import re

from playwright.async_api import expect

from tests.support.servers import free_port


async def test_the_page_survives_a_reload_in_the_middle_of_an_answer(api, stage, node, browser):
    arguments = ("examples/use-chat", "--host", "127.0.0.1", "--port", free_port())
    vite = await node.start("node_modules/vite/bin/vite.js", *arguments, THREADLINE_URL=api.url)
    while not (url := re.search(rb"http://\S+", line := await vite.stdout.readline())):
        assert line, await vite.stderr.read()
    page = await browser.new_page()
    await page.goto(f"{url[0].decode()}?agent=puppet")
    await page.get_by_label("Message").fill("Hi")
    await page.keyboard.press("Enter")
    puppet = await stage.next("Hi")
    await puppet.say("one ")
    await expect(page.locator("p")).to_have_text(["user: Hi", "assistant: one"], timeout=30_000)

    await page.reload()
    await expect(page.locator("p")).to_have_count(2, timeout=30_000)
    await puppet.say("two")

    await expect(page.locator("p")).to_have_text(["user: Hi", "assistant: one two"], timeout=30_000)
    await expect(page.get_by_role("alert")).to_have_count(0)
