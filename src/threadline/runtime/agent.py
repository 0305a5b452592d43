"""An agent: a user's function and the settings that it runs under."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypedDict

from threadline.core.errors import ThreadlineError
from threadline.core.limits import check_id
from threadline.core.schedule import OnCrash
from threadline.runtime.run import Run

AgentFunction = Callable[[Run], Awaitable[Any] | AsyncIterator[str]]


class AgentSettings(TypedDict, total=False):
    name: str
    on_crash: OnCrash
    timeout_seconds: float | None
    idle_seconds: float | None
    concurrency: int | None


@dataclass(frozen=True, kw_only=True)
class Agent:
    function: AgentFunction
    name: str
    on_crash: OnCrash = "resume"
    timeout_seconds: float | None = None
    idle_seconds: float | None = None
    concurrency: int | None = None

    def __post_init__(self) -> None:
        try:
            check_id(self.name, "agent name")
        except ThreadlineError as error:
            raise ValueError(f"{error} Pass one as @app.agent(name=...).") from None
        if not (inspect.iscoroutinefunction(self.function) or inspect.isasyncgenfunction(self.function)):
            raise TypeError(f"Agent {self.name!r} must be defined with `async def`.")
        try:
            inspect.signature(self.function).bind(None)
        except TypeError:
            raise TypeError(f"Agent {self.name!r} must take one argument, the run.") from None
        if self.on_crash not in ("resume", "fail"):
            raise ValueError(f"on_crash must be 'resume' or 'fail', not {self.on_crash!r}.")
        for setting in ("timeout_seconds", "idle_seconds", "concurrency"):
            if (value := getattr(self, setting)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{setting} must be more than zero, or None for no limit. It is {value!r}.")
