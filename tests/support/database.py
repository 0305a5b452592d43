"""Reaching behind a server's back, to inspect or damage what it has stored."""


async def query(api, sql, *parameters):
    async with api.node.engine.log.store.read() as transaction:
        return [tuple(row) for row in await transaction.fetch(sql, *parameters)]


async def execute(api, sql, *parameters):
    async with api.node.engine.log.store.write() as transaction:
        await transaction.execute_many(sql, [parameters])


async def stored_rows(api):
    tables = ("streams", "blocks", "threads", "receipts", "runs", "messages")
    return {table: (await query(api, f"SELECT count(*) FROM {table}"))[0][0] for table in tables}
