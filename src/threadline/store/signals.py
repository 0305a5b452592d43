"""Queries on the signals that threads have yet to deliver."""

from typing import NamedTuple

import msgspec

from threadline.core.signals import Signal, StartChild
from threadline.store.base import Transaction, Writes

_decode = msgspec.json.Decoder(Signal).decode


class Pending(NamedTuple):
    thread_id: str
    owner: str
    signal: Signal

    @property
    def id(self) -> str:
        return _id(type(self.signal), self.signal.child_run_id)


def insert(writes: Writes, pending: Pending) -> None:
    row = (pending.id, pending.thread_id, pending.owner, msgspec.json.encode(pending.signal))
    writes.append(("INSERT INTO signals VALUES ($1, $2, $3, $4)", row))


def delete(writes: Writes, pending: Pending) -> None:
    writes.append(("DELETE FROM signals WHERE id = $1", (pending.id,)))


async def list_pending(transaction: Transaction, limit: int) -> list[Pending]:
    rows = await transaction.fetch("SELECT thread_id, owner, body FROM signals LIMIT $1", limit)
    return [Pending(thread_id, owner, _decode(body)) for thread_id, owner, body in rows]


async def is_starting(transaction: Transaction, run_id: str) -> bool:
    return bool(await transaction.fetch("SELECT 1 FROM signals WHERE id = $1", _id(StartChild, run_id)))


def _id(kind: type[Signal], child_run_id: str) -> str:
    return f"{kind.__struct_config__.tag}/{child_run_id}"
