"""What a watcher is shown. A view is never changed: the next one replaces it."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from threadline.client.delivery import State
from threadline.client.entries import Outcome
from threadline.client.files import File
from threadline.client.outbox import Line
from threadline.core.errors import ThreadlineError
from threadline.core.events import RunError
from threadline.core.messages import Part, Status
from threadline.core.thread import Request
from threadline.core.view import Snapshot


class PendingSend(Struct):
    """A send that the view has not reached. Its `id` is that of its message too."""

    id: str
    text: str
    files: list[File]
    state: State


class ReturnedDraft(Struct):
    """What was typed for a command that failed. It is kept until it is sent again or dismissed."""

    id: str
    text: str
    files: list[File]
    error: ThreadlineError
    outcome: Outcome


class ThreadView(Snapshot, kw_only=True):
    """A thread's snapshot, with what this client has yet to add to it. `fresh` says that it is level with the log."""

    fresh: bool
    pending: list[PendingSend]
    returned: list[ReturnedDraft]


class RunView(Struct, kw_only=True):
    """A run so far. `status` is None until its first event, and only `run.finished` makes it an ending."""

    id: str
    status: Status | None = None
    parts: list[Part] = []
    requests: list[Request] = []
    result: Any = None
    error: RunError | None = None
    fresh: bool = False

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join(part["text"] for part in self.parts if part["type"] == "text")


def thread_view(snapshot: Snapshot, line: Line, fresh: bool) -> ThreadView:
    pending, returned = [], []
    for delivery in line.deliveries.values():
        entry = delivery.entry
        if entry.text is None or delivery.is_seen:
            continue
        if entry.returned:
            error, outcome = entry.returned.error(), entry.returned.outcome
            returned.append(ReturnedDraft(entry.id, entry.text, entry.files, error, outcome))
        elif entry.type == "send":
            pending.append(PendingSend(entry.id, entry.text, entry.files, delivery.state))
    return ThreadView(**asdict(snapshot), fresh=fresh, pending=pending, returned=returned)
