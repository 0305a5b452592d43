"""Random commands, some at once and some repeated, against the real engine. Then the promises are checked."""

import asyncio
import random
from collections import Counter

import msgspec
import pytest

from tests.support.api import of_type, text_of, until
from tests.support.servers import serve
from threadline import App
from threadline.core.events import event_from_json
from threadline.core.view import Snapshot, View
from threadline.maintenance.verify import verify

KINDS = {
    "send": 10,
    "promote": 2,
    "cancel": 3,
    "edit_queued": 2,
    "move_queued": 2,
    "hold_queue": 1,
    "release_queue": 2,
    "regenerate": 1,
    "rewrite_message": 1,
    "switch_branch": 3,
    "update_thread": 1,
}


class Workload:
    def __init__(self, api, seed):
        self.api = api
        self.random = random.Random(seed)
        self.commands = []
        self.answers = {}
        self.snapshots = []
        self.messages = ["unknown"]

    def new_command(self):
        pick, number = self.random.choice, len(self.commands)
        [kind] = self.random.choices(list(KINDS), list(KINDS.values())) if number else ["send"]
        command = {"id": f"c{number}", "type": kind}
        recent_sends = [c["id"] for c in self.commands if c["type"] == "send"][-4:]
        some_send = pick([*recent_sends, f"c{number + 1}"])
        if kind in ("send", "edit_queued", "rewrite_message"):
            command["text"] = f"text {number}"
        if kind == "send":
            command["if_busy"] = pick(["queue", "queue", "interrupt", "steer", "steer", "reject"])
        if kind in ("promote", "cancel", "edit_queued", "move_queued"):
            command["command_id"] = some_send
        if (kind == "promote" or command.get("if_busy") == "interrupt") and pick([True, False]):
            command["interrupts"] = some_send
        if kind in ("regenerate", "rewrite_message", "switch_branch"):
            command["message_id"] = pick(self.messages)
        extras = {
            "cancel": {"hold_queue": pick([True, False])},
            "move_queued": {"position": pick([0, 1, 9])},
            "update_thread": {"title": f"title {number}"},
        }
        self.commands.append(command | extras.get(kind, {}))
        return self.commands[-1]

    async def submit(self, command):
        response = await self.api.http.post("/v1/threads/t/commands", json=command)
        assert response.status_code < 500
        self.answers.setdefault(command["id"], []).append(response.json())

    async def look(self):
        snapshot = await self.api.snapshot(limit=self.random.choice([2, 1000]))
        self.snapshots.append(snapshot)
        self.messages += [message["id"] for message in snapshot["messages"][-2:]]

    async def play(self, rounds):
        await self.submit(self.new_command())
        for _ in range(rounds):
            commands = [self.new_command() for _ in range(self.random.randint(1, 3))]
            await asyncio.gather(*map(self.submit, [*commands, self.random.choice(self.commands)]), self.look())
        await self.api.command("release_queue")

        async def idle():
            await self.look()
            return not self.snapshots[-1]["active_run"]

        await until(idle)


async def erratic(run):
    chance = random.Random(run.input.text)
    for number in range(chance.randint(0, 12)):
        action = chance.choice([run.write, run.write, run.reason, lambda text: run.emit("note", text)])
        await action(f"{number} ")
        if chance.random() < 0.2:
            await run.steering()
        await asyncio.sleep(chance.choice([0, 0, 0.002]))
    if chance.random() < 0.1:
        raise RuntimeError("planned")


def check_commands_took_effect_once(workload, log):
    effects = Counter(event["command_id"] for event in of_type(log, "message.accepted"))
    for command in workload.commands:
        answers = workload.answers[command["id"]]
        firsts = [answer.pop("duplicate") for answer in answers].count(False)
        assert all(answer == answers[0] for answer in answers)
        assert firsts == 1
        accepted = command["type"] in ("send", "rewrite_message") and "code" not in answers[0]
        assert effects[command["id"]] == accepted
        if command.get("if_busy") in ("interrupt", "queue", "steer"):
            assert answers[0].get("code") in (None, "command_cancelled")


