"""The handle that `run.stream(name)` returns."""

from typing import Any

import msgspec

from threadline.core.limits import check_id
from threadline.engine.run_streams import StreamWrite
from threadline.runtime.journal import Journal


class RunStream:
    def __init__(self, journal: Journal, name: str) -> None:
        self.name = check_id(name, "stream name")
        self._journal = journal
        journal.buffer.add(StreamWrite(name, []))

    async def write(self, message: Any) -> None:
        """Appends any JSON as one message. It waits only when the run's buffer is full."""
        line = msgspec.json.encode(self._journal.as_json(message, "A stream's message")) + b"\n"
        journal = self._journal
        await journal.buffer.room()
        if journal.is_new(self.name.encode() + b" " + line):
            journal.spend(len(line))
            journal.buffer.add_message(self.name, line)
