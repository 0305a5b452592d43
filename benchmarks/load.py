"""The workload that every system under comparison is given."""

import asyncio
import random
import time


async def deltas(count, per_second):
    """Each delta is the time at which it was produced. With a pace, runs are spread evenly over its period."""
    if not per_second:
        for _ in range(count):
            yield "0000000000.000"
        return
    due = time.time() + random.random() / per_second
    for _ in range(count):
        await asyncio.sleep((due := due + 1 / per_second) - time.time())
        yield f"{time.time():.4f}"
