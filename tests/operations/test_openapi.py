"""Schemathesis, driven by the server's own OpenAPI document."""

import asyncio
import sys

import pytest

from tests.support.servers import ENVIRONMENT

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Requests mostly name things that exist, so that successes are checked as well as refusals. None may wait for ever.
HOOKS = """
import schemathesis

KNOWN = {"thread": "t", "run": "job", "command": "c1", "agent": "echo", "name": "log"}

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.query, dict):
        case.query = {k: v for k, v in case.query.items() if k != "wait" and "sse" not in str(v)}
    if case.method.upper() != "DELETE" and len(str(case.path_parameters)) % 3:
        case.path_parameters = {k: KNOWN.get(k, v) for k, v in (case.path_parameters or {}).items()}
"""


@pytest.mark.timeout(300)
async def test_no_request_gets_a_500_or_an_answer_that_the_document_does_not_describe(processes):
    api = (await processes.serve("tests.support.agents:app", "--long-poll", 0.01)).api
    careful = await api.send("a", id="c1", agent="careful")
    await api.respond(careful, approved=True)
    await api.http.post("/v1/runs", json={"id": "job", "input": "a b"})
    (processes.folder / "hooks.py").write_text(HOOKS)

    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", "--checks", CHECKS),
        *("--phases", "fuzzing", "--max-examples", "20", "--seed", "1", "--suppress-health-check", "all"),
        cwd=processes.folder,
        env=ENVIRONMENT | {"SCHEMATHESIS_HOOKS": "hooks", "NO_COLOR": "1", "COLUMNS": "200"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    out, _ = await process.communicate()

    assert process.returncode == 0, out.decode()[-6000:]
