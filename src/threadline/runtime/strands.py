"""A *strand* is an asyncio task of an agent's, with a name by which a later attempt finds the same task.

The name, or `path`, is made of its parent's path, its coroutine's name, and how many of that name came before it, as in
`/fetch#0`. The main task's is empty. Tasks that are started together may come in another order next time, as they do
from a set or `as_completed`. Then their arguments say which is which (see `siblings`), and they get the names and the
order that they had before.
"""

import asyncio
import contextvars
import weakref
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from threadline.core.messages import Part
from threadline.core.steps import Step, Traits
from threadline.runtime import frames, loops, siblings
from threadline.runtime.driver import Driver, running
from threadline.runtime.journal import Journal


class Scope:
    """Where an agent's code is running: in a strand, or inside a step, whose tasks all share its scope."""

    def __init__(self, strands: "Strands", path: str, parent: "Scope | None", *, is_step: bool = False) -> None:
        self.strands = strands
        self.parent = parent
        self.is_step = is_step
        self.has_ended = False
        self.is_in_doubt: bool = bool(parent and parent.is_in_doubt)  # It may have taken another task's name.
        self.ended: list[Scope] = []  # Strands beneath it that have run to their end.
        self.idempotency_key: str | None = None
        self.partial_output = ""
        self.on_text_part: Callable[[], None] | None = None  # For a step whose text is to outlast a crash.
        self.last_step: Step | None = None  # The record of the call that it came to last.
        self.last_legacy: Step | None = None  # In a retry: the last call of the earlier run that it matched.
        self.astray_in: int = parent.astray_in if parent else 0  # The last retry to give it a new outcome.
        self.failures_before = 0  # How many of the run's calls had failed when this scope began.
        self.record_inside: Callable[..., Awaitable[Any]] | None = None  # How a leg records a `run.step`.
        self.step_count = 0
        self.series: Counter[str] = Counter()  # Reads and timers of each kind, since its last step without a key.
        self.steering_count = 0  # Reads since its last step of any kind, as format 1 counted them.
        self.forks: Counter[str] = Counter()
        self.unstarted: list[Strand] = []
        self.may_shuffle = False  # The tasks in `unstarted` may come from a set, and so in any order.
        self.open_kind: str | None = None
        self.open_part_id = ""
        # What this scope has written, read and set that no step's record covers yet.
        self.parts: list[str] = []
        self.steering: list[str] = []
        self.state: dict[str, Any] = {}
        self.rename(path)

    def rename(self, path: str) -> None:
        self.path = path
        self.place = (path, 0)  # The strand and the number of the record that it came to last.
        # Parts that an earlier attempt wrote here, and that this one should write again.
        self.expected: deque[Part] = self.strands.expected.get(path) or deque()

    def next_in_series(self, kind: str) -> tuple[str, int]:
        self.series[kind] += 1
        return f"{self.path}:{self.step_count} {kind}", self.series[kind]

    def take_ended(self) -> list["Scope"]:
        ended, self.ended = self.ended, []
        return ended

    def lineage(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("threadline_scope", default=None)


class Strand(Driver):
    """A task of the agent's, outside any step."""

    def __init__(self, coroutine: Any, scope: Scope, *, is_own: bool, line: str | None) -> None:
        super().__init__(coroutine)
        self.scope = scope
        self.is_own = is_own  # The app's code started it, and not a library's.
        self.line = line
        self.has_own_scope = False
        self.is_new = False  # It has a scope of its own, and has yet to begin.
        self.is_settled = False  # Its name is final.
        self.in_call = False  # It is inside a step, a wait or a read, and so runs none of the agent's code.
        self.held_on: asyncio.Future[None] | None = None  # What that call awaits: its turn at the gate, or an answer.
        self.sleeps = False  # It is in an `asyncio.sleep` that will end through the gate.
        self.go_ahead: asyncio.Future[None] | None = None

    def send(self, value: Any) -> Any:
        strands = self.scope.strands
        if self.is_new:
            self.is_new = False
            strands.begin(self)
            if self.go_ahead:
                strands.activity += 1
                return next(self.go_ahead.__await__())
        awaited = self._resume(self.coroutine.send, value)
        if not self.in_call:
            strands.activity += 1
            strands.spins += 1
        return awaited

    def throw(self, error: Any, *_: Any) -> Any:
        self.scope.strands.activity += 1
        return super().throw(error)


class Strands:
    def __init__(self, journal: Journal, agent: Callable[..., Any]) -> None:
        self.journal = journal
        self.expected = journal.expected
        self.package = (getattr(agent, "__module__", None) or "").partition(".")[0]
        self.root = Scope(self, "", None)
        self.paths = {""}
        self.live: dict[asyncio.Task[Any], Strand] = {}
        self.idle_hosts: set[asyncio.Task[Any]] = set()  # Tasks of frameworks that seem to have nothing to do.
        self.is_open = True
        self.activity = 0  # Grows whenever any of the agent's code runs.
        # How often that code has resumed and been suspended again. Unlike `activity`, it is the same on a replay.
        self.spins = 0
        self.endings = 0
        self.timer_count = 0
        self.on_end: Callable[[Scope | None], None] = lambda scope: None
        self.count_failures: Callable[[], int] = lambda: 0
        self.set_timer: Callable[..., Any] | None = None
        self._agent = agent

    def current(self) -> Scope:
        scope = current_scope.get()
        return scope if scope and scope.strands is self else self.root

    def running(self) -> Strand | None:
        strand = running.driver
        return strand if type(strand) is Strand and strand.scope.strands is self else None

    def fork(self, parent: Scope, coroutine: Any, site: frames.Site) -> Strand:
        starter = self.running()
        is_own = frames.is_own(site.frame, self.package) if site.frame else bool(starter and starter.is_own)
        line = frames.line_of(site.frame) if site.frame else starter.line if starter else None
        self.activity += 1
        # Up to Python 3.11, wait_for makes a task. Later it does not, and an upgrade must not rename any step.
        if site.function == asyncio.wait_for.__name__ and not self.journal.past.began_in_format_1:
            return Strand(coroutine, parent, is_own=is_own, line=line)
        name = getattr(coroutine, "__name__", "task")
        scope = Scope(self, f"{parent.path}/{name}#{parent.forks[name]}", parent)
        scope.failures_before = self.count_failures()
        strand = Strand(coroutine, scope, is_own=is_own, line=line)
        strand.has_own_scope = strand.is_new = True
        if not parent.unstarted and self.journal.past.starts:
            has_a_set = site.frame is not None and loops.has_a_set(site.frame)
            parent.may_shuffle = has_a_set or site.function == asyncio.as_completed.__name__
        parent.forks[name] += 1
        parent.unstarted.append(strand)
        self.paths.add(strand.scope.path)
        return strand

    def adopt(self, task: asyncio.Task[Any], strand: Strand) -> None:
        self.live[task] = strand
        task.add_done_callback(self._forget)

    def begin(self, first: Strand) -> None:
        """Called as each task begins. The first of a group that was started together fixes the names of them all."""
        parent = first.scope.parent
        if parent is None or first.is_settled:
            return
        together, parent.unstarted = parent.unstarted, []
        for strand in together:
            strand.is_settled = True
        if len(together) < 2 or not self.is_open:
            return
        paths = [strand.scope.path for strand in together]
        key, (traits, plain) = min(paths), siblings.describe([strand.coroutine for strand in together])
        if (recorded := self.journal.past.starts.get(key)) is None:
            self.journal.unsaved.starts[key] = traits
        else:
            # With no sign of a set, tasks that differ only in a new UUID or the time are taken to keep their order.
            order, doubtful = siblings.recognise(traits, recorded, None if parent.may_shuffle else plain)
            for index in doubtful:
                together[index].scope.is_in_doubt = True
            if order != sorted(order):
                self._reorder(together, traits, order)

    def is_blocked(self, strand: Strand) -> bool:
        """Whether the task is waiting for the run itself, and not for a socket, say. When in doubt, returns False."""
        awaited = strand.awaited
        if awaited is None or awaited.done():
            return False
        if strand.in_call:
            return awaited is strand.held_on
        if isinstance(awaited, asyncio.Task):
            return awaited in self.live
        return strand.sleeps or frames.waits_within(strand, self._agent, self.package)

    def outside(self) -> list[Scope]:
        """The scopes of the tasks that are outside any call and waiting for a socket, a thread or the like."""
        return [strand.scope for strand in self.live.values() if not (strand.in_call or self.is_blocked(strand))]

    def all_blocked(self) -> bool:
        return all(map(self.is_blocked, self.live.values()))

    def are_idle(self) -> bool:
        return all(self.is_blocked(strand) or strand.awaited in self.idle_hosts for strand in self.live.values())

    def close(self) -> None:
        """Stops making strands of new tasks.

        A library may keep an agent's context for ever, as in a pooled connection.
        """
        self.is_open = False

    def release(self) -> None:
        self.set_timer, self.root.ended, self.root.unstarted = None, [], []
        self.root = Scope(weakref.proxy(self), "", None)

    def _reorder(self, together: list[Strand], traits: list[Traits], order: list[int]) -> None:
        paths: dict[str, deque[str]] = {}
        for strand, each in zip(together, traits, strict=True):
            paths.setdefault(each[siblings.NAME], deque()).append(strand.scope.path)
        loop = asyncio.get_running_loop()
        for index in order:
            strand = together[index]
            strand.scope.rename(paths[traits[index][siblings.NAME]].popleft())
            strand.go_ahead = loop.create_future()
            loop.call_soon(_let_go, strand.go_ahead)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        strand = self.live.pop(task)
        self.activity += 1
        self.endings += 1
        self.on_end(strand.scope if strand.has_own_scope and not task.cancelled() else None)


def _let_go(go_ahead: asyncio.Future[None]) -> None:
    if not go_ahead.done():
        go_ahead.set_result(None)
