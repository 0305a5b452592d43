"""What is recorded of a step, so that a later attempt can pass over it."""

from typing import Any

from msgspec import Struct

from threadline.core.events import ToolEnding


class RecordedException(Struct, omit_defaults=True):
    classes: list[str]  # Its class and that class's bases, each as `module:name`.
    text: str
    arguments: list[Any]
    attributes: dict[str, Any]
    members: "list[RecordedException]" = []  # Those of a group.


class Step(Struct, kw_only=True, omit_defaults=True):
    """Tool calls and waits are steps too. They are recorded when they begin, and others only when they end."""

    id: str
    branch: str
    keyed: bool = False
    label: str  # Its kind and name. A later attempt must arrive here with the same.
    digest: str = ""  # Of its arguments, where a person has seen them or tasks could be mistaken for each other.

    part_id: str | None = None
    request_id: str | None = None
    child_run_id: str | None = None
    acting: bool = False

    given_up_after_seconds: float | None = None  # The agent cancelled it, by a timeout or a race of its own.
    done: bool = False
    result: Any = None
    exception: RecordedException | None = None
    ending: ToolEnding | None = None

    enclosed: list[str] = []  # Parts that it wrote.
    preceding: dict[str, list[str]] = {}  # Parts written outside steps before it, by branch.
    steering: dict[str, list[str]] = {}  # Messages read in it or before it, by the place of the read.

    def part_ids(self) -> list[str]:
        """The output that this record keeps from being withdrawn."""
        own = [self.part_id] if self.part_id else []
        return [*own, *self.enclosed, *(part_id for part_ids in self.preceding.values() for part_id in part_ids)]
