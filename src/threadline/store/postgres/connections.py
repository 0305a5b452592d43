"""Reaching the database, and telling an outage from a fault of ours."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncpg

from threadline.store.locations import parse_postgres

STATEMENT_SECONDS = 10.0  # Past this, the database is taken to be unreachable.
# Every query has an index meant for it, and a plan made while a table was small would not use it.
PLANNING = {"enable_seqscan": "off", "enable_hashjoin": "off", "enable_mergejoin": "off", "jit": "off"}

OUTAGES = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InvalidTransactionStateError,  # A standby that is read-only, or a transaction ended for being idle.
    asyncpg.OperatorInterventionError,
    asyncpg.PostgresSystemError,
    asyncpg.TransactionRollbackError,
)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Leaves out the error that asyncpg sets on a future of its own, when it is cancelled just as a socket opens.

    Nothing has failed. Shielding our connects would not prevent it: asyncpg also opens a socket to cancel a query.
    """
    is_unretrieved = str(record.msg).startswith("Future exception was never retrieved")
    return not (is_unretrieved and record.exc_info and str(record.exc_info[1]) == "unexpected connection_lost() call")


logging.getLogger("asyncio").addFilter(_is_worth_logging)


@asynccontextmanager
async def in_transaction(connection: asyncpg.Connection) -> AsyncIterator[None]:
    """After a failure the connection must be dropped, which is the rollback.

    asyncpg's own sends ROLLBACK. On a lost connection that hangs, or raises an outage in place of a cancellation.
    """
    await connection.execute("BEGIN")
    yield
    await connection.execute("COMMIT")


class Address:
    """A database's URL, and the schema in it that `?schema=` chooses."""

    def __init__(self, url: str) -> None:
        self._url = parse_postgres(url)
        self.schema = self._url.schema
        self.is_pooled = True  # Until `probe` has found otherwise.

    def __str__(self) -> str:
        """Without the credentials."""
        return f"{self._url.shown}, schema {self.schema}"

    async def connect(self) -> asyncpg.Connection:
        # Settings, and statements that are prepared under a name, live in one session, which a pooler does not keep.
        settings = PLANNING | {"search_path": f'"{self.schema}"', "default_transaction_isolation": "read committed"}
        return await asyncpg.connect(
            self._url.for_driver,
            timeout=self._url.connect_seconds,
            command_timeout=STATEMENT_SECONDS,
            statement_cache_size=0 if self.is_pooled else 200,
            server_settings=None if self.is_pooled else settings,
        )

    async def probe(self) -> None:
        """Detects a pooler, which reports a made-up process id when a client connects."""
        connection = await self.connect()
        try:
            async with in_transaction(connection):
                is_direct = await connection.fetchval("SELECT pg_backend_pid()") == connection.get_server_pid()
            self.is_pooled = self._url.names_a_pooler or not is_direct
        finally:
            connection.terminate()


class Pool:
    """A connection that is not handed back idle is dropped, which the server takes as a rollback.

    asyncpg's own pool would talk to the server to clean it up, and a frozen server would hold the caller there.
    """

    def __init__(self, address: Address, size: int) -> None:
        self._address = address
        self._slots = asyncio.Semaphore(size)
        self._idle: list[asyncpg.Connection] = []
        self._closed = False

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[asyncpg.Connection]:
        async with asyncio.timeout(STATEMENT_SECONDS):
            await self._slots.acquire()
        try:
            self._idle = [connection for connection in self._idle if not connection.is_closed()]
            connection = self._idle.pop() if self._idle else await self._address.connect()
            is_clean = False
            try:
                yield connection
                is_clean = not self._closed
            finally:
                if is_clean:
                    self._idle.append(connection)
                else:
                    connection.terminate()
        finally:
            self._slots.release()

    def close(self) -> None:
        self._closed = True
        for connection in self._idle:
            connection.terminate()
