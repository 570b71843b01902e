"""What runs on a plugin's behalf: calls in their caller's task, and tasks of its own.

Unloading cancels all of it and waits for it. Together, a plugin's tasks are its nursery. They are
shielded system tasks and not children of a `trio.Nursery`, because trio cancels a nursery's children
all at once and waits for them forever, while plugins must stop in order and by a deadline.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio

from snaffle.kernel.errors import Unloaded, ungroup

if TYPE_CHECKING:
    from snaffle.kernel.context import Context

T = TypeVar("T")

_waiting_for_thread = contextvars.ContextVar[trio.lowlevel.Task]("snaffle thread")


class Work:
    __slots__ = ("label", "overdue", "scope", "task")

    def __init__(self, label: str, scope: trio.CancelScope, task: trio.lowlevel.Task) -> None:
        self.label = label
        self.scope = scope
        self.task = task
        self.overdue = False
        """It has already outstayed one deadline, so an unload need not wait for it again."""

    def _interrupt(self, by: Context) -> None:
        self.scope.cancel()

    def _abandon(self) -> None:
        self.scope.cancel()


class Call(Work):
    """A stretch of the caller's task that is spent inside a plugin."""

    __slots__ = ("_ctx",)

    def __init__(self, ctx: Context, label: str) -> None:
        super().__init__(label, trio.CancelScope(), trio.lowlevel.current_task())
        self._ctx = ctx

    @trio.lowlevel.enable_ki_protection
    def __enter__(self) -> None:
        self._ctx._admit(self.label)
        self._ctx._work[self] = self
        self.scope.__enter__()

    @trio.lowlevel.enable_ki_protection
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._ctx._leave(self)
        if self.scope.__exit__(kind, error, traceback) and kind:
            raise Unloaded(f"{self._ctx.name} was unloaded during its {self.label}.") from None


class Task(Work, Generic[T]):
    """A handle on one of a plugin's tasks."""

    __slots__ = ("_ctx", "_done", "_error", "_patient", "_value")

    def __init__(
        self,
        ctx: Context,
        label: str,
        run: Callable[[], Awaitable[T]],
        on_end: Callable[[BaseException | None], None] | None = None,
        *,
        patient: bool = False,
        deadline: float = math.inf,
    ) -> None:
        """A `patient` task is waited for but not cancelled: a cleanup, or the wait for a thread."""
        self._ctx = ctx
        self._patient = patient
        self._done = trio.Event()
        self._value: tuple[T] | None = None
        self._error: BaseException | None = None
        task = trio.lowlevel.spawn_system_task(
            self._main, run, on_end, name=f"{ctx.name}: {label}", context=contextvars.copy_context()
        )
        super().__init__(label, trio.CancelScope(deadline=deadline, shield=True), task)
        ctx._work[self] = ctx._life.tasks[task] = self

    def undo(self) -> None:
        """Cancel the task."""
        if not self._patient:
            self.scope.cancel()

    async def aclose(self) -> None:
        """Cancel the task, and wait until it has ended."""
        self.undo()
        await self._done.wait()

    async def stop(self, grace: float) -> bool:
        """Cancel the task and say whether it ended within `grace` seconds. Works in a cancelled scope."""
        with trio.move_on_after(grace, shield=True) as waiting:
            await self.aclose()
        self.overdue = waiting.cancelled_caught
        return not self.overdue

    async def result(self) -> T:
        """Wait for the task's value or exception. Raises `Unloaded` if it was cancelled."""
        await self._done.wait()
        if self._error is not None:
            raise self._error
        if self._value is None:
            raise Unloaded(f"{self._ctx.name} was unloaded during its {self.label}.")
        return self._value[0]

    def _interrupt(self, by: Context) -> None:
        self.undo()

    def _abandon(self) -> None:
        self.scope.cancel()
        self._done.set()

    async def _main(
        self, run: Callable[[], Awaitable[T]], on_end: Callable[[BaseException | None], None] | None
    ) -> None:
        life = self._ctx._life
        try:
            with self.scope:
                self._value = (await _interruptible(run),)
        except BaseException as raised:
            self._error = life.contain(ungroup(raised))
        del life.tasks[self.task]
        self._ctx._work.pop(self, None)
        self._done.set()
        if on_end:
            on_end(self._error)
        if not self._ctx._open:
            life.advance(self._ctx._plugin)


@trio.lowlevel.disable_ki_protection
async def _interruptible(run: Callable[[], Awaitable[T]]) -> T:
    return await run()


@trio.lowlevel.disable_ki_protection
def call_interruptibly(fn: Callable[..., T], arguments: dict[str, Any]) -> T:
    """Let Ctrl-C reach a plugin's code, although the kernel's code around it is protected."""
    return fn(**arguments)


async def in_thread(fn: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
    _waiting_for_thread.set(trio.lowlevel.current_task())
    # In a list, as trio refuses a coroutine for a value, and a lambda may return one for its caller to await.
    return (await trio.to_thread.run_sync(lambda: [fn()], abandon_on_cancel=True, limiter=limiter))[0]


def lineage(task: trio.lowlevel.Task | None = None) -> set[trio.lowlevel.Task]:
    """Return a task, by default the current one, and the tasks that are waiting for it to end.

    Those are the ones whose nurseries it runs in, and the one whose thread called `trio.from_thread.run`.
    """
    tasks = {task := task or trio.lowlevel.current_task()}
    if waiting := task.context.get(_waiting_for_thread):
        tasks.add(waiting)
    while task.parent_nursery:
        tasks.add(task := task.parent_nursery.parent_task)
    return tasks
