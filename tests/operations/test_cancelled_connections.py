"""Work on PostgreSQL can be cancelled at any turn of the event loop, and nothing is logged."""

import asyncio
import gc

import pytest

from threadline.store.postgres.connections import Address

TURNS = 20  # A socket to this machine opens in about five.


async def pass_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def cancel_a_connect(address, turns):
    connecting = asyncio.create_task(address.connect())
    await pass_turns(turns)
    connecting.cancel()
    await asyncio.wait([connecting])
    if not connecting.cancelled():
        connecting.result().terminate()


async def drop_a_cancelled_query(address, turns):
    """asyncpg opens a second socket to pass the cancellation on, and gives that up when the first is dropped."""
    connection = await address.connect()
    query = asyncio.create_task(connection.execute("SELECT pg_sleep(1)"))
    await pass_turns(1)
    query.cancel()
    await pass_turns(turns)
    connection.terminate()
    await asyncio.wait([query])


@pytest.mark.parametrize("interrupt", [cancel_a_connect, drop_a_cancelled_query])
async def test_only_errors_that_matter_are_logged(postgres_db, caplog, interrupt):
    gc.collect()  # Earlier tests may have left futures too.
    caplog.clear()
    for turns in range(TURNS):
        await interrupt(Address(postgres_db), turns)
    await pass_turns(TURNS)
    asyncio.get_running_loop().create_future().set_exception(ConnectionError("the app's own"))
    gc.collect()

    assert [str(record.exc_info[1]) for record in caplog.records if record.exc_info] == ["the app's own"]
