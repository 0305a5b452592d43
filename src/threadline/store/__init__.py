"""Databases and the SQL that runs on them. `sqlite` holds only what is particular to that engine."""

from threadline.store.base import Store, Transaction, Writes
from threadline.store.sqlite import SqliteStore

__all__ = ["Store", "Transaction", "Writes", "open_store"]


async def open_store(location: str) -> Store:
    return await SqliteStore.open(location)
