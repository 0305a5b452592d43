"""Threadline: durable runs for AI agents.

This package and `threadline.agents` are public. Every other module may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from threadline.app import App
    from threadline.core.commands import Receipt
    from threadline.core.errors import RunFailed, ThreadlineError
    from threadline.core.messages import Message
    from threadline.runtime.run import Run

__all__ = ["App", "Message", "Receipt", "Run", "RunFailed", "ThreadlineError"]

# Imported on first use, so that a client loads none of the server.
_MODULE_BY_NAME = {
    "App": "app",
    "Message": "core.messages",
    "Receipt": "core.commands",
    "Run": "runtime.run",
    "RunFailed": "core.errors",
    "ThreadlineError": "core.errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'threadline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"threadline.{_MODULE_BY_NAME[name]}"), name)
