"""Declaring tools."""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Tool(Generic[_P, _R]):
    """A function for `run.call`. Calling it directly, as a unit test might, just calls the function."""

    def __init__(self, function: Callable[_P, _R], *, approval: bool, repeatable: bool) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self.approval = approval
        self.repeatable = repeatable

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.function(*args, **kwargs)

    def _show(self, result: Any) -> Any:
        """What the tool part holds of the recorded result."""
        return result


@overload
def tool(function: Callable[_P, _R], /, *, approval: bool = False, repeatable: bool = False) -> Tool[_P, _R]: ...


@overload
def tool(*, approval: bool = False, repeatable: bool = False) -> Callable[[Callable[_P, _R]], Tool[_P, _R]]: ...


def tool(function: Any = None, /, *, approval: bool = False, repeatable: bool = False) -> Any:
    """Declares a tool: a step that the user sees.

    With `approval`, a person must approve each call. With `repeatable`, a call that a crash cut short is made again;
    without, it raises `ToolOutcomeUnknown`.
    """
    declare = functools.partial(Tool, approval=approval, repeatable=repeatable)
    return declare if function is None else declare(function)
