"""The cases that every client's fold must pass. `record.py` makes them."""

import json
from pathlib import Path

import msgspec
import pytest

from threadline.core import events
from threadline.core.view import Snapshot, View

CASES = json.loads(Path(__file__).with_name("fold.json").read_bytes())


def fold(case):
    view = View(msgspec.convert(case["snapshot"], Snapshot))
    for event in case["events"]:
        view.apply(events.event_from_json(event))
    return view


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_fold_arrives_where_the_server_did(case):
    if case.get("gap"):
        with pytest.raises(ValueError, match="missing"):
            fold(case)
        return
    view = fold(case)
    assert view.stale == case.get("stale", False)
    if not view.stale:
        folded = msgspec.to_builtins(view.snapshot())
        del folded["offset"]
        assert folded == case["expected"]


def test_the_cases_hold_every_event_type():
    assert {event["type"] for case in CASES for event in case["events"]} >= events._CLASS_BY_TYPE.keys()
