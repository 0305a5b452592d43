"""After the last fault: waiting for quiet, and reading back all that is there, over plain HTTP."""

import asyncio
import re

from tests.campaign.history import Violation, answer_of, runs_in
from tests.support.api import of_type
from tests.support.servers import run_cli

_LOOK_SECONDS = 0.05


async def come_to_rest(api, users, history):
    """A child that is still to be started shows in no list of runs, but does in its parent's log."""
    while True:
        await asyncio.gather(*(user.unblock() for user in users))
        if not await _live_runs(api):
            await read_logs(api, {user.thread.id for user in users}, history)
            runs = runs_in(history.logs)
            let_go = {e["child_run_id"] for run in runs.values() for e in run.all("run.spawned", background=True)}
            if let_go <= runs.keys() and all(run.ending for run in runs.values()):
                break
        await asyncio.sleep(_LOOK_SECONDS)
    for user in users:
        tail = len(history.logs[user.thread.id])
        while min(len(user.events), user.thread.view.seq) < tail or user.thread.view.pending:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        await user.look()
        await asyncio.gather(*user.run_watchers)


async def _live_runs(api):
    pages = [await api.get("/v1/runs", status=status) for status in ("queued", "running", "waiting")]
    return [run for page in pages for run in page["runs"]]


async def read_logs(api, thread_ids, history):
    for thread_id in thread_ids:
        # A child that was cancelled before it began has no log.
        if (await api.http.head(f"/v1/threads/{thread_id}/events")).status_code != 404:
            log = history.logs[thread_id] = await api.log(thread_id)
            await read_logs(api, [event["child_thread_id"] for event in of_type(log, "run.spawned")], history)


async def read_streams(api, history):
    for log in history.logs.values():
        for event in of_type(log, "stream.opened"):
            response = await api.http.get(f"/v1/runs/{event['run_id']}/streams/{event['name']}")
            history.streams[event["run_id"]] = response.json(), "stream-closed" in response.headers


async def ask_again(api, history):
    """Sends every command that was ever answered once more. No log may grow."""

    async def on_thread(thread_id, command_ids):
        for command_id in command_ids:
            command = history.commands[thread_id, command_id]
            response = await api.http.post(f"/v1/threads/{thread_id}/commands", json=command)
            history.answers.append(answer_of(thread_id, command_id, response.json()))
        if len(await api.log(thread_id)) > len(history.logs[thread_id]):
            history.mishaps.append(Violation("P1", "Commands that were sent again added to the log.", thread_id))

    answered = {}
    for answer in history.answers:
        answered.setdefault(answer.thread_id, {})[answer.command_id] = None
    await asyncio.gather(*(on_thread(*item) for item in answered.items()))


async def verify(db, history):
    code, out, err = await run_cli("verify", "--db", db)
    if code:
        history.mishaps.append(Violation("verify", (out + err)[-2000:]))


def read_process_logs(folder, history):
    """No fault should surprise a process into logging an error."""
    for path in sorted(folder.glob("process-*.log")):
        if found := re.search(r"^.*( ERROR |Traceback)(?s:.*)", path.read_text(), re.MULTILINE):
            history.mishaps.append(Violation("process", f"{path.name} has an error:\n{found[0][:4000]}"))
