"""Branches, listing, updating, deleting and owning threads."""

import pytest

from tests.support.api import Api, problem, text_of
from tests.support.database import query
from tests.support.servers import serve
from tests.support.stage import echo
from threadline import App


async def message_ids(api):
    return [message["id"] for message in (await api.snapshot())["messages"]]


async def test_regenerate_answers_again_and_keeps_the_old_branch(api):
    await api.turn("one", context={"tone": "dry"})
    await api.turn("two")
    question, answer, *_ = old = await message_ids(api)

    receipt = await api.command("regenerate", message_id=answer)
    await api.finish(receipt["run_id"])

    messages = (await api.snapshot())["messages"]
    assert [message["id"] for message in messages] == [question, messages[1]["id"]]
    assert messages[1]["siblings"] == [answer, messages[1]["id"]]
    run = await api.get(f"/v1/runs/{receipt['run_id']}")
    assert (run["agent"], run["context"]) == ("echo", {"tone": "dry"})
    await api.command("switch_branch", message_id=answer)
    assert await message_ids(api) == old


async def test_a_rewritten_message_starts_a_branch_whose_history_omits_the_old(api, stage):
    for text in ("one", "two", "three"):
        await api.turn(text)
    second = (await message_ids(api))[2]

    await api.command("rewrite_message", message_id=second, text="deux", agent="puppet")

    history = await (await stage.next("deux")).do(lambda run: run.history())
    assert [message.text for message in history] == ["one", "one ", "deux"]


async def test_regenerating_the_answer_in_progress_interrupts_it(api):
    first = await api.send("one")
    answer = (await message_ids(api))[1]
    assert problem(await api.post("regenerate", message_id=answer, if_busy="reject")) == (409, "thread_busy")
    assert problem(await api.post("switch_branch", message_id=answer)) == (409, "thread_busy")

    await api.command("regenerate", message_id=answer)

    assert (await api.status(first), await api.transcript()) == ("interrupted", ["one", ""])


async def test_branch_commands_refuse_a_message_that_does_not_fit(api):
    await api.turn("one")
    answer = (await message_ids(api))[1]
    assert problem(await api.post("regenerate", message_id="nope")) == (404, "message_not_found")
    assert problem(await api.post("rewrite_message", message_id=answer, text="x")) == (400, "invalid_command")


async def test_older_turns_are_paged(api):
    for number in range(5):
        await api.turn(f"m{number}")
    page = await api.snapshot(limit=3)
    messages = page["messages"]
    while page["has_more"]:
        page = await api.get("/v1/threads/t/messages", before=messages[0]["id"], limit=3)
        messages = page["messages"] + messages

    assert [text_of(message) for message in messages] == await api.transcript()
    assert len(messages) == 10


async def test_threads_are_listed_by_their_last_activity_in_pages(api):
    for thread in ("z", "a", "m", "z"):
        await api.turn(f"about {thread}", thread)
    await api.command("update_thread", "a", title="Named", metadata={"pinned": True})
    await api.command("update_thread", "a", title="Renamed")

    first = await api.get("/v1/threads", limit=2)
    second = await api.get("/v1/threads", limit=2, cursor=first["next_cursor"])

    listed = [(thread["id"], thread["title"], thread["preview"]) for thread in first["threads"] + second["threads"]]
    assert listed == [("z", None, "about z"), ("m", None, "about m"), ("a", "Renamed", "about a")]
    assert second["next_cursor"] is None
    assert (await api.snapshot("a"))["metadata"] == {"pinned": True}


async def test_delete_ends_the_runs_tells_readers_and_leaves_only_a_tombstone(api, stage):
    run = await api.send("a secret", id="c")
    await api.send("another secret")
    puppet = await stage.next()
    await puppet.say("secret answer")

    async with api.follow("/v1/threads/t/events") as thread, api.follow(f"/v1/runs/{run}/events") as one_run:
        await thread.until("part.delta")
        assert (await api.http.delete("/v1/threads/t")).status_code == 204
        assert [e["type"] for e in (await thread.to_end())[-3:]] == ["run.finished", "run.finished", "thread.deleted"]
        assert thread.control["streamClosed"]
        assert (await one_run.to_end())[-1]["status"] == "cancelled"

    await puppet.stopped.wait()
    assert problem(await api.post("send", id="c", text="a secret")) == (410, "thread_deleted")
    for path in ("/v1/threads/t", "/v1/threads/t/events"):
        assert problem(await api.http.get(path)) == (410, "thread_deleted")
    assert (await api.http.delete("/v1/threads/t")).status_code == 204
    assert ((await api.get("/v1/threads"))["threads"], (await api.get("/v1/runs"))["runs"]) == ([], [])
    for table in ("blocks", "threads", "receipts", "runs", "messages"):
        assert "secret" not in repr(await query(api, f"SELECT * FROM {table}"))


@pytest.fixture
async def users(db):
    app = App(authenticate=lambda request: request.headers.get("user"))
    app.agent(echo)
    async with serve(app, db) as nobody, Api(nobody.url, user="owner") as owner, Api(nobody.url, user="other") as other:
        yield nobody, owner, other


async def test_a_thread_does_not_exist_for_anyone_but_its_owner(users):
    nobody, owner, other = users
    run = (await owner.turn("mine", id="c"))[0]["run_id"]

    paths = ["", "/events", "/messages", "/commands/c"]
    for path in [f"/v1/threads/t{path}" for path in paths] + [f"/v1/runs/{run}", f"/v1/runs/{run}/events"]:
        assert (await owner.http.get(path)).status_code == 200
        assert (await other.http.get(path)).status_code == 404
        assert problem(await nobody.http.get(path)) == (401, "unauthenticated")
    assert problem(await other.post("send", id="c", text="mine", agent="echo")) == (404, "thread_not_found")
    assert problem(await other.http.delete("/v1/threads/t")) == (404, "thread_not_found")
    assert problem(await other.http.get("/v1/runs?thread_id=t")) == (404, "thread_not_found")
    assert ((await other.get("/v1/threads"))["threads"], (await other.get("/v1/runs"))["runs"]) == ([], [])
    assert (await owner.get(f"/v1/runs/{run}"))["user"] == "owner"
