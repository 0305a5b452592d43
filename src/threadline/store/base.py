"""What the rest of the server asks of a database.

Queries are written once, in PostgreSQL's spelling: `$1` for a parameter, and for a list `= ANY($1)` or
`unnest($1::text[]) AS value`.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from threadline.core.errors import ThreadlineError

Row = Sequence[Any]
# Statements to run at the end of a commit. Those with the same SQL are sent together.
Writes = list[tuple[str, Row]]


class Transaction(Protocol):
    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]: ...

    async def execute_many(self, sql: str, rows: Sequence[Row]) -> None: ...

    async def execute_script(self, sql: str) -> None: ...

    async def lock(self, names: list[str], *, wait: bool) -> Collection[str]:
        """Locks streams, whether or not they exist, until the transaction ends. Returns those that it got.

        Without `wait` it skips any that another process holds. With it, it may raise `LockHeld`.
        """

    async def now(self) -> float:
        """The time by the one clock that all processes on this database share."""


class LockHeld(Exception):
    """The transaction waited a while for a lock and was rolled back. Begin another."""


class Corrupt(Exception):
    """The database found damage in its own pages."""


class Store(Protocol):
    @property
    def is_shared(self) -> bool:
        """Whether other processes may be writing too."""

    @property
    def poll_seconds(self) -> float:
        """How often to look for changes of which no hint has come."""

    def hint(self, key: str) -> None:
        """Tells other processes that something changed. A hint may be late, merged with others, or lost."""

    def on_hints(self, callback: Callable[[list[str]], None]) -> None: ...

    def lease(self, worker: str, seconds: float) -> AbstractAsyncContextManager[None]:
        """Keeps other processes from taking `worker` for dead."""

    def read(self) -> AbstractAsyncContextManager[Transaction]:
        """A transaction that sees the database at one moment."""

    def write(self) -> AbstractAsyncContextManager[Transaction]:
        """A transaction that is on disk when the block ends."""

    async def check_integrity(self) -> list[str]:
        """What the database finds wrong with its own structures."""

    async def reclaim(self) -> bool:
        """Gives some free space back to the file system. Returns whether there is more to give."""

    async def close(self) -> None: ...


def storage_unavailable(cause: object) -> ThreadlineError:
    return ThreadlineError(
        "storage_unavailable", f"The database is unavailable ({cause}). Send the same request again."
    )
