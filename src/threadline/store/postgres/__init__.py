"""PostgreSQL: any number of processes, directly or behind a pooler in transaction mode.

Nothing relies on a session. Settings are local to a transaction, and so are locks.
"""

from threadline.store.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
