"""What a campaign observed. The checks read this and nothing else."""

import functools
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

WORDS = 5  # In each passage that an agent writes.


def word(passage, attempt, index):
    return f"{passage}.{attempt}.{index} "


class Effect(NamedTuple):
    """One execution of a step or a tool, as the outside world saw it."""

    run_id: str
    name: str
    attempt: int | None  # None for a tool that ran in a client.
    idempotency_key: str | None


def note_effect(folder, effect):
    with Path(folder, "effects").open("a") as effects:
        effects.write(json.dumps(effect) + "\n")


def read_effects(folder):
    path = Path(folder, "effects")
    return [Effect(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


class Answer(NamedTuple):
    thread_id: str
    command_id: str
    content: dict[str, Any]  # A receipt without `duplicate`, or a refusal's `code`.


def answer_of(thread_id, command_id, document):
    if "code" in document:
        return Answer(thread_id, command_id, {"code": document["code"]})
    return Answer(thread_id, command_id, {name: value for name, value in document.items() if name != "duplicate"})


class Violation(NamedTuple):
    promise: str
    detail: str
    thread_id: str | None = None
    run_id: str | None = None


@dataclass
class RunLog:
    """One run's events. Each has gained `in_attempt`, the attempt that the log says was current."""

    id: str
    thread_id: str
    events: list[dict] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)

    def all(self, kind, **fields):
        return [event for event in self.events if event["type"] == kind and fields.items() <= event.items()]

    def first(self, kind, **fields):
        return next(iter(self.all(kind, **fields)), {})

    @property
    def ending(self):
        return self.first("run.finished")

    @functools.cached_property
    def retracted(self):
        return {part_id for event in self.all("parts.retracted") for part_id in event["part_ids"]}

    @property
    def words(self):
        """What a reader is left with, retractions applied."""
        return [event["delta"] for event in self.all("part.delta") if event["part_id"] not in self.retracted]

    def violation(self, promise, detail):
        return Violation(promise, detail, self.thread_id, self.id)


@dataclass
class History:
    faults: list = field(default_factory=list)  # (time, kind, target)
    operations: Counter = field(default_factory=Counter)
    mishaps: list[Violation] = field(default_factory=list)  # What needs no check: an exception, an exit, a hang.

    # What clients did and saw.
    commands: dict = field(default_factory=dict)  # By (thread id, command id): all that left a client.
    answers: list[Answer] = field(default_factory=list)
    typed: dict = field(default_factory=dict)  # Each text, which is unique, and its thread's id.
    handed_back: dict = field(default_factory=dict)  # Texts that a view showed as drafts, and their outcomes.
    live_logs: list = field(default_factory=list)  # (thread id, the events that one reader got)
    thread_views: list = field(default_factory=list)
    run_views: list = field(default_factory=list)  # The last of each watcher.

    # What was there in the end.
    logs: dict = field(default_factory=dict)  # By thread id.
    streams: dict = field(default_factory=dict)  # By run id: (messages, whether it is closed)
    effects: list[Effect] = field(default_factory=list)

    @functools.cached_property
    def runs(self):
        return runs_in(self.logs, self.effects)


def runs_in(logs, effects=()):
    runs, attempts = {}, defaultdict(lambda: 1)
    for thread_id, log in logs.items():
        for event in log:
            if run_id := event.get("run_id"):
                if event["type"] == "run.resumed":
                    attempts[run_id] = event["attempt"]
                run = runs.setdefault(run_id, RunLog(run_id, thread_id))
                run.events.append(event | {"in_attempt": attempts[run_id]})
    for effect in effects:
        if effect.run_id in runs:
            runs[effect.run_id].effects.append(effect)
    return runs
