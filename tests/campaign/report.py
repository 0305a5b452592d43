"""A campaign's figures, and the history of each violation, as text."""

import json
from collections import Counter
from datetime import UTC, datetime

_VIOLATIONS_SHOWN = 10
_MARGIN_SECONDS = 3


def figures(history):
    runs = history.runs.values()
    events = [event for log in history.logs.values() for event in log]
    calls = [event["status"] for event in events if event["type"] == "part.ended" and "status" in event]
    counts = {
        "faults": Counter(kind for _, kind, _ in history.faults),
        "operations": history.operations,
        "runs": Counter(run.ending.get("status", "unfinished") for run in runs),
        "resumptions": Counter(event["reason"] for event in events if event["type"] == "run.resumed"),
        "tool calls": Counter(calls),
        "drafts handed back": Counter(history.handed_back.values()),
    }
    lines = [f"{counter.total():,} {name}: {_listed(counter)}" for name, counter in counts.items()]
    retractions = sum(event["type"] == "parts.retracted" for event in events)
    totals = {"events": len(events), "retractions": retractions, "commands": len(history.commands)}
    totals |= {"texts": len(history.typed), "effects": len(history.effects), "views": len(history.thread_views)}
    return "\n".join([*lines, "checked: " + ", ".join(f"{count:,} {name}" for name, count in totals.items())])


def verdict(violations, history):
    if not violations:
        return "No violations."
    stories = [_story(violation, history) for violation in violations[:_VIOLATIONS_SHOWN]]
    counts = Counter(violation.promise for violation in violations)
    return "\n\n".join([*stories, f"{counts.total():,} violations: {_listed(counts)}"])


def _story(violation, history):
    """The run's events among the faults of that time, and then its effects."""
    lines = [" ".join(filter(None, (violation.promise, violation.thread_id, violation.run_id))), violation.detail]
    if run := history.runs.get(violation.run_id):
        moments, at = [], 0.0
        for event in run.events:
            at = datetime.fromisoformat(event["at"]).timestamp() if "at" in event else at
            fields = {name: value for name, value in event.items() if name not in ("seq", "type", "run_id", "at")}
            moments.append((at, f"{event['seq']} {event['type']} {json.dumps(fields)}"))
        since, until = moments[0][0] - _MARGIN_SECONDS, at + _MARGIN_SECONDS
        moments += [(at, f"FAULT {kind}: {target}") for at, kind, target in history.faults if since < at < until]
        moments.sort(key=lambda moment: moment[0])
        lines += [f"  {datetime.fromtimestamp(at, UTC):%H:%M:%S.%f} {text}" for at, text in moments]
        lines += [f"  {effect}" for effect in run.effects]
    return "\n".join(lines)


def _listed(counter):
    return ", ".join(f"{name} {count:,}" for name, count in counter.most_common())
