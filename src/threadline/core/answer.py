"""The fold of one run's events into the parts of its answer."""

from collections.abc import Iterable

from threadline.core import events as e
from threadline.core.messages import Part


class Answer:
    """Events for a part that it does not know are ignored, unless a hole in the log explains them."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self._parts = {part["id"]: dict(part) for part in parts}
        # Joined on demand: appending to a string in a dict would copy it for every delta.
        self._chunks = {part_id: [part["text"]] for part_id, part in self._parts.items() if "text" in part}
        self._has_hole = False

    def note_hole(self, first_seq: int, last_seq: int) -> None:
        """The answer says what it is missing, so that it is never taken for whole."""
        self._has_hole, lost = True, {"first_seq": first_seq, "last_seq": last_seq}
        self._start(e.PartStarted(part_id=f"hole_{first_seq}", kind="data", name="stream_damaged", data=lost))

    def apply(self, events: Iterable[e.Event]) -> None:
        for event in events:
            if type(event) is e.PartDelta:
                if (chunks := self._chunks.get(event.part_id)) is not None:
                    chunks.append(event.delta)
                elif self._has_hole:
                    self._start(e.PartStarted(part_id=event.part_id, kind="text"))
                    self._chunks[event.part_id].append(event.delta)
            elif isinstance(event, e.PartStarted):
                self._start(event)
            elif isinstance(event, e.StepStarted) and event.part_id in self._parts:
                self._parts[event.part_id]["status"] = "running"
            elif isinstance(event, e.PartEnded) and event.status and event.part_id in self._parts:
                self._parts[event.part_id].update(status=event.status, result=event.result)
            elif isinstance(event, e.PartsRetracted):
                for part_id in event.part_ids:
                    self._parts.pop(part_id, None)
                    self._chunks.pop(part_id, None)

    def copy(self) -> "Answer":
        other = Answer(self.parts())
        other._has_hole = self._has_hole
        return other

    def parts(self) -> list[Part]:
        for part_id, chunks in self._chunks.items():
            chunks[:] = ["".join(chunks)]
            self._parts[part_id]["text"] = chunks[0]
        return [dict(part) for part in self._parts.values()]

    def text(self) -> str:
        return "".join(part["text"] for part in self.parts() if part["type"] == "text")

    def _start(self, event: e.PartStarted) -> None:
        part = self._parts[event.part_id] = {"type": event.kind, "id": event.part_id}
        if event.kind in ("text", "reasoning"):
            self._chunks[event.part_id] = []
        elif event.kind == "data":
            part.update(name=event.name, data=event.data)
        elif event.kind == "tool":
            part.update(name=event.name, arguments=event.arguments, status="pending")