def check_runs_took_turns_and_ended_once(log):
    active, open_parts, ended, run_seqs = None, set(), set(), Counter()
    for event in log:
        if not (run := event.get("run_id")):
            continue
        run_seqs[run] += 1
        assert event["run_seq"] == run_seqs[run]
        assert run not in ended
        if event["type"] == "run.started":
            assert active is None
            active = run
        elif event["type"].startswith("part."):
            assert run == active
            assert (event["part_id"] in open_parts) == (event["type"] != "part.started")
            if event["type"] != "part.delta":
                open_parts ^= {event["part_id"]}
        elif event["type"] == "parts.retracted":
            open_parts -= set(event["part_ids"])
        elif event["type"] == "run.finished":
            ended.add(run)
            if run == active:
                assert not open_parts
                active = None
    assert ended == set(run_seqs)


def check_no_message_was_lost(log):
    """Each message was answered, read by a run, or removed because its user asked."""
    fate = {}
    for event in log:
        if event["type"] == "message.accepted":
            fate[event["message"]["id"]] = event.get("run_id")
        elif event["type"] in ("message.steered", "run.queued"):
            fate.update(dict.fromkeys(event["message_ids"], event["run_id"]))
        elif event["type"] == "message.withdrawn":
            fate[event["message_id"]] = "withdrawn"
    assert all(fate.values())


def check_snapshots_equal_the_fold(snapshots, log):
    """From nothing, and from every snapshot on to the next."""
    events = [event_from_json(event) for event in log]
    whole, continued = View(Snapshot(id="t")), None
    for snapshot in snapshots:
        for view in filter(None, [whole, continued]):
            for event in events[: snapshot["seq"]]:
                view.apply(event)
            if view.stale:
                assert view is continued
                continue
            folded = msgspec.to_builtins(view.snapshot())
            shared = min(len(folded["messages"]), len(snapshot["messages"]))
            assert folded["messages"][-shared:] == snapshot["messages"][-shared:]
            same = {"messages": None, "offset": None, "has_more": None}
            assert folded | same == snapshot | same
        assert snapshot["has_more"] == (len(whole.snapshot().messages) > len(snapshot["messages"]))
        continued = View(msgspec.convert(snapshot, Snapshot))

        for message in snapshot["messages"]:  # Once more, by a fold that shares no code with the server's.
            if message["role"] == "assistant":
                own = [event for event in log[: snapshot["seq"]] if event.get("run_id") == message["run_id"]]
                texts = {event["part_id"] for event in own if event.get("kind") == "text"}
                deltas = [event["delta"] for event in of_type(own, "part.delta") if event["part_id"] in texts]
                assert text_of(message) == "".join(deltas)


@pytest.mark.parametrize("seed", range(12))
async def test_random_commands_keep_the_promises(db, seed):
    app = App()
    app.agent(erratic)
    async with serve(app, db) as api:
        workload = Workload(api, seed)
        playing = asyncio.create_task(workload.play(rounds=50))
        live, offset = [], "-1"
        while not playing.done():  # A reader whose connection keeps dropping.
            async with api.follow("/v1/threads/t/events", offset=offset, wait=30) as follower:
                await follower.read_frame()
            live, offset = live + follower.events, follower.last_id
        await playing
        live += await api.get("/v1/threads/t/events", offset=offset)
        log = await api.log()

        assert live == log
        assert [event["seq"] for event in log] == list(range(1, len(log) + 1))
        check_commands_took_effect_once(workload, log)
        check_runs_took_turns_and_ended_once(log)
        check_no_message_was_lost(log)
        check_snapshots_equal_the_fold(workload.snapshots, log)
        assert (await verify(api.node.engine.log.store)).problems == []
        stored = {run["id"]: run["status"] for run in (await api.get("/v1/runs", limit=1000))["runs"]}
        assert stored == {event["run_id"]: event["status"] for event in of_type(log, "run.finished")}
