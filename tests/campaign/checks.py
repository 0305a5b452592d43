"""The promises, as pure functions from a history to its violations. Only the check of views uses the product's fold."""

import itertools
from collections import Counter, defaultdict

from tests.campaign.history import WORDS, Violation, word
from threadline.core.events import event_from_json
from threadline.core.view import Snapshot, View

_ACTS_ONCE = ("charge", "notify", "export")
_PASSAGES = {
    "talk": {"opening", "closing"},
    "fragile": {"opening", "closing"},
    "research": {"draft", "left", "right"},
    "shop": {"quote", "closing"},
    "exporter": {"closing"},
    "delegate": {"review"},
}
_FAILURES = {"fragile": "worker_lost", "delegate": "child_failed"}
_RESUMPTIONS_OWED = 4  # The guarantees let the fifth crash fail a run.
_EFFECT_OF = {
    "send": "message.accepted",
    "edit_queued": "queue.edited",
    "move_queued": "queue.moved",
    "respond": "request.closed",
    "regenerate": "run.queued",
}


def check(history):
    found = [*history.mishaps]
    for rule in _OF_THE_WHOLE:
        found += rule(history)
    for rule, run in itertools.product(_OF_EACH_RUN, history.runs.values()):
        found += rule(run, history)
    return found


def an_id_has_one_answer(history):
    first = {}
    for thread_id, command_id, content in history.answers:
        if (earlier := first.setdefault((thread_id, command_id), content)) != content:
            detail = f"Command {command_id} was answered {earlier}, and later {content}."
            yield Violation("P1", detail, thread_id, earlier.get("run_id"))


def a_command_acts_once(history):
    for thread_id, log in history.logs.items():
        accepted = Counter(event["command_id"] for event in log if event["type"] == "message.accepted")
        redone = Counter(e["command_id"] for e in log if e["type"] == "run.queued" and not e["message_ids"])
        for command_id, count in (accepted + redone).items():
            if count > 1:
                yield Violation("P1", f"Command {command_id} took effect {count} times.", thread_id)


def what_was_acknowledged_is_in_the_log(history):
    for thread_id, command_id, receipt in history.answers:
        if "code" in receipt or thread_id not in history.logs:
            continue
        command, log = history.commands[thread_id, command_id], history.logs[thread_id]
        run, kind = history.runs.get(receipt.get("run_id")), _EFFECT_OF.get(command["type"])
        if receipt["seq"] > len(log):
            is_there = False
        elif command["type"] == "send":
            event = log[receipt["seq"] - 1]
            is_there = (event.get("command_id"), event.get("run_id")) == (command_id, receipt.get("run_id"))
        elif command["type"] == "cancel":
            is_there = "run_id" not in receipt or (run and 0 < run.ending.get("seq", 0) <= receipt["seq"])
        else:
            named = {name: command[name] for name in ("request_id", "approved") if name in command}
            is_there = kind is None or (run and any(e["seq"] <= receipt["seq"] for e in run.all(kind, **named)))
        if not is_there:
            detail = f"{command} was acknowledged with {receipt}, but the log lacks its effect."
            yield Violation("P2", detail, thread_id, receipt.get("run_id"))


def what_was_shown_is_the_fold_of_the_log(history):
    views = defaultdict(list)
    for view in history.thread_views:
        views[view.id, view.seq].append(view)
    for thread_id, log in history.logs.items():
        fold = View(Snapshot(id=thread_id))
        for event in log:
            try:
                fold.apply(event_from_json(event))
            except Exception as error:
                yield Violation("P3", f"Event {event['seq']} cannot be folded: {error!r}.", thread_id)
                break
            for view in views.pop((thread_id, event["seq"]), ()):
                if (shown := _gist(view)) != (folded := _gist(fold.snapshot())):
                    detail = f"At event {view.seq} a client showed {shown}, but the log gives {folded}."
                    yield Violation("P2", detail, thread_id, event.get("run_id"))
    for thread_id, seq in views:
        if seq > len(history.logs.get(thread_id, ())):
            yield Violation("P2", f"A client showed event {seq}, which the log does not have.", thread_id)


def _gist(view):
    messages = [(message.id, message.status, message.parts) for message in view.messages[-2:]]
    return view.active_run, view.requests, view.queue, view.queue_held, view.steering, messages


def readers_got_every_event_once_and_in_order(history):
    for thread_id, log in history.logs.items():
        if [event["seq"] for event in log] != list(range(1, len(log) + 1)):
            yield Violation("P3", "The log is not numbered densely.", thread_id)
    for thread_id, events in history.live_logs:
        for live, replayed in itertools.zip_longest(events, history.logs.get(thread_id, ())):
            if live != replayed:
                detail = f"A live reader got {live} where the replay has {replayed}."
                yield Violation("P3", detail, thread_id, (live or replayed).get("run_id"))
                break


