"""Every run ends exactly once, whatever dies."""

from tests.support.api import of_type, streamed_text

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
