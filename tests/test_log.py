"""Group commit, beneath the engine."""

import asyncio

import pytest

from threadline.core.errors import ThreadlineError
from threadline.log.commits import Log
from threadline.log.readers import Reader
from threadline.store import open_store
from threadline.store.sqlite import SqliteStore


@pytest.fixture
async def log(db):
    log = Log(await open_store(db))
    yield log
    await log.close()
    await log.store.close()


def append(log, name, line, then=lambda change: None):
    async def work(change):
        change.append(line + b"\n", 1)
        then(change)
        return change.transaction

    return log.commit(name, work)


async def contents(log, name):
    with Reader(log.readers, name) as reader:
        return (await reader.read()).data.split()


async def test_changes_that_wait_together_share_a_commit_and_a_streams_keep_their_order(log):
    transactions = await asyncio.gather(*(append(log, f"s{n % 50}", b"%d" % n) for n in range(150)))
    assert len(set(transactions)) == 3
    assert await contents(log, "s7") == [b"7", b"57", b"107"]


def refuse(change):
    raise ThreadlineError("thread_busy", "planned")


def crash(change):
    raise RuntimeError("planned")


def break_a_constraint(change):
    change.writes.append(("INSERT INTO formats VALUES ($1)", (1,)))


@pytest.mark.parametrize("fault", [refuse, crash, break_a_constraint])
async def test_one_changes_fault_stores_nothing_of_it_and_spares_the_rest(log, fault):
    await append(log, "bad", b"before")
    jobs = [append(log, "a", b"1"), append(log, "bad", b"lost", fault), append(log, "b", b"2")]

    outcomes = await asyncio.gather(*jobs, return_exceptions=True)

    assert [isinstance(outcome, Exception) for outcome in outcomes] == [False, True, False]
    assert [await contents(log, name) for name in ("a", "bad", "b")] == [[b"1"], [b"before"], [b"2"]]


async def test_nothing_is_acknowledged_or_shown_before_it_is_on_disk(tmp_path, monkeypatch):
    store = await SqliteStore.open(str(tmp_path / "held.db"))
    log = Log(store)
    assert (store._writer.pragma("journal_mode"), store._writer.pragma("synchronous")) == ("wal", 2)
    await append(log, "s", b"old")
    reached, proceed, commit = asyncio.Event(), asyncio.Event(), store._in_thread

    async def held_commit(sql):
        reached.set()
        await proceed.wait()
        await commit(sql)

    monkeypatch.setattr(store, "_in_thread", held_commit)
    with Reader(log.readers, "s") as live:
        await live.read()
        appending = append(log, "s", b"new")
        await reached.wait()
        assert (appending.done(), (await live.read()).data, await contents(log, "s")) == (False, b"", [b"old"])
        proceed.set()
        await appending
        assert (await live.read()).data == b"new\n"
    await log.close()
    await store.close()
