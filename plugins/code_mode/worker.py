"""The process in which one piece of code runs. It can reach nothing but what its host answers."""

import contextlib
import os
import re
import signal
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import attrs
import pydantic_monty as monty
import trio

from snaffle.kernel import ungroup
from snaffle.support.threads import in_thread

T = TypeVar("T")

_FILE = re.compile(r'File "<python-input-\d+>", line')


class CodeFailed(Exception):
    """The code raised, or passed a limit. The message is for the model."""


@attrs.frozen
class Limits:
    """What one run may use."""

    seconds: float
    memory_mb: int
    calls: int


class Worker:
    """Runs pydantic-monty's blocking steps in a thread, and kills the process to interrupt one."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._held = contextlib.ExitStack()
        self._pid: int | None = None
        self._stepping = False

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[monty.MontySession]:
        """Start the process, which is gone when the block ends."""
        try:
            session = await self.step(self._start)
            async with trio.open_nursery() as nursery:
                await nursery.start(self._kill_when_cancelled)
                yield session
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(self._held.close)

    async def step(self, advance: Callable[[], T]) -> T:
        """Let the code go on until it needs its host. Raises `CodeFailed` if it fails."""
        self._stepping = True
        try:
            return await in_thread(advance)
        except monty.MontyError as error:
            await trio.lowlevel.checkpoint_if_cancelled()  # It may have failed because it was killed.
            raise CodeFailed(_explain(error)) from None
        finally:
            self._stepping = False

    def _start(self) -> monty.MontySession:
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": self._limits.seconds,
            "max_memory": self._limits.memory_mb << 20,
            "max_suspensions": 10 * self._limits.calls + 10_000,  # Each wait, sleep and import is one too.
        }
        pool = self._held.enter_context(monty.Monty(min_processes=0, max_processes=1))
        session = self._held.enter_context(pool.checkout(limits=limits, os_policy={"sleep": "call_host"}))
        session.feed_run("import asyncio")
        self._pid = session.worker_pid
        return session

    async def _kill_when_cancelled(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        try:
            await trio.sleep_forever()
        finally:
            if self._stepping and self._pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)


def _explain(error: monty.MontyError) -> str:
    if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
        return _FILE.sub("At line", error.display())
    return f"The code was stopped: {error}"
