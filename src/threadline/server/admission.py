"""The bound on writes that are waiting for the disk."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadline.core.errors import ThreadlineError
from threadline.core.limits import MIB

MAX_WAITING_WRITES = 4096
MAX_WAITING_BYTES = 64 * MIB
_SMALL_BYTES = 4096  # A stop gets through while large uploads use up the rest.


class Admission:
    """Refuses a write before its body is read, so a crowd of writers cannot fill the memory."""

    def __init__(self) -> None:
        self._count = 0
        self._bytes = 0

    @contextmanager
    def admit(self, size: int) -> Iterator[None]:
        if self._count >= MAX_WAITING_WRITES or (size > _SMALL_BYTES and self._bytes + size > MAX_WAITING_BYTES):
            raise ThreadlineError("overloaded", "Writes are arriving faster than the disk takes them. Send this again.")
        self._count, self._bytes = self._count + 1, self._bytes + size
        try:
            yield
        finally:
            self._count, self._bytes = self._count - 1, self._bytes - size
