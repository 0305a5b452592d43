"""Who may execute a thread's active run, and when. This state is stored beside the thread, not in its log."""

from typing import Any, Literal

from msgspec import Struct

from threadline.core import events as e
from threadline.core.decision import Decision
from threadline.core.messages import Ending

# How long a new run waits for the task of the run that it replaced to unwind.
UNWIND_GRACE_SECONDS = 2.0
# A run that takes its process down must not do so for ever.
MAX_CRASHES_WITHOUT_PROGRESS = 5

OnCrash = Literal["resume", "fail"]


def need(agent: str, version: str | None) -> str:
    """What a worker must have in order to claim a run. One that has not begun can take any version."""
    return agent if version is None else f"{agent}@{version}"


class Schedule(Struct, kw_only=True, omit_defaults=True):
    run_id: str | None = None
    worker: str | None = None
    token: str | None = None  # Random for each attempt. Only its holder may write for the run.
    on_crash: OnCrash = "resume"
    ready_at: float | None = None  # Since when the run has wanted a worker.
    resume_reason: e.ResumeReason | None = None
    crashes: int = 0
    elapsed_seconds: float = 0.0
    unwinding_token: str | None = None
    unwinding_until: float = 0.0

    @property
    def due_at(self) -> float | None:
        """When a worker may claim the run."""
        return None if self.ready_at is None else max(self.ready_at, self.unwinding_until)

    def follow(self, decision: Decision) -> "Schedule":
        """The schedule after `decision`. Ending a run revokes its token in the same commit."""
        active = decision.thread.active
        run_id = active.id if active else None
        if run_id == self.run_id:
            is_parked = active and self.token is None and self.ready_at is None
            if is_parked and any(isinstance(event, e.RequestClosed) for event in decision.events):
                self.ready_at = decision.now
            return self
        return Schedule(
            run_id=run_id,
            ready_at=decision.now if active else None,
            unwinding_token=self.token or self.unwinding_token,
            unwinding_until=decision.now + UNWIND_GRACE_SECONDS if self.token else self.unwinding_until,
        )

    def claim(self, decision: Decision, worker: str, token: str, version: str, on_crash: OnCrash) -> bool:
        """Gives the run to a new attempt, if it is due."""
        run = decision.thread.active
        if run is None or self.due_at is None or self.due_at > decision.now:
            return False
        if run.record.version is None:
            run.record.version = version
            decision.changed_runs[run.id] = run.record
        if self.resume_reason:
            decision.emit(e.RunResumed(run_id=run.id, attempt=run.record.attempt + 1, reason=self.resume_reason))
        self.worker, self.token, self.on_crash, self.ready_at = (worker, token, on_crash, None)
        return True

    def recover(self, decision: Decision) -> None:
        """Takes the run from a dead worker, so that it is claimed like any other."""
        self.crashes += 1
        if self.crashes < MAX_CRASHES_WITHOUT_PROGRESS:
            self.hand_over(decision, "crash", self.elapsed_seconds)
        else:
            message = f"The server died during this run {self.crashes} times, with no progress in between."
            self.finish(decision, "failed", e.RunError("too_many_attempts", message))

    def hand_over(self, decision: Decision, reason: e.ResumeReason, elapsed_seconds: float) -> None:
        if self.on_crash == "fail":
            message = "The server stopped during this run, and its agent is set not to resume."
            self.finish(decision, "failed", e.RunError("worker_lost", message))
            return
        self.worker = self.token = None
        self.ready_at, self.resume_reason, self.elapsed_seconds = (decision.now, reason, elapsed_seconds)

    def park(self, decision: Decision, request_ids: list[str], elapsed_seconds: float) -> None:
        """Sets the run aside until a request closes, which one of these may have done already."""
        self.worker = self.token = None
        self.resume_reason, self.elapsed_seconds, self.crashes = "answered", elapsed_seconds, 0
        self.ready_at = None if set(request_ids) <= decision.thread.requests.keys() else decision.now

    def finish(self, decision: Decision, status: Ending, error: e.RunError | None, result: Any = None) -> None:
        """Ends the run on behalf of an attempt that has no task left to unwind."""
        self.worker = self.token = None
        self.abort(decision, status, error, result)

    def abort(self, decision: Decision, status: Ending, error: e.RunError | None, result: Any = None) -> None:
        assert decision.thread.active
        decision.finish(decision.thread.active, status, error, result)
        decision.start_next()

    def unwound(self) -> None:
        self.unwinding_token, self.unwinding_until = None, 0.0
