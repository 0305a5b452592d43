import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.console.page import expect, open_console
from tests.support.api import problem
from tests.support.servers import serve_asgi
from threadline import App


@pytest.fixture
def users():
    return {"Bearer ann-1": "ann", "Bearer ann-2": "ann", "Bearer bob": "bob"}


@pytest.fixture
def app(stage, users):
    app = App(authenticate=lambda request: users.get(request.headers.get("authorization")))
    app.agent(stage.puppet)
    return app


async def sign_in(console, token):
    await console.page.get_by_label("Token").fill(token)
    await console.press("Sign in")


async def test_a_token_is_asked_for_kept_replaced_and_forgotten(browser, api, stage, users):
    assert problem(await api.http.post("/console/markdown", json=["x"])) == (401, "unauthenticated")
    async with open_console(browser, f"{api.url}/#t") as console:
        page, form = console.page, console.page.get_by_role("dialog", name="Sign in")
        await sign_in(console, "wrong")
        await expect(form.get_by_role("alert")).to_contain_text("refused")
        await sign_in(console, "ann-1")
        await expect(form).to_be_hidden()
        await console.send("Ann's secret")
        puppet = await stage.next()
        assert puppet.run.user == "ann"
        await page.reload()
        await console.shows("Ann's secret", "")

        del users["Bearer ann-1"]
        await puppet.say("*Hello*")  # The socket is still open. It is the request to render this that gets the 401.
        await sign_in(console, "ann-2")
        await expect(console.answers.locator("em")).to_have_text("Hello")

        await console.switch_on("Drop the connection")
        await console.send("Ann's unsent message")
        await console.draft.fill("Ann's draft")
        async with page.expect_navigation():
            await console.press("Sign out")
        await expect(form).to_be_visible()
        assert await page.evaluate("sessionStorage.length") == 0
        await sign_in(console, "bob")
        await expect(form).to_be_hidden()
        await page.goto(f"{api.url}/#t")
        await expect(console.draft).to_be_empty()
        await console.send("Bob's try")  # Anything left in the outbox would come back ahead of it.
        await expect(console.returned.last).to_contain_text("Bob's try")
        await expect(page.locator("body")).not_to_contain_text("Ann's")


async def test_it_works_under_a_prefix(browser, app, api, stage):
    host = Starlette(routes=[Mount("/agents", app)])
    async with serve_asgi(host) as url, open_console(browser, f"{url}/agents") as console:
        async with console.page.expect_websocket(lambda socket: socket.url.endswith("/agents/v1/socket")):
            await sign_in(console, "bob")
        await expect(console.connection).to_have_text("Online")
        await console.send("Hi")
        await (await stage.next()).say("*Hello*")
        await expect(console.answers.locator("em")).to_have_text("Hello")
        assert console.page.url.startswith(f"{url}/agents/#")
