"""A run's journal: the records of its steps, and the order in which their outcomes reached the agent."""

import hashlib
from typing import Any, Literal

from msgspec import Struct

from threadline.core.events import RequestClosed, ToolEnding
from threadline.core.listings import StepException, StepStatus, StepSummary
from threadline.core.messages import Part
from threadline.core.usage import Usage

# Digests of a call's arguments, by where each was found.
Traits = dict[str, str]


class RecordedException(Struct, omit_defaults=True):
    classes: list[str]  # Its class and that class's bases, each as `module:name`.
    text: str
    # Format 1 kept these three, in place of `copy`.
    arguments: list[Any] = []
    attributes: dict[str, Any] = {}
    members: "list[RecordedException]" = []
    copy: Any = None
    traceback: str = ""

    @property
    def type_name(self) -> str:
        return self.classes[0].partition(":")[2]


class Step(Struct, kw_only=True, omit_defaults=True, rename={"strand": "branch"}):
    """Tool calls and waits are steps too. A later record of a step replaces an earlier one."""

    id: str
    strand: str
    number: int | None = None  # Its position in its strand (task), or 0 if it has a key. Format 1 has none.
    keyed: bool = False
    key: str | None = None  # Only for operators to read. Format 1 has none.
    is_inner: bool = False  # It is inside one call of a wrapped framework, so its order is not recorded.
    label: str  # Its kind and name. A replay must reach this step with the same label.
    digest: str = ""  # A digest of arguments that must not change, such as those shown for approval.
    traits: Traits = {}  # Digests of arguments that may change.
    drifting: list[str] = []  # The traits that come from objects, whose state says little about the call.

    part_id: str | None = None
    request_id: str | None = None
    child_run_id: str | None = None
    child_thread_id: str | None = None  # Only if it does not follow from the child's id.
    idempotency_key: str | None = None  # Only in a retry. Otherwise it follows from the run's id and the step's.
    anew_in: int = 0  # The generation of the retry that made this call anew, which later ones copy (see `heritage`).
    added_in: int = 0  # The generation of the retry whose new code inserted this call among the old ones.
    in_handler: bool = False  # It was called while the agent was handling another call's failure.
    lapses_at: float | None = None  # When its request was to close by itself.
    acting: bool = False
    given_up_after_seconds: float | None = None  # The agent cancelled it, by a timeout or a race of its own.
    done: bool = False
    tries: int = 0
    result: Any = None
    exception: RecordedException | None = None
    arguments: list[str] | None = None  # The start of the `repr` of each, if it raised. Only for operators to read.
    ending: ToolEnding | None = None
    state: dict[str, Any] = {}  # What it gave to `set_state`.
    changes: Any = None  # What had been written to a framework's deps or context when it ended.

    enclosed: list[str] = []  # Parts that it wrote.
    preceding: dict[str, list[str]] = {}  # Parts written outside steps before it, by strand.
    steering: dict[str, list[str]] = {}  # Messages read in it, by the place of the read. In format 1, before it too.

    @property
    def has_only_begun(self) -> bool:
        """Whether only its start is recorded. That fixes its id and idempotency key, but a replay need not reach it."""
        return not (self.done or self.acting or self.request_id) and self.given_up_after_seconds is None

    def summary(self, closing: RequestClosed | None, part: Part | None, *, is_cause: bool) -> StepSummary:
        raised = self.exception
        exception = StepException(raised.type_name, raised.text, raised.traceback) if raised else None
        if closing and closing.error:
            exception = StepException(closing.error.code, closing.error.message, "")
        status: StepStatus = "failed" if exception else "completed" if self.done else "unfinished"
        result = self.result
        if self.ending == "outcome_unknown":
            status = self.ending
        elif self.request_id and not (self.done or self.acting or exception):  # Only its request says how it went.
            if closing is None:
                status = "asked"
            elif closing.approved is False:
                status = "denied"
            elif closing.outcome == "answered" and not (closing.approved and self.label.startswith("tool ")):
                status, result = "completed", closing.value
        links = self.part_id, self.request_id, self.child_run_id
        arguments = part["arguments"] if part else self.arguments
        return StepSummary(
            self.id, self.label, self.key, status, self.tries, result, exception, *links, arguments, is_cause
        )

    def part_ids(self) -> list[str]:
        """The parts that are kept after a crash because of this record."""
        own = [self.part_id] if self.part_id else []
        return [*own, *self.enclosed, *(part_id for part_ids in self.preceding.values() for part_id in part_ids)]


