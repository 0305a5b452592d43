"""The Durable Streams project's own suite and client, unmodified."""

import json

import pytest


@pytest.mark.timeout(300)
async def test_the_published_suite_passes(processes, db, node):
    server = await processes.serve("--db", db, "--long-poll", 0.5, "--cors-origin", "*")
    report = processes.folder / "report.json"
    await node.run(
        *("node_modules/vitest/vitest.mjs", "run", "--dir=tests/conformance", "--testTimeout=30000"),
        *("--reporter=default", "--reporter=json", f"--outputFile={report}"),
        SERVER_URL=server.api.url,
    )
    counts = json.loads(report.read_text())
    assert (counts["numPassedTests"], counts["numPendingTests"]) == (332, 6)  # The six are for subscriptions.


@pytest.mark.parametrize("mode", ["sse", "long-poll"])
async def test_the_stock_client_reads_a_live_run_to_its_end(api, stage, node, mode):
    run = await api.send("go")
    puppet = await stage.next()
    reader = await node.start("tests/conformance/read.js", f"{api.url}/v1/runs/{run}/events", mode)
    first = await reader.stdout.readline()
    for word in ("one ", "two"):
        await puppet.say(word)
        await api.wait_for(run, "part.delta", delta=word)
    puppet.finish()

    rest, errors = await reader.communicate()

    assert (reader.returncode, errors) == (0, b"")
    assert [json.loads(line) for line in (first + rest).splitlines()] == await api.finish(run)
