"""Finding the user's `App` from `MODULE:APP`."""

import importlib
import sys
import traceback
from pathlib import Path

from threadline.app import App
from threadline.core.errors import StartupError


def load_app(target: str) -> App:
    """Takes `module:name` or `path/to/file.py:name`. The name defaults to `app`."""
    module_name, _, attribute = target.rpartition(":") if ":" in target else (target, "", "")
    sys.path.insert(0, str(Path.cwd()))
    if module_name.endswith(".py") or "/" in module_name:
        path = Path(module_name).resolve()
        sys.path.insert(0, str(path.parent))
        module_name = path.stem
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise StartupError(f"Cannot import {module_name!r}: {_describe(error, module_name)}") from None
    app = getattr(module, attribute or "app", None)
    if isinstance(app, App):
        return app
    found = [f"{module_name}:{name}" for name, value in vars(module).items() if isinstance(value, App)]
    advice = f"Did you mean {found[0]}?" if found else "Create one with `app = threadline.App()`."
    raise StartupError(f"{module_name!r} has no Threadline app named {attribute or 'app'!r}. {advice}")


def _describe(error: Exception, module_name: str) -> str:
    """One line: the error, and the place in the user's code that raised it."""
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return f"there is no such module in {sys.path[0]}, or among the installed packages."
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