def idempotency_key_of(run_id: str, step: Step) -> str:
    return step.idempotency_key or hashlib.sha256(f"{run_id}/{step.id}".encode()).hexdigest()[:32]


class Delivery(Struct, omit_defaults=True, gc=False, rename={"strand": "branch"}):
    """One thing that reached the agent: a step's outcome, a read, or the end of a timer of asyncio's."""

    id: str  # The step's id. For a read or a timer, the id of the series that `number` counts in.
    strand: str = ""
    number: int = 0
    repeats: int = 0  # How many more of the series followed, with nothing in between.
    cancelled: bool = False  # What reached the agent was its own cancellation.
    outlasted: bool = False  # It was cancelled, and the step's outcome reached the agent all the same.
    joins: bool = False  # It reached the agent together with the previous delivery.
    spins: int | None = None  # If the agent never went idle: how often it had yielded since the last delivery.
    cut: list[str] = []  # For a timeout: the strands that were at work outside steps.
    message_ids: list[str] = []  # The steering that was read.

    @property
    def is_plain(self) -> bool:
        return (
            not (self.cancelled or self.outlasted or self.joins or self.cut or self.message_ids) and self.spins is None
        )


class Page(Struct, omit_defaults=True):
    """What one commit adds to the journal."""

    steps: list[Step] = []
    deliveries: list[Delivery] = []
    starts: dict[str, list[Traits]] = {}  # Tasks that were started together, in the order in which they began.
    deadlines: dict[str, float] = {}  # When the asyncio timers that were pending at a wait end, in Unix time.
    parts: dict[str, str] = {}  # For each part that no step's record lists yet, the strand that wrote it.
    marks: list[bytes] = []  # Digests of stream messages and usage, so that a replay does not store them again.
    spent_bytes: int = 0  # Bytes that count toward `output_bytes`, other than text.
    causes: list[str] = []  # The steps whose failure made the run fail.

    def extend(self, later: "Page") -> None:
        self.steps += later.steps
        self.deliveries += later.deliveries
        self.starts |= later.starts
        self.deadlines |= later.deadlines
        self.parts |= later.parts
        self.marks += later.marks
        self.spent_bytes += later.spent_bytes
        self.causes += later.causes


# What a retry does with a call. "keep" reuses its outcome. "failure" reuses a failure that the agent handled, unless
# `repeat_failed` is given. "unknown" is a call that may have acted. "redo" makes the call again.
Fate = Literal["keep", "failure", "unknown", "redo"]


class Legacy(Struct, omit_defaults=True):
    """One call of the run that is being retried."""

    step: Step
    fate: Fate
    rank: int  # Its place in the order in which outcomes reached that run.
    generation: int = 0  # That of the last run that came to this call.
    is_approved: bool = False
    is_denied: bool = False
    follows: str | None = None  # The key of the call before it in its strand, in the last run that came to it.


class Heritage(Struct, kw_only=True, omit_defaults=True):
    """All that a retry inherits. See `core.heritage`."""

    run_ids: list[str]  # The original run and its earlier retries, oldest first.
    legacies: list[Legacy] = []
    parts: list[Part] = []
    reads: list[Delivery] = []  # The earlier run's reads of steering messages.
    steered: list[str] = []  # The messages to be offered again.
    marks: list[bytes] = []
    usage: Usage = {}  # What those runs have already been billed.
    repeat_unknown: bool = False
    repeat_failed: bool = False

    @property
    def origin_id(self) -> str:
        return self.run_ids[0]

    @property
    def generation(self) -> int:
        """That of the retry which has this heritage."""
        return len(self.run_ids)


class Past(Page):
    """All that earlier attempts recorded, with each step once."""

    closings: dict[str, RequestClosed] = {}
    heritage: Heritage | None = None
    signals: dict[int, bytes] = {}  # The data of the signals that closed its requests, by `seq`.
    state_keys: list[str] = []
    began_in_format_1: bool = False
    unordered: set[str] = set()  # Steps that finished before the upgrade from format 1, which kept no order.

    def part_ids(self) -> set[str]:
        """The parts that a new attempt keeps. All others are removed and written again."""
        return {*self.parts, *(part_id for step in self.steps for part_id in step.part_ids())}
