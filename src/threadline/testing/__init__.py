"""Testing your own agents on the real engine, with a temporary database and no socket."""

from threadline.testing._harness import Harness, RunState

__all__ = ["Harness", "RunState"]
