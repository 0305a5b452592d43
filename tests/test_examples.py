"""The examples, and the test that the manual shows."""

import json

from examples import support_agent, workflow
from tests.support.endpoint import Endpoint, chunk
from tests.support.servers import ROOT, serve_asgi
from threadline.testing import Harness


def calls(name):
    function = {"name": name, "arguments": json.dumps({"order": "1001"})}
    return chunk(
        "tool_calls", role="assistant", tool_calls=[{"index": 0, "id": name, "type": "function", "function": function}]
    )


async def test_the_support_agent_refunds_after_approval_and_asks_the_model_nothing_twice(monkeypatch):
    endpoint = Endpoint()
    replies = [calls("find_order"), calls("refund"), chunk("stop", content="Refunded."), chunk("stop", content="Bye.")]
    endpoint.scripts = [[{"object": "chat.completion.chunk", **reply}] for reply in replies]
    async with serve_asgi(endpoint) as url, Harness(support_agent.app) as harness:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        harness.crash(after="refund")
        run = await harness.approve(await harness.send("Please refund order 1001"))
        assert (run.text, run.parts[1]["result"]["amount"], len(endpoint.requests)) == ("Refunded.", 40, 3)
        await harness.send("Thanks")

    prompt = endpoint.requests[3]["messages"]
    assert [entry["role"] for entry in prompt] == ["system", "user", "assistant", "tool", "tool", "assistant", "user"]
    assert [call["id"] for call in prompt[2]["tool_calls"]] == [entry["tool_call_id"] for entry in prompt[3:5]]


async def test_the_workflow_survives_crashes_and_reports_once():
    async with Harness(workflow.app) as harness:
        harness.crash(after="count_functions")
        harness.crash(during="post_report")
        chat = await harness.answer(await harness.send("json, csv"), "yes")
        [job] = [event["child_run_id"] for event in chat.events if event["type"] == "run.spawned"]
        audit = await harness.wait(job)
        await harness.send("csv")
        snapshot = await harness._engine.reads.snapshot("test", None, 50)

    assert (list(audit.result), min(audit.result.values()) > 5) == (["json", "csv"], True)
    assert sum("`json` defines" in message.text for message in snapshot.messages) == 1


async def test_the_manuals_test_passes():
    namespace = {}
    exec((ROOT / "docs/testing.md").read_text().split("```python\n")[1].split("```")[0], namespace)
    await namespace["test_a_crash_never_refunds_twice"]()
    assert namespace["refunds"] == ["1001"]