def runs_were_stopped_only_on_request(history):
    cancels = [command for command in history.commands.values() if command["type"] == "cancel"]
    named = {command.get("run_id") or command["command_id"] for command in cancels}
    for run in history.runs.values():
        order, ending = run.events[0], run.ending
        if ending.get("status") == "cancelled" and not {run.id, order.get("command_id")} & named:
            parent = order.get("parent", {})
            if "request_id" not in parent or history.runs[parent["run_id"]].ending.get("status") == "completed":
                yield run.violation("P4", "It was cancelled, and nobody had asked for that.")
        excuses = {_FAILURES.get(order["agent"])}
        if len(run.all("run.resumed", reason="crash")) >= _RESUMPTIONS_OWED:
            excuses.add("too_many_attempts")
        if (error := ending.get("error")) and error["code"] not in excuses:
            yield run.violation("P4", f"It failed with {error}.")


def one_run_is_active_and_the_queue_keeps_its_order(history):
    promoted = {command["run_id"] for command in history.commands.values() if command["type"] == "promote"}
    for thread_id, log in history.logs.items():
        active, queue, is_held, has_interrupted = None, [], False, False
        for event in log:
            kind, run_id = event["type"], event.get("run_id")
            if kind in ("queue.moved", "run.finished") and run_id in queue:
                queue.remove(run_id)
            if kind in ("message.accepted", "run.queued", "queue.moved") and run_id:
                queue.insert({"message.accepted": len(queue), "run.queued": 0}.get(kind, event.get("position")), run_id)
            elif kind in ("queue.held", "queue.released"):
                is_held = kind == "queue.held"
            elif kind == "run.finished" and run_id == active:
                active, has_interrupted = None, event["status"] == "interrupted"
            elif kind == "run.started":
                order = history.runs[run_id].events[0]
                command = history.commands.get((thread_id, order["command_id"]), {})
                is_new = order["at"] == event["at"]
                may_interrupt = is_new and command.get("if_busy", "interrupt") == "interrupt"
                has_its_turn = is_new or (queue[:1] == [run_id] and not is_held)
                if active:
                    yield Violation("P5", f"It started while {active} was active.", thread_id, run_id)
                elif not (run_id in promoted or (may_interrupt if has_interrupted else has_its_turn)):
                    yield Violation("P5", f"It started out of its turn, from the queue {queue}.", thread_id, run_id)
                active, queue = run_id, [queued for queued in queue if queued != run_id]


def only_a_send_that_asked_for_it_was_refused_as_busy(history):
    for thread_id, command_id, content in history.answers:
        command = history.commands[thread_id, command_id]
        if content.get("code") == "thread_busy" and command.get("if_busy") != "reject":
            yield Violation("P5", f"{command} was refused as busy.", thread_id)


def every_effect_has_a_run(history):
    for effect in history.effects:
        if effect.run_id not in history.runs:
            yield Violation("P2", f"{effect} belongs to no run in any log.")


def clients_invented_no_outcome(history):
    for view in history.run_views:
        if (run := history.runs.get(view.id)) is None:
            yield Violation("P2", f"A client watched run {view.id}, which is in no log.")
        elif (view.status, view.result, sorted(view.text.split())) != (
            run.ending.get("status"),
            run.ending.get("result"),
            sorted(map(str.strip, run.words)),
        ):
            yield run.violation("P8", f"A client ended with {view}.")


def every_text_is_in_the_log_once_or_was_handed_back(history):
    counts = Counter(
        event.get("message", event)["parts"][0]["text"]
        for log in history.logs.values()
        for event in log
        if event["type"] in ("message.accepted", "queue.edited")
    )
    for text, thread_id in history.typed.items():
        outcome = history.handed_back.get(text)
        if counts[text] not in {None: (1,), "refused": (0,)}.get(outcome, (0, 1)):
            detail = f"{text!r} is in the log {counts[text]} times. Handed back as: {outcome}."
            yield Violation("P1" if counts[text] > 1 else "P8", detail, thread_id)


def it_ended_once_and_closed_everything(run, history):
    if [event["run_seq"] for event in run.events] != list(range(1, len(run.events) + 1)):
        yield run.violation("P3", "Its events are not numbered densely.")
    if len(endings := run.all("run.finished")) != 1:
        yield run.violation("P6", f"It ended {len(endings)} times.")
        return
    for opens, closes, name in (
        ("part.started", "part.ended", "part_id"),
        ("run.waiting", "request.closed", "request_id"),
    ):
        opened, closed = ([e[name] for e in run.all(kind) if e[name] not in run.retracted] for kind in (opens, closes))
        if sorted(opened) != sorted(closed):
            yield run.violation("P6", f"It had {opens} for {opened}, and {closes} for {closed}.")
    if run.id in history.streams:
        messages, is_closed = history.streams[run.id]
        expected = ["began", "ended"][: None if run.ending["status"] == "completed" else len(messages)]
        if (messages, is_closed) != (expected, True):
            yield run.violation("P6", f"Its stream holds {messages}. Closed: {is_closed}.")


