"""Queries on what a replay needs: the active run's steps and marks, and how requests closed."""

import msgspec

from threadline.core.events import RequestClosed
from threadline.core.steps import Step
from threadline.store.base import Transaction, Writes


def save_steps(writes: Writes, thread_id: str, steps: list[Step]) -> None:
    sql = "INSERT INTO steps VALUES ($1, $2, $3) ON CONFLICT (thread_id, id) DO UPDATE SET record = $3"
    writes += [(sql, (thread_id, step.id, msgspec.json.encode(step))) for step in steps]


async def load_steps(transaction: Transaction, thread_id: str) -> list[Step]:
    rows = await transaction.fetch("SELECT record FROM steps WHERE thread_id = $1", thread_id)
    return [msgspec.json.decode(record, type=Step) for (record,) in rows]


def save_marks(writes: Writes, thread_id: str, marks: list[bytes]) -> None:
    if marks:
        writes.append(("INSERT INTO marks VALUES ($1, $2)", (thread_id, msgspec.msgpack.encode(marks))))


async def load_marks(transaction: Transaction, thread_id: str) -> list[bytes]:
    rows = await transaction.fetch("SELECT digests FROM marks WHERE thread_id = $1", thread_id)
    return [mark for (digests,) in rows for mark in msgspec.msgpack.decode(digests)]


def clear(writes: Writes, thread_id: str) -> None:
    writes += [(f"DELETE FROM {table} WHERE thread_id = $1", (thread_id,)) for table in ("steps", "marks")]


def insert_closing(writes: Writes, thread_id: str, event: RequestClosed) -> None:
    writes.append(
        ("INSERT INTO requests VALUES ($1, $2, $3)", (thread_id, event.request_id, msgspec.json.encode(event)))
    )


async def load_closings(transaction: Transaction, thread_id: str, request_ids: list[str]) -> dict[str, RequestClosed]:
    sql = """
        SELECT value, (SELECT closing FROM requests AS r WHERE r.thread_id = $1 AND r.id = value)
        FROM unnest($2::text[]) AS value
    """
    rows = await transaction.fetch(sql, thread_id, request_ids)
    return {request_id: msgspec.json.decode(closing, type=RequestClosed) for request_id, closing in rows if closing}
