"""The checks that no sabotage reaches, each shown to fail on a real history that has been tampered with."""

import itertools
import pickle

from tests.campaign.campaign import run_campaign
from tests.campaign.checks import check


def change(kind, /, **fields):
    def forge(history):
        for event in itertools.chain(*history.logs.values()):
            if event["type"] == kind:
                event.update(fields)

    return forge


def run_again(name):
    def forge(history):
        history.effects += [each._replace(attempt=each.attempt + 1) for each in history.effects if each.name == name]

    return forge


FORGERIES = [
    ("P1", "took effect 2 times", lambda history: history.logs["t0"].append(history.logs["t0"][0])),
    ("P2", "the log lacks its effect", lambda history: history.logs["t0"][0].update(command_id="another")),
    ("P2", "a client showed", lambda history: history.thread_views[-1].messages[-1].parts.append({})),
    ("P3", "A live reader got", lambda history: history.live_logs[0][1].pop(3)),
    ("P4", "nobody had asked", change("run.finished", status="cancelled")),
    ("P4", "It failed with", change("run.finished", status="failed", error={"code": "too_many_attempts"})),
    ("P5", "was active", change("run.finished", type="run.forgotten")),
    ("P6", "ended 0 times", change("run.finished", type="run.forgotten")),
    ("P6", "Its stream holds", lambda history: history.streams.update(dict.fromkeys(history.streams, ([], False)))),
    ("P7", "Step quote was recorded", run_again("quote")),
    ("P7", "acted 2 times", run_again("notify")),
    ("P7", "before it was approved", change("request.closed", approved=False)),
    ("P8", "A client ended with", lambda history: history.run_views[0].parts.append({"type": "text", "text": "more"})),
    ("P8", "in the log 0 times", lambda history: history.typed.update(lost="t0")),
]


async def test_a_forged_history_is_caught(tmp_path):
    history = await run_campaign("sqlite", 10, 1, tmp_path, deck={"echo": 1})

    def is_caught(promise, complaint, forge):
        forged = pickle.loads(pickle.dumps(history))
        forge(forged)
        return any(each.promise == promise and complaint in each.detail for each in check(forged))

    assert [forgery[:2] for forgery in FORGERIES if not is_caught(*forgery)] == []
    assert check(history) == []