def only_its_current_attempt_wrote(run, _):
    if run.ending and run.events[-1]["seq"] > run.ending["seq"]:
        yield run.violation("P6", f"It wrote past the fence: event {run.events[-1]['seq']} follows its end.")
    for event in run.all("part.delta"):
        if int(event["delta"].split(".")[1]) != event["in_attempt"]:
            yield run.violation("P6", f"It wrote past the fence: event {event['seq']} is from another attempt.")
            break


def its_text_is_of_one_generation(run, _):
    passages = defaultdict(list)
    for text in run.words:
        passages[text.split(".")[0]].append(text)
    is_completed = run.ending.get("status") == "completed"
    for name in passages.keys() | (_PASSAGES[run.events[0]["agent"]] if is_completed else set()):
        recorded = run.first("step.finished", name=name)
        whole = [word(name, (recorded or run.events[-1])["in_attempt"], index) for index in range(WORDS)]
        if passages[name] != whole[: None if recorded or is_completed else len(passages[name])]:
            yield run.violation("P7", f"Its text is spliced or incomplete: {name} reads {''.join(passages[name])!r}.")


def its_recorded_steps_never_ran_again(run, _):
    recorded = {event["name"]: event["in_attempt"] for event in run.all("step.finished")}
    if len(recorded) != len(run.all("step.finished")):
        yield run.violation("P7", "A step was recorded twice.")
    for name, attempt in recorded.items():
        effects = [effect for effect in run.effects if effect.name == name]
        if [effect.attempt for effect in effects if effect.attempt >= attempt] != [attempt]:
            yield run.violation("P7", f"Step {name} was recorded in attempt {attempt}, and ran as {effects}.")
        if len({effect.idempotency_key for effect in effects}) > 1:
            yield run.violation("P7", f"The idempotency key of {name} changed: {effects}.")
    result = run.ending.get("result") or {}
    if result.get("steps", recorded) != recorded:
        yield run.violation("P7", f"Its steps returned {result['steps']}, but were recorded in {recorded}.")
    steered = [message_id for event in run.all("message.steered") for message_id in event["message_ids"]]
    if result.get("steering", steered) != steered:
        yield run.violation("P8", f"It was steered by {steered}, but its agent read {result['steering']}.")


def its_tools_acted_once_at_most_and_with_leave(run, _):
    for name in _ACTS_ONCE:
        effects = [effect for effect in run.effects if effect.name == name]
        calls = [event["part_id"] for event in run.all("part.started", name=name)]
        status = run.first("part.ended", part_id=calls[-1]).get("status", "outcome_unknown") if calls else None
        if len(effects) not in {"completed": (1,), "outcome_unknown": (0, 1)}.get(status, (0,)):
            yield run.violation("P7", f"Tool {name} acted {len(effects)} times, and its call ended as {status}.")
        if not effects:
            continue
        intent = run.first("step.started", name=name, in_attempt=effects[0].attempt)
        if not (run.first("request.claimed") if name == "export" else intent):
            yield run.violation("P7", f"Tool {name} acted with no intent or claim on record.")
        elif name == "charge" and not 0 < run.first("request.closed", approved=True).get("seq", 0) < intent["seq"]:
            yield run.violation("P7", "Tool charge acted before it was approved.")


def its_children_ran_once_and_were_heard(run, history):
    spawned = run.all("run.spawned")
    if len(spawned) != len({event["agent"] for event in spawned}):
        yield run.violation("P7", "It spawned a child twice.")
    for event in spawned:
        child = history.runs.get(event["child_run_id"])
        if event["background"] and child is None:
            yield run.violation("P6", f"Its child {event['child_run_id']} never began.")
        result = run.ending.get("result")
        if result and not event["background"] and result["child"] != (child and child.ending.get("result")):
            yield run.violation("P7", f"It did not get the result of its child {event['child_run_id']}.")


_OF_THE_WHOLE = (
    an_id_has_one_answer,
    a_command_acts_once,
    what_was_acknowledged_is_in_the_log,
    what_was_shown_is_the_fold_of_the_log,
    every_effect_has_a_run,
    readers_got_every_event_once_and_in_order,
    runs_were_stopped_only_on_request,
    one_run_is_active_and_the_queue_keeps_its_order,
    only_a_send_that_asked_for_it_was_refused_as_busy,
    clients_invented_no_outcome,
    every_text_is_in_the_log_once_or_was_handed_back,
)
_OF_EACH_RUN = (
    it_ended_once_and_closed_everything,
    only_its_current_attempt_wrote,
    its_text_is_of_one_generation,
    its_recorded_steps_never_ran_again,
    its_tools_acted_once_at_most_and_with_leave,
    its_children_ran_once_and_were_heard,
)
