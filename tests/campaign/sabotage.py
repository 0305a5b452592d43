"""Ways to break a server from inside its app, which show that the checks can fail."""

import asyncio
from unittest.mock import patch

from msgspec.structs import replace

from threadline.core.decision import Decision
from threadline.core.events import PartsRetracted
from threadline.engine.attempts import Attempts, Text
from threadline.engine.state import log_name, pen_of
from threadline.runtime.attempt import Attempt
from threadline.store import threads

VARIABLE = "CAMPAIGN_SABOTAGE"


def deduplication():
    """A command's receipt is never found."""

    async def find_nothing(*_):
        return None

    patch.object(threads, "load_receipt", find_nothing).start()


def fencing():
    """Text is taken under a revoked token. Attempts hear late that they were stopped, which a fence makes harmless."""
    write, revoke = Attempts.write, Attempt.revoke

    async def read_pen(change):
        return pen_of(change.stream)

    async def write_unfenced(self, claim, batch):
        pen = await self._commits.log.commit(log_name(claim.run.record.thread_id), read_pen)
        texts = [item for item in batch.items if isinstance(item, Text)]
        if texts and pen.token != claim.token:
            claim, batch = replace(claim, token=pen.token), replace(batch, number=pen.batch + 1, items=texts[:1])
        return await write(self, claim, batch)

    patch.object(Attempts, "write", write_unfenced).start()
    patch.object(Attempt, "revoke", lambda self: asyncio.get_running_loop().call_later(0.1, revoke, self)).start()


def retraction():
    """The output of an attempt that was cut short is left in the answer."""
    emit = Decision.emit

    def emit_but_retractions(self, event):
        if not isinstance(event, PartsRetracted):
            emit(self, event)

    patch.object(Decision, "emit", emit_but_retractions).start()


BY_NAME = {each.__name__: each for each in (deduplication, fencing, retraction)}
