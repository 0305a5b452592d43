"""Finding runs that are due, claiming them within each agent's limit, and taking over from dead workers.

The store is the only queue. A notification does no more than bring the next look at it forward.
"""

import asyncio
import contextlib
import contextvars
import functools
import logging
import math
import secrets
from collections.abc import Coroutine, Iterable
from typing import Any

from threadline.engine import Engine
from threadline.runtime.agent import Agent
from threadline.runtime.attempt import Attempt
from threadline.runtime.retries import persistently
from threadline.store import threads
from threadline.store.threads import ThreadRow

_logger = logging.getLogger("threadline")
_POLL_SECONDS = 1.0
_CLAIMS_PER_LOOK = 256
_HAND_OVER_SECONDS = 3.0


class Worker:
    def __init__(self, engine: Engine, agents: Iterable[Agent]) -> None:
        self.id = secrets.token_hex(8)
        self._engine = engine
        self._agents = {agent.name: agent for agent in agents}
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._look_at = dict.fromkeys(self._agents, 0.0)  # When to look for each agent's runs, in loop time.
        self._slots_taken = dict.fromkeys(self._agents, 0)
        self._claiming: set[str] = set()  # Threads.
        self._tokens: set[str] = set()  # Of attempts, and of claims in flight.
        self._attempts: dict[str, Attempt] = {}  # By thread.
        self._tasks: set[asyncio.Task[None]] = set()
        self._draining = False
        engine.commits.listeners.append(self._on_commit)
        self._scheduler = self._loop.create_task(self._schedule(), context=contextvars.Context())

    def drain(self) -> None:
        """Stops claiming, and gives up each run so that it resumes at once elsewhere, or at the next start."""
        self._draining = True
        self._scheduler.cancel()
        for attempt in self._attempts.values():
            attempt.hand_over()

    async def close(self) -> None:
        self.drain()
        await asyncio.wait([self._scheduler, *self._tasks], timeout=_HAND_OVER_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_commit(self, row: ThreadRow) -> None:
        attempt = self._attempts.get(row.thread.id)
        if attempt and attempt.token != row.schedule.token:
            attempt.revoke()
        if row.thread.active and row.schedule.due_at is not None:
            self._look_soon(row.thread.active.record.agent)

    def _look_soon(self, name: str) -> None:
        if name in self._look_at:
            self._look_at[name] = 0.0
            self._wake.set()

    async def _schedule(self) -> None:
        poll_at = 0.0
        while True:
            self._wake.clear()
            try:
                if self._loop.time() >= poll_at:
                    poll_at = self._loop.time() + _POLL_SECONDS
                    self._look_at = dict.fromkeys(self._agents, 0.0)
                    await persistently(self._recover_orphans)
                await persistently(self._claim_due_runs)
            except Exception:
                _logger.exception("Could not look for runs to execute. Trying again shortly.")
                await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(min(poll_at, *self._look_at.values())):
                    await self._wake.wait()

    async def _recover_orphans(self) -> None:
        async with self._engine.log.store.read() as transaction:
            held = await threads.list_held(transaction)
        for token, thread_id in held.items():
            if token not in self._tokens:
                self._spawn(persistently(functools.partial(self._engine.attempts.recover, thread_id, token)))

    async def _claim_due_runs(self) -> None:
        for name, agent in self._agents.items():
            if self._look_at[name] > self._loop.time():
                continue
            self._look_at[name] = math.inf
            free = min(_CLAIMS_PER_LOOK, (agent.concurrency or math.inf) - self._slots_taken[name])
            if free <= 0:
                continue
            async with self._engine.log.store.read() as transaction:
                now = await transaction.now()
                due = await threads.list_due(transaction, name, int(free) + len(self._claiming))
            for thread_id, due_at in due:
                if due_at > now or free == 0:
                    self._look_at[name] = min(self._look_at[name], self._loop.time() + due_at - now)
                    break
                if thread_id not in self._claiming:
                    free -= 1
                    self._claiming.add(thread_id)
                    self._slots_taken[name] += 1
                    self._spawn(self._execute(thread_id, agent))
            if free == 0:
                self._look_soon(name)

    async def _execute(self, thread_id: str, agent: Agent) -> None:
        attempt, token = None, secrets.token_hex(16)
        self._tokens.add(token)
        try:
            attempt = await self._claim(thread_id, agent, token)
            if attempt:
                await attempt.execute()
        finally:
            if attempt and self._attempts.get(thread_id) is attempt:
                del self._attempts[thread_id]
            self._tokens.discard(token)
            self._slots_taken[agent.name] -= 1
        if agent.concurrency or attempt is None:
            self._look_soon(agent.name)

    async def _claim(self, thread_id: str, agent: Agent, token: str) -> Attempt | None:
        try:
            claim = await persistently(
                lambda: self._engine.attempts.claim(thread_id, self.id, token, agent.name, agent.on_crash)
            )
        finally:
            self._claiming.discard(thread_id)
        if claim is None:
            return None
        attempt = self._attempts[thread_id] = Attempt(self._engine, agent, claim)
        if self._draining:
            attempt.hand_over()
        return attempt

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _logger.error("A run could not be executed. It will be taken over.", exc_info=error)
