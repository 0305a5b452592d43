"""Recording a step's exception, and raising its like on a later attempt, so that the same `except` catches it."""

from collections.abc import Iterator
from typing import Any

from threadline.core.limits import as_text, through_json
from threadline.core.steps import RecordedException


def record(exception: Exception) -> RecordedException:
    text = as_text(str(exception))
    attributes = {name: value for name, value in vars(exception).items() if survives_json(value)}
    return RecordedException(
        classes=[_name(kind) for kind in type(exception).__mro__ if issubclass(kind, Exception)],
        text=text,
        arguments=list(exception.args) if survives_json(list(exception.args)) else [text],
        attributes=through_json(attributes, "An exception"),
        members=[record(member) for member in exception.exceptions] if isinstance(exception, ExceptionGroup) else [],
    )


def revive(recorded: RecordedException) -> Exception:
    """An instance of the nearest class that is loaded. Nothing is imported, and no constructor is run."""
    if recorded.members:
        return ExceptionGroup(recorded.text, [revive(member) for member in recorded.members])
    loaded = {_name(kind): kind for kind in _with_subclasses(Exception)}
    exception = Exception(recorded.text)
    for base in (loaded[name] for name in recorded.classes if name in loaded):
        try:
            # Its own __str__ may need attributes that JSON could not hold.
            kind: Any = type(base.__name__, (base,), {"__module__": __name__, "__str__": lambda _: recorded.text})
            exception = kind.__new__(kind)
        except TypeError:  # The class is final, or cannot be made without arguments.
            continue
        break
    exception.args = tuple(recorded.arguments)
    vars(exception).update(recorded.attributes)
    if isinstance(exception, OSError) and len(exception.args) == 2:
        exception.errno, exception.strerror = exception.args
    return exception


def survives_json(value: object) -> bool:
    try:
        return bool(through_json(value, "") == value)
    except (TypeError, ValueError):
        return False


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _with_subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
