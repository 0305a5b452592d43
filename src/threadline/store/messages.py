"""Queries on the tree of settled messages. The table is derived from the threads' logs."""

from collections import defaultdict

import msgspec

from threadline.core.messages import Message
from threadline.store.base import Transaction, Writes

_decode = msgspec.json.Decoder(Message).decode


def insert(writes: Writes, thread_id: str, seq: int, message: Message) -> None:
    row = (thread_id, message.id, message.parent_id or "", seq, msgspec.json.encode(message))
    writes.append(("INSERT INTO messages VALUES ($1, $2, $3, $4, $5)", row))


async def load(transaction: Transaction, thread_id: str, message_id: str) -> Message | None:
    sql = "SELECT body FROM messages WHERE thread_id = $1 AND id = $2"
    rows = await transaction.fetch(sql, thread_id, message_id)
    return _decode(rows[0][0]) if rows else None


async def load_branch(
    transaction: Transaction, thread_id: str, last_id: str | None, limit: int, max_bytes: int
) -> list[Message]:
    """The messages that lead to `last_id`, oldest first. The one that passes `max_bytes` is the oldest."""
    if last_id is None or limit == 0:
        return []
    rows = await transaction.fetch(
        """
        WITH RECURSIVE branch (parent_id, body, depth, size) AS (
            SELECT parent_id, body, 1, length(body) FROM messages WHERE thread_id = $1 AND id = $2
            UNION ALL
            SELECT m.parent_id, m.body, branch.depth + 1, branch.size + length(m.body)
            FROM branch CROSS JOIN messages AS m
            WHERE m.thread_id = $1 AND m.id = branch.parent_id AND branch.depth < $3 AND branch.size < $4
        )
        SELECT body FROM branch ORDER BY depth DESC
        """,
        thread_id,
        last_id,
        limit,
        max_bytes,
    )
    return [_decode(body) for (body,) in rows]


async def load_children(
    transaction: Transaction, thread_id: str, parent_ids: list[str | None]
) -> dict[str | None, list[str]]:
    rows = await transaction.fetch(
        "SELECT parent_id, id FROM messages WHERE thread_id = $1 AND parent_id = ANY($2) ORDER BY seq",
        thread_id,
        [parent_id or "" for parent_id in parent_ids],
    )
    children = defaultdict(list)
    for parent_id, message_id in rows:
        children[parent_id or None].append(message_id)
    return children


async def newest_descendant(transaction: Transaction, thread_id: str, message_id: str) -> str:
    """Where a branch ends if it takes the newest message at every fork beneath `message_id`."""
    [(leaf_id,)] = await transaction.fetch(
        """
        WITH RECURSIVE descent (id, depth) AS (
            SELECT CAST($2 AS TEXT), 0
            UNION ALL
            SELECT (
                SELECT m.id FROM messages AS m WHERE m.thread_id = $1 AND m.parent_id = descent.id
                ORDER BY m.seq DESC LIMIT 1
            ), depth + 1
            FROM descent WHERE descent.id IS NOT NULL
        )
        SELECT id FROM descent WHERE id IS NOT NULL ORDER BY depth DESC LIMIT 1
        """,
        thread_id,
        message_id,
    )
    return str(leaf_id)
