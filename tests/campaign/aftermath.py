"""After the last fault: waiting for quiet, and reading back all that is there, over plain HTTP."""

import asyncio
import itertools
import re

from tests.campaign.history import Violation, answer_of, digest, read_effects, runs_in
from tests.support.api import of_type
from tests.support.servers import run_cli

_LOOK_SECONDS = 0.05
_AT_ONCE = 8


async def come_to_rest(api, cast, folder, history, patience_seconds):
    """Reading takes as long as the history is, so it is not counted against the patience."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(patience_seconds) as patience:
        await cast.stop_work()
        for schedule in await _listed(api, "schedules"):  # A put that was held up may have followed its deletion.
            await api.http.delete(f"/v1/schedules/{schedule['id']}")
        for thread_id in history.doomed if history.exposed else ():  # A deletion may have been lost.
            await api.http.delete(f"/v1/threads/{thread_id}")
        is_quiet = False
        while not is_quiet:
            await asyncio.sleep(_LOOK_SECONDS)
            await asyncio.gather(*(user.unblock() for user in cast.users))
            if not await _live_runs(api):
                seconds_left = patience.when() - loop.time()
                patience.reschedule(None)
                is_quiet = await _is_all_told(api, cast.thread_ids, folder, history)
                patience.reschedule(loop.time() + seconds_left - _LOOK_SECONDS)
        await asyncio.gather(*(user.catch_up(history.logs[user.seat.thread_id]) for user in cast.users))


async def _is_all_told(api, thread_ids, folder, history):
    """A run that is yet to start is in no list. A child shows in its parent's log, and a tick by its effect."""
    effect_count = len(read_effects(folder))
    await read_logs(api, thread_ids, history)
    runs = runs_in(history.logs)
    let_go = {event["child_run_id"] for run in runs.values() for event in run.all("run.spawned", background=True)}
    return (
        let_go <= runs.keys() and all(run.ending for run in runs.values()) and len(read_effects(folder)) == effect_count
    )


async def _live_runs(api):
    pages = [await api.get("/v1/runs", status=status) for status in ("queued", "running", "waiting")]
    return [run for page in pages for run in page["runs"]]


async def _listed(api, name, **query):
    items, cursor = [], {}
    while True:
        page = await api.get(f"/v1/{name}", limit=500, **query, **cursor)
        items += page[name]
        if page["next_cursor"] is None:
            return items
        cursor = {"cursor": page["next_cursor"]}


async def read_logs(api, thread_ids, history):
    """Those of the threads, of schedules and later starts, and of all their children."""

    async def read(thread_id):
        log = history.logs.get(thread_id)
        if thread_id.startswith("run:") and log and log[-1]["type"] == "run.finished":
            return  # Only a run that is at work could retry it.
        # A child that was cancelled before it began has no log.
        if (await api.http.head(f"/v1/threads/{thread_id}/events")).status_code != 404:
            history.logs[thread_id] = await api.log(thread_id)

    history.logs |= {thread_id: [] for thread_id in thread_ids}  # A broken server may have lost one altogether.
    await _for_each({*thread_ids, *(run["thread_id"] for run in await _listed(api, "runs", agent="timely"))}, read)
    spawned = [event for thread_id in thread_ids for event in of_type(history.logs[thread_id], "run.spawned")]
    await _for_each({event["child_thread_id"] for event in spawned}, read)


async def read_streams(api, history):
    async def read(event):
        response = await api.http.get(f"/v1/runs/{event['run_id']}/streams/{event['name']}")
        history.streams[event["run_id"]] = response.json(), "stream-closed" in response.headers

    await _for_each([event for log in history.logs.values() for event in of_type(log, "stream.opened")], read)


async def download_attachments(api, history):
    async def download(name):
        response = await api.http.get(f"/v1/files/{name}")
        history.downloads[name] = digest(response.content) if response.status_code == 200 else None

    await _for_each({name for names in history.attached.values() for name in names}, download)


async def look_for_remains(api, history):
    """Asks for a deleted thread by every path that had led to it, and looks for it in the lists."""
    paths = {(thread_id, f"/v1/files/{name}") for thread_id, name in history.doomed.items()}
    for thread_id, tail in itertools.product(history.doomed, ("", "/events", "/commands/first")):
        paths.add((thread_id, f"/v1/threads/{thread_id}{tail}"))
    runs = {(effect.detail, effect.run_id) for effect in history.effects if effect.name == "beat"}
    runs |= {
        (each.thread_id, each.content.get("run_id")) for each in history.answers if each.thread_id in history.doomed
    }
    for (thread_id, run_id), tail in itertools.product(runs, ("", "/events")):
        if run_id:
            paths.add((thread_id, f"/v1/runs/{run_id}{tail}"))

    async def ask(place):
        history.remains.append((*place, (await api.http.get(place[1])).status_code))

    await _for_each(paths, ask)
    listed = [each["id"] for each in await _listed(api, "threads") if each["id"] in history.doomed]
    history.remains += [(thread_id, "/v1/threads", 200) for thread_id in listed]
    history.remains += [(run["thread_id"], "/v1/runs", 200) for run in await _listed(api, "runs", agent="endless")]


async def _for_each(items, ask):
    """A few at a time, which keeps both this process and the server busy."""
    left = iter(items)

    async def work():
        for item in left:
            await ask(item)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))


async def ask_again(api, history):
    """Sends every command that was ever answered once more. No log may grow."""

    async def on_thread(thread_id):
        for command_id in answered[thread_id]:
            command = history.commands[thread_id, command_id]
            response = await api.http.post(f"/v1/threads/{thread_id}/commands", json=command)
            history.answers.append(answer_of(thread_id, command_id, response.json()))
        if (log := history.logs.get(thread_id)) and len(await api.log(thread_id)) > len(log):
            history.mishaps.append(Violation("P1", "Commands that were sent again added to the log.", thread_id))

    answered = {}
    for answer in history.answers:
        answered.setdefault(answer.thread_id, {})[answer.command_id] = None
    await _for_each(answered, on_thread)


async def verify(db, history):
    code, out, err = await run_cli("verify", "--db", db, patience_seconds=600)  # It reads the whole history.
    if code:
        history.mishaps.append(Violation("verify", (out + err)[-2000:]))


def read_process_logs(folder, history):
    """No fault should surprise a process into logging an error, except an agent whose data a failover has lost."""
    for path in sorted(folder.glob("process-*.log")):
        for record in re.split(r"(?m)^(?=\d{4}-\d\d-\d\d )", path.read_text()):
            raised = re.search(r" ERROR Agent '\w+' raised in run (\w+)", record)
            is_expected = raised and raised[1] in history.exposed
            if re.search(" ERROR |Traceback", record) and not is_expected:
                history.mishaps.append(Violation("process", f"{path.name} has an error:\n{record[:4000]}"))
                break
