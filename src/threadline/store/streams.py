"""Queries on streams and their blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from threadline.store.base import Row, Transaction, Writes


class Offset(NamedTuple):
    """A point in a stream: how much comes before it, and the CRC-32 of all of that."""

    position: int
    crc: int

    def __str__(self) -> str:
        return f"{self.position:016d}_{self.crc:016d}"


START = Offset(0, 0)


class Stream(Struct, gc=False):
    id: int
    name: str
    earliest: Offset = START
    tail: Offset = START
    closed: bool = False
    writer: bytes = b""  # Whatever the stream's writer must commit together with each append.


class Block(Struct, gc=False):
    start: Offset
    stop: Offset
    data: bytes


async def load(transaction: Transaction, names: list[str]) -> dict[str, Stream]:
    rows = await transaction.fetch(
        "SELECT id, name, earliest, earliest_crc, tail, tail_crc, closed, writer FROM streams WHERE name = ANY($1)",
        names,
    )
    return {r[1]: Stream(r[0], r[1], Offset(r[2], r[3]), Offset(r[4], r[5]), bool(r[6]), r[7]) for r in rows}


def insert(writes: Writes, stream: Stream) -> None:
    row = (stream.id, stream.name, *stream.earliest, *stream.tail, int(stream.closed), stream.writer)
    writes.append(("INSERT INTO streams VALUES ($1, $2, $3, $4, $5, $6, $7, $8)", row))


def update(writes: Writes, stream: Stream) -> None:
    sql = """
        UPDATE streams SET earliest = $2, earliest_crc = $3, tail = $4, tail_crc = $5, closed = $6, writer = $7
        WHERE id = $1
    """
    writes.append((sql, (stream.id, *stream.earliest, *stream.tail, int(stream.closed), stream.writer)))


def insert_block(writes: Writes, stream: Stream, block: Block) -> None:
    row = (stream.id, *block.start, *block.stop, len(block.data), block.data)
    writes.append(("INSERT INTO blocks VALUES ($1, $2, $3, $4, $5, $6, $7)", row))


def delete_blocks(writes: Writes, stream: Stream, through: int) -> None:
    writes.append(("DELETE FROM blocks WHERE stream_id = $1 AND stop <= $2", (stream.id, through)))


async def load_blocks(transaction: Transaction, stream: Stream, after: int, max_bytes: int) -> Sequence[Row]:
    """The next blocks in order, as (start, start_crc, stop, stop_crc, data): at least one, if any is left."""
    return await transaction.fetch(
        """
        SELECT start, start_crc, stop, stop_crc, data FROM blocks
        WHERE stream_id = $1 AND stop > $2 AND stop <= (
            SELECT max(stop) FROM (
                SELECT stop, sum(size) OVER (ORDER BY stop) - size AS bytes_before FROM (
                    SELECT stop, size FROM blocks WHERE stream_id = $1 AND stop > $2 ORDER BY stop LIMIT 1000
                ) AS candidates
            ) AS sized WHERE bytes_before < $3
        ) ORDER BY stop
        """,
        stream.id,
        after,
        max_bytes,
    )
