"""Every run ends exactly once, whatever dies."""

import resource
import signal

import pytest

from tests.support.api import of_type, problem, streamed_text, until
from tests.support.servers import ROOT, run_cli

AGENTS = "tests.support.agents:app"


async def test_after_kill_9_a_reader_resumes_and_ends_up_with_the_answer_once(processes, db):
    server = await processes.serve(AGENTS, "--db", db, "--lease", 0.5)
    run = await server.api.send("Hi", agent="gated")
    queued = await server.api.send("queued")
    async with server.api.follow(f"/v1/runs/{run}/events") as before:
        await before.until("part.delta")
    await server.stop()

    (processes.folder / "open").touch()
    server = await processes.serve(AGENTS, "--db", db, "--lease", 0.5)
    async with server.api.follow(f"/v1/runs/{run}/events", offset=before.last_id) as after:
        events = before.events + await after.to_end()

    assert [event["run_seq"] for event in events] == list(range(1, len(events) + 1))
    [resumed] = of_type(events, "run.resumed")
    assert (resumed["attempt"], resumed["reason"], streamed_text(events)) == (2, "crash", "before after")
    await server.api.finish(queued)
    assert await server.api.transcript() == ["Hi", "before after", "queued", "queued "]


async def test_an_agent_set_to_fail_on_a_crash_does_so_and_keeps_its_text(processes, db):
    server = await processes.serve(AGENTS, "--db", db, "--lease", 0.5)
    run = await server.api.send("Hi", agent="fragile")
    await server.api.wait_for(run, "part.delta")
    await server.stop()

    server = await processes.serve(AGENTS, "--db", db, "--lease", 0.5)

    assert (await server.api.finish(run))[-1]["error"]["code"] == "worker_lost"
    assert await server.api.transcript() == ["Hi", "before "]


async def test_a_tool_that_acted_before_kill_9_is_not_repeated_and_nor_is_a_recorded_step(processes, db):
    server = await processes.serve(AGENTS, "--db", db, "--lease", 0.5)
    run = await server.api.send("Hi", agent="shop")
    await until(lambda: "charged 7" in processes.effects())
    await server.stop()

    server = await processes.serve(AGENTS, "--db", db, "--lease", 0.5)
    events = await server.api.finish(run)

    assert processes.effects()[:-1] == ["looked up", "charged 7"]
    assert (streamed_text(events), of_type(events, "parts.retracted")) == ("hello found unsure", [])
    assert [event["status"] for event in of_type(events, "part.ended") if "status" in event] == ["outcome_unknown"]


async def test_an_approval_outlasts_kill_9_and_a_deploy_that_changes_a_comment(processes, db):
    source = (ROOT / "tests/support/agents.py").read_text()
    (processes.folder / "deployed.py").write_text(source)
    server = await processes.serve("deployed:app", "--db", db)
    run = await server.api.send("Hi", agent="careful")
    await server.api.wait_for(run, "run.waiting")
    await server.stop()

    changed = source.replace("async def careful(run):\n", "async def careful(run):\n    # A new comment.\n")
    assert changed != source
    (processes.folder / "deployed.py").write_text(changed)
    server = await processes.serve("deployed:app", "--db", db)
    [request] = (await server.api.snapshot())["requests"]
    await server.api.command("respond", request_id=request["request_id"], approved=True)

    assert streamed_text(await server.api.finish(run)) == "found done"
    assert processes.effects() == ["looked up", "refunded"]


async def test_sigterm_releases_readers_lets_the_tool_finish_and_begins_no_other_step(processes, db):
    old = await processes.serve(AGENTS, "--db", db, "--lease", 600)
    run = await old.api.send("Hi", agent="shop")
    async with old.api.follow(f"/v1/runs/{run}/events") as follower:
        await until(lambda: "charged 7" in processes.effects())
        old.send(signal.SIGTERM)
        await follower.to_end()
    (processes.folder / "open").touch()
    assert await old.process.wait() == 0

    new = await processes.serve(AGENTS, "--db", db, "--lease", 600)
    events = await new.api.finish(run)

    assert (streamed_text(events), of_type(events, "run.resumed")[0]["reason"]) == ("hello found paid", "drain")
    assert processes.effects() == ["looked up", "charged 7", f"ended in {new.process.pid}"]


async def test_a_drain_gives_up_on_a_step_after_its_time(processes, db):
    old = await processes.serve(AGENTS, "--db", db, "--lease", 600, "--drain", 0.1)
    run = await old.api.send("Hi", agent="shop")
    await until(lambda: "charged 7" in processes.effects())
    assert await old.stop(signal.SIGTERM) == 0

    new = await processes.serve(AGENTS, "--db", db)
    assert streamed_text(await new.api.finish(run)) == "hello found unsure"


async def test_a_run_that_kills_its_process_does_not_do_so_for_ever(processes):
    server = await processes.serve(AGENTS, "--no-worker")
    run = await server.api.send("Hi", agent="fatal")
    await server.stop()
    for _ in range(5):
        assert (await run_cli("serve", AGENTS, "--port", 0, cwd=processes.folder))[0] == 1

    server = await processes.serve(AGENTS)
    assert (await server.api.finish(run))[-1]["error"]["code"] == "too_many_attempts"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Only Linux can set another process's limits.")
async def test_a_full_disk_refuses_commands_loses_nothing_and_recovers_by_itself(processes):
    server = await processes.serve(AGENTS)
    api = server.api
    run = await api.send("Hi", agent="gated")
    await api.wait_for(run, "part.delta")
    before = await api.log()
    full = (processes.folder / "threadline.db-wal").stat().st_size
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (full, resource.RLIM_INFINITY))
    (processes.folder / "open").touch()

    refused = await api.post("send", id="again", text="queued")
    assert (problem(refused), refused.json()["retryable"]) == ((503, "storage_unavailable"), True)
    await until(lambda: "Waiting for the database" in server.log)
    assert await api.log() == before

    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    await api.turn("queued", id="again")
    assert await api.transcript() == ["Hi", "before after", "queued", "queued "]
    assert not of_type(await api.log(), "run.resumed")
