"""Reading a stream from the store, with every byte checked.

One running CRC-32 does two jobs. Between a block's ends it is the block's checksum. In an offset it is a check on
all that came before, so an offset from a log that has since been replaced is recognised. It does not depend on where
blocks begin, so they can be merged without changing any offset.
"""

import re
import zlib

from msgspec import Struct

from threadline.core.errors import ThreadlineError
from threadline.store import Transaction, streams
from threadline.store.streams import Block, Offset, Stream

PAGE_BYTES = 1024 * 1024


class Page(Struct, gc=False):
    """Consecutive records, one to a line, and where they leave the reader."""

    data: bytes
    start: Offset
    stop: Offset
    up_to_date: bool
    closed: bool  # Nothing will ever follow `stop`.


class Expired(Exception):
    """The position lies before the earliest that the stream still holds."""

    def __init__(self, earliest: Offset) -> None:
        self.earliest = earliest


def parse_offset(text: str) -> Offset:
    if match := re.fullmatch(r"([0-9]{16})_([0-9]{16})", text):
        return Offset(int(match[1]), int(match[2]))
    raise ThreadlineError(
        "invalid_parameter", f"{text[:40]!r} is not an offset. Use -1, now, or one that this server gave."
    )


def advance(offset: Offset, data: bytes, count: int) -> Offset:
    return Offset(offset.position + count, zlib.crc32(data, offset.crc))


def split(data: bytes, start: Offset, position: int) -> tuple[bytes, Offset, bytes]:
    """Cuts records that begin at `start` in two, and gives the offset between the halves."""
    count = position - start.position
    rest = data.split(b"\n", count)[-1]
    head = data[: len(data) - len(rest)]
    return head, advance(start, head, count), rest


async def read_page(transaction: Transaction, stream: Stream, offset: Offset) -> Page:
    """What follows `offset`. Sound data ahead of damage is returned, and the next read names the damage."""
    if offset.position > stream.tail.position:
        raise _log_replaced()
    start, stop, data = await _read(transaction, stream, offset.position, PAGE_BYTES)
    if start != offset:
        raise _log_replaced()
    up_to_date = stop == stream.tail
    return Page(data, start, stop, up_to_date, closed=up_to_date and stream.closed)


async def offset_at(transaction: Transaction, stream: Stream, position: int) -> Offset:
    start, _, _ = await _read(transaction, stream, position, max_bytes=1)
    return start


async def read_what_remains(transaction: Transaction, stream: Stream, position: int) -> tuple[bytes, int]:
    """The next sound records and the position after them, stepping over damage.

    This is for the server's own folds: a run whose log is damaged must still be able to end.
    """
    try:
        _, stop, data = await _read(transaction, stream, position, PAGE_BYTES)
    except ThreadlineError as error:
        if error.code != "stream_damaged":
            raise
        return b"", error.fields["last_seq"]
    return data, stop.position


async def _read(
    transaction: Transaction, stream: Stream, position: int, max_bytes: int
) -> tuple[Offset, Offset, bytes]:
    if position < stream.earliest.position:
        raise Expired(stream.earliest)
    if position == stream.tail.position:
        return stream.tail, stream.tail, b""
    rows = await streams.load_blocks(transaction, stream, position, max_bytes)
    if not rows:
        raise _damaged(position, stream.tail)
    first = Block(Offset(*rows[0][:2]), Offset(*rows[0][2:4]), rows[0][4])
    if first.start.position > position:
        raise _damaged(position, first.start)

    sound = []
    reached, crc = first.start
    for start, start_crc, stop, stop_crc, data in rows:
        if start != reached or start_crc != crc or not _matches(data, stop - start, crc, stop_crc):
            break
        sound.append(data)
        reached, crc = stop, stop_crc
    if not sound:
        raise _damaged(position, first.stop)
    _, offset, sound[0] = split(sound[0], first.start, position)
    return offset, Offset(reached, crc), b"".join(sound)


def _matches(data: object, count: int, start_crc: int, stop_crc: int) -> bool:
    return isinstance(data, bytes) and zlib.crc32(data, start_crc) == stop_crc and data.count(b"\n") == count


def _damaged(position: int, resume: Offset) -> ThreadlineError:
    return ThreadlineError(
        "stream_damaged",
        f"Events {position + 1} to {resume.position} are missing or damaged in storage. "
        f"Restore a backup, or go on without them from offset {resume}.",
        first_seq=position + 1,
        last_seq=resume.position,
        next_offset=str(resume),
    )


def _log_replaced() -> ThreadlineError:
    return ThreadlineError(
        "log_replaced",
        "This offset is from another history of the stream, such as one undone by restoring a backup. "
        "Take a new snapshot, or read from the start.",
    )
