"""The tasks of an agent, named so that a later attempt finds the same ones.

A step is known by its place in its own task. Each task that an agent starts is a branch, named after its parent, its
coroutine and how many of that name came before it. So branches may finish in any order without swapping results.
"""

import asyncio
import contextvars
import gc
import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from threadline.core.messages import Part


class Scope:
    """Where an agent's code is running: in a branch, or inside a step, whose tasks all share its scope."""

    def __init__(self, branches: "Branches", path: str, parent: "Scope | None", *, is_step: bool = False) -> None:
        self.branches = branches
        self.path = path
        self.parent = parent
        self.is_step = is_step
        self.has_ended = False
        self.ended: list[Scope] = []  # Branches beneath it that have run to their end.
        self.idempotency_key: str | None = None
        self.step_count = 0
        self.steering_count = 0  # Since the last step.
        self.forks: Counter[str] = Counter()
        self.wait: asyncio.Future[Any] | None = None
        self.open_kind: str | None = None
        self.open_part_id = ""
        # What this scope has written and read that no step's record covers yet.
        self.parts: list[str] = []
        self.steering: dict[str, list[str]] = {}
        # Output that an earlier attempt left standing, and that this one must produce again.
        self.expected: deque[Part] = branches.expected.pop(path, deque())

    def take_ended(self) -> list["Scope"]:
        ended, self.ended = self.ended, []
        return ended

    def lineage(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("threadline_scope", default=None)


class Branches:
    def __init__(
        self, expected: dict[str, deque[Part]], on_change: Callable[[], None], end_part: Callable[[Scope], None]
    ) -> None:
        self._end_part = end_part
        self.expected = expected
        self.root = Scope(self, "", None)
        self.paths = {""}
        self._on_change = on_change
        self._live: dict[asyncio.Task[Any], Scope] = {}
        self.is_open = True

    def current(self) -> Scope:
        scope = current_scope.get()
        return scope if scope and scope.branches is self else self.root

    def fork(self, parent: Scope, name: str) -> Scope:
        scope = Scope(self, f"{parent.path}/{name}#{parent.forks[name]}", parent)
        parent.forks[name] += 1
        self.paths.add(scope.path)
        return scope

    def adopt(self, task: asyncio.Task[Any], scope: Scope) -> None:
        self._live[task] = scope
        task.add_done_callback(self._forget)

    def all_waiting(self) -> bool:
        """Whether every branch is at a wait, or is only waiting for other branches."""
        return all(_is_blocked(task, scope) for task, scope in self._live.items())

    def close(self) -> None:
        """A library may keep an agent's context for ever, in a connection say. It starts no more branches."""
        self.is_open = False

    def _forget(self, task: asyncio.Task[Any]) -> None:
        scope = self._live.pop(task)
        if scope.parent and not task.cancelled():
            self._end_part(scope)
            if scope.parts:  # What the parent writes next comes after them.
                self._end_part(scope.parent)
            scope.parent.ended += [each for each in (scope, *scope.take_ended()) if each.parts or each.steering]
        self._on_change()


@contextmanager
def tracking_branches() -> Iterator[None]:
    """Installs a task factory, which is the only notice that asyncio gives of a new task. Other tasks pass through."""
    loop = asyncio.get_running_loop()
    installed = loop.get_task_factory()
    factory = installed if isinstance(installed, _Factory) else _Factory(installed)
    loop.set_task_factory(factory)
    factory.users += 1
    try:
        yield
    finally:
        factory.users -= 1
        previous = factory.previous
        if factory.users == 0 and loop.get_task_factory() is factory:
            loop.set_task_factory(previous)


class _Factory:
    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.users = 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        context = options.get("context")
        parent = current_scope.get() if context is None else context.get(current_scope)
        if parent is None or parent.is_step or not parent.branches.is_open:
            return self._create(loop, coroutine, options)
        scope = parent.branches.fork(parent, getattr(coroutine, "__name__", "task"))
        context = contextvars.copy_context() if context is None else context.copy()
        context.run(current_scope.set, scope)
        task = self._create(loop, coroutine, options | {"context": context})
        parent.branches.adopt(task, scope)
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> asyncio.Task[Any]:
        if self.previous is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        task: asyncio.Task[Any] = self.previous(loop, coroutine, **options)
        return task


def _is_blocked(task: asyncio.Task[Any], scope: Scope) -> bool:
    """asyncio has no public way to ask what a task awaits, so this looks inside.

    When in doubt the answer is no. The run then keeps its task while it waits, and goes on in place.
    """
    if scope.wait:
        return not scope.wait.done()
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():
        return False
    if isinstance(awaited, asyncio.Task) or type(awaited).__name__ == "_GatheringFuture":
        return True
    frame = _innermost_frame(task)
    if frame is None or frame.f_locals.get("timeout") is not None:
        return False
    module = frame.f_globals.get("__name__")
    return bool(module == "asyncio.taskgroups" or (module == "asyncio.tasks" and frame.f_code.co_name == "_wait"))


def _innermost_frame(task: asyncio.Task[Any]) -> Any:
    frame = None
    link: Any = task.get_coro()
    while link is not None:
        if inspect.iscoroutine(link):
            frame, link = link.cr_frame, link.cr_await
        elif inspect.isasyncgen(link):
            frame, link = link.ag_frame, link.ag_await
        else:  # The object that `async for` awaits has no attribute that leads to its generator.
            link = next(filter(inspect.isasyncgen, gc.get_referents(link)), None)
    return frame
