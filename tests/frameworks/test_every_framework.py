"""What holds through all three wrappers."""

import base64
import hashlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frameworks.script import OFFLINE, calls, effects, prompts
from tests.support.api import of_type, streamed_text, until
from tests.support.servers import serve
from threadline import agents
from threadline.core.decision import NO_RESULT
from threadline.testing import Harness

FRAMEWORKS = ["pydantic_ai", "langgraph", "openai_agents"]


@pytest.fixture(params=FRAMEWORKS)
def module(request):
    return f"tests.frameworks.{request.param}_app"


@pytest.fixture
def app(module):
    return importlib.import_module(module).app


@pytest.fixture
async def harness(app):
    async with Harness(app) as harness:
        yield harness


@pytest.fixture
async def api(app, sqlite_db):
    async with serve(app, sqlite_db) as api:
        yield api


async def test_text_reasoning_tools_and_usage_reach_the_answer(harness):
    run = await harness.send("look_up")

    assert (run.status, run.result, run.text) == ("completed", None, "Checking. Done: found 7")
    assert [part["type"] for part in run.parts] == ["reasoning", "text", "tool", "text"]
    assert (run.parts[0]["text"], run.parts[2]["arguments"], run.parts[2]["result"]) == (
        "Hmm.",
        {"order": "7"},
        "found 7",
    )
    assert [event["delta"] for event in of_type(run.events, "part.delta")][-2:] == ["Done: ", "found 7"]
    assert run.events[-1]["usage"]["input_tokens"] == 100
    assert run.events[-1]["usage"]["output_tokens"] > 0


async def test_the_next_turn_has_the_history_and_the_system_prompt(harness):
    await harness.send("look_up+search")
    await harness.send("look_up")

    assert prompts()[2] == [
        ["system", "Be brief."],
        ["user", "look_up+search"],
        ["text", "Checking. "],
        ["call", "look_up"],
        ["call", "search"],
        ["result", "found 7"],
        ["result", "searched"],
        ["text", "Done: found 7 / searched"],
        ["user", "look_up"],
    ]


async def test_attachments_reach_the_model(api):
    parts = []
    for media_type, data in [("text/plain", b"notes"), ("image/png", b"\x89PNG"), ("application/pdf", b"%PDF")]:
        sha256 = hashlib.sha256(data).hexdigest()
        await api.http.put(f"/v1/files/{sha256}", content=data)
        parts.append({"type": "file", "sha256": sha256, "media_type": media_type, "name": "a"})
    await api.finish((await api.command("send", parts=[*parts, {"type": "text", "text": "search"}]))["run_id"])
    await api.turn("search", agent="support")

    expected = [
        ["user", "The attached file a:\n\nnotes"],
        ["file", ["image/png", base64.b64encode(b"\x89PNG").decode()]],
        ["file", ["application/pdf", base64.b64encode(b"%PDF").decode()]],
    ]
    assert prompts()[0][1:4] == prompts()[-1][1:4] == expected


async def test_a_tool_can_reach_the_run(harness):
    harness.crash(after="whose")
    run = await harness.send("whose", context="mine")

    assert run.text == "Checking. Done: mine"
    assert [part["data"] for part in run.parts if part["type"] == "data"] == ["7"]


async def test_an_approval_sets_the_run_aside_and_nothing_is_repeated(harness):
    run = await harness.send("look_up refund")
    [request] = run.requests
    assert (request["kind"], request["name"], request["arguments"]) == ("approval", "refund", {"order": "7"})
    assert effects() == ["model", "look_up", "model"]

    run = await harness.approve(run)

    assert (run.attempt, run.text) == (2, "Checking. Checking. Done: found 7 / refunded")
    assert calls(run) == [("look_up", "completed"), ("refund", "completed")]
    assert effects() == ["model", "look_up", "model", "refund", "model"]
    assert run.events[-1]["usage"]["input_tokens"] == 150


