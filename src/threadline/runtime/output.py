"""Turning what an agent writes into parts, or, on a replay, checking it against the parts that stand."""

from typing import Any

import msgspec

from threadline.core import events as e
from threadline.core.limits import as_text
from threadline.runtime.branches import Scope, current_scope
from threadline.runtime.journal import Journal


class Output:
    """Each branch and each step has its own open part, so concurrent writers do not interleave within one."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._buffer = journal.buffer
        self._run_id = journal.run_id
        self._short_length = journal.limits.event_bytes // 8  # No text this short is too long as JSON.

    def add_text(self, kind: str, text: str) -> None:
        """This runs for every token, so the usual case makes as few calls as it can."""
        if type(text) is not str:
            text = _as_str(text)
        journal, scope = self._journal, current_scope.get()
        if scope is None or scope.branches is not journal.branches:
            scope = journal.branches.root
        if scope.expected:
            text = self._match_text(scope, kind, as_text(text))
        size = len(text)
        if not text.isascii():
            size = len(encoded := text.encode(errors="replace"))
            text = encoded.decode()
        if size > self._short_length:
            journal.as_json(text, "The text of one write")
        if not size:
            return
        if scope.open_kind != kind:
            scope.open_part_id = self._start_part(scope, kind)
            scope.open_kind = kind
        journal.room_bytes -= size
        if journal.room_bytes < 0:
            journal.spend(0)
        self._buffer.add_delta(scope.open_part_id, text)

    def add_data(self, name: str, data: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A data part's name must be a string, not {type(name).__name__}.")
        name, data = self._journal.as_json([name, data], "A data part")
        scope = self._journal.branches.current()
        if not scope.expected:
            part_id = self._start_part(scope, "data", name=name, data=data)
            self._buffer.add(e.PartEnded(run_id=self._run_id, part_id=part_id))
        elif ((part := scope.expected.popleft())["type"], part.get("name"), part.get("data")) != ("data", name, data):
            self._journal.diverge(f"Its data part {name!r} is not what it had written before.")

    def _start_part(self, scope: Scope, kind: str, **fields: Any) -> str:
        if scope.has_ended:
            raise RuntimeError("A task that a step started is writing after that step has ended.")
        if self._journal.has_steps_ahead(scope):
            self._journal.diverge("It wrote more than before ahead of a recorded step.")
        self._journal.end_part(scope)
        part_id = self._journal.new_id("p")
        scope.parts.append(part_id)
        size = len(msgspec.json.encode(fields)) if fields else 0
        self._journal.spend(size)
        self._buffer.add(e.PartStarted(run_id=self._run_id, part_id=part_id, kind=kind, **fields), size)
        return part_id

    def _match_text(self, scope: Scope, kind: str, text: str) -> str:
        """Returns what goes beyond the standing output. The text must be the same, but may be cut differently."""
        while text and scope.expected:
            part = scope.expected[0]
            standing = part["text"][part["matched"] : part["matched"] + len(text)] if part["type"] == kind else None
            if standing is None or not text.startswith(standing):
                self._journal.diverge("Its text outside steps is not what it had written before.")
            text = text[len(standing) :]
            part["matched"] += len(standing)
            if part["matched"] == len(part["text"]):
                scope.expected.popleft()
        return text


def _as_str(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"An answer's text must be a string, not {type(text).__name__}. Use run.emit for data.")
    return as_text(text)