async def test_a_denied_tool_does_not_run_and_the_model_is_told(harness):
    run = await harness.deny(await harness.send("refund"))

    assert (run.text, calls(run)) == (f"Checking. Done: {NO_RESULT['denied']}", [("refund", "denied")])
    assert effects() == ["model", "model"]


async def test_approvals_of_one_reply_are_asked_together_and_answered_apart(harness):
    run = await harness.send("refund+refund")
    assert len(run.requests) == 2

    run = await harness.approve(await harness.deny(run))

    assert run.text == f"Checking. Done: {NO_RESULT['denied']} / refunded"
    assert effects() == ["model", "refund", "model"]


async def test_a_stop_keeps_the_partial_answer_for_the_next_turn(api):
    run_id = await api.send("stall")
    await api.wait_for(run_id, "part.delta")
    await api.command("cancel", run_id=run_id)
    events = await api.turn("search", agent="support")

    assert (await api.status(run_id), events[-1]["status"]) == ("cancelled", "completed")
    assert await api.transcript() == ["stall", "Partial ", "search", "Checking. Done: searched"]
    assert prompts()[1][1:] == [["user", "stall"], ["text", "Partial "], ["user", "search"]]


@pytest.mark.parametrize(
    ("tool", "event", "ending"),
    [("charge", "step.started", "outcome_unknown"), ("refund", "run.waiting", "not_started")],
)
async def test_a_call_that_is_interrupted_has_a_result_in_the_next_turn(api, tool, event, ending, caplog):
    await api.wait_for(await api.send(tool), event, name=tool)
    events = await api.turn("search", agent="support", if_busy="interrupt")

    assert events[-1]["status"] == "completed"
    assert prompts()[1][-3:] == [["call", tool], ["result", NO_RESULT[ending]], ["user", "search"]]
    assert not caplog.records


async def test_only_a_repeatable_tool_is_called_again(harness):
    harness.crash(during="search")
    harness.crash(during="look_up")
    run = await harness.send("search look_up")

    assert calls(run) == [("search", "completed"), ("look_up", "outcome_unknown")]
    assert effects() == ["model", "search", "search", "model", "look_up", "model"]


async def test_kill_9_repeats_only_the_model_request_that_it_cut_short(processes, module):
    async def restart(server=None):
        if server:
            await server.stop()
        return await processes.serve(f"{module}:app", **OFFLINE)

    server = await restart()
    writing = await server.api.send("look_up stall", "writing")
    await server.api.wait_for(writing, "part.delta", delta="Partial ")
    acting = await server.api.send("search charge", "acting")
    await until(lambda: "charge" in effects())
    waiting = await server.api.send("refund", "waiting")
    await server.api.wait_for(waiting, "run.waiting")
    before = effects()
    assert before == ["model", "look_up", "model", "model", "search", "model", "charge", "model"]

    server = await restart(server)
    Path("open").touch()
    await server.api.respond(waiting, "waiting", approved=True)

    assert [streamed_text(await server.api.finish(run_id)) for run_id in (writing, acting, waiting)] == [
        "Hmm.Checking. Partial Done: found 7",
        f"Hmm.Checking. Hmm.Checking. Done: searched / {NO_RESULT['outcome_unknown']}",
        "Hmm.Checking. Done: refunded",
    ]
    assert sorted(effects()[len(before) :]) == ["model", "model", "model", "refund"]


def test_importing_the_wrappers_imports_no_framework():
    packages = {"pydantic_ai", "langgraph", "langchain_core", "agents"}
    code = f"import sys, threadline.agents; print({packages} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_missing_framework_is_reported_by_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name.removeprefix("openai_"), None)
    with pytest.raises(ImportError, match=f"`{name.replace('_', '-')}` extra"):
        getattr(agents, f"from_{name}")(object())


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_wrong_arguments_are_refused_at_once(name):
    with pytest.raises(TypeError, match=f"from_{name} takes"):
        getattr(agents, f"from_{name}")(object())
    with pytest.raises(TypeError, match="list of tools' names"):
        getattr(agents, f"from_{name}")(object(), repeatable="search")
