"""What runs on a plugin's behalf: tasks of its own, and calls into it from other tasks."""

import contextvars
import math
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Generic, TypeVar

import trio

from snaffle.kernel.errors import Unloaded, ungroup
from snaffle.kernel.state import Scope, Work, thread_waiter

T = TypeVar("T")


class Visit(Work):
    """A `with` block that the caller's task spends inside a plugin. `Context.call` makes one."""

    def __init__(self, scope: Scope, label: str) -> None:
        super().__init__(label, trio.CancelScope(), trio.lowlevel.current_task())
        self._scope = scope

    @trio.lowlevel.enable_ki_protection
    def __enter__(self) -> None:
        self._scope.admit(self.label)
        self._scope.work[self] = self
        self.cancel_scope.__enter__()

    @trio.lowlevel.enable_ki_protection
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scope.leave(self)
        if self.cancel_scope.__exit__(kind, error, traceback) and kind:
            raise Unloaded(f"{self._scope.node.name} was unloaded during its {self.label}.") from None


class Task(Work, Generic[T]):
    """A handle on one of a plugin's tasks, from `Context.spawn` or `Context.submit`."""

    def __init__(
        self,
        scope: Scope,
        label: str,
        run: Callable[[], Awaitable[T]],
        on_end: Callable[[Exception | None], None] | None = None,
        *,
        in_nursery: bool = True,
        patient: bool = False,
        deadline: float = math.inf,
    ) -> None:
        """Start `run`. Effects and cleanups outlive the plugin's nursery, so they are not `in_nursery`.

        A `patient` task is waited for but not cancelled: a cleanup, or the wait for a thread.
        """
        super().__init__(label, trio.CancelScope(deadline=deadline, shield=True), None)
        self._scope, self._run, self._on_end, self._patient = scope, run, on_end, patient
        self._done = trio.Event()
        self._value: tuple[T] | None = None
        self._error: Exception | None = None
        scope.work[self] = self
        scope.life.task_count += 1
        name = f"{scope.node.name}: {label}"
        if in_nursery:
            scope.life.nursery_of(scope).start_soon(self._main, name)
        else:
            self.task = trio.lowlevel.spawn_system_task(
                self._main, name=name, context=contextvars.copy_context()
            )

    def undo(self) -> None:
        """Cancel the task."""
        if not self._patient:
            self.cancel_scope.cancel()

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
            raise Unloaded(f"{self._scope.node.name} was unloaded during its {self.label}.")
        return self._value[0]

    def interrupt(self, by: Scope) -> None:
        """Cancel the task, as its plugin is stopping."""
        self.undo()

    def abandon(self) -> None:
        """Release those who wait for the task, as the kernel has given up on it."""
        self.cancel_scope.cancel()
        self._done.set()

    @trio.lowlevel.enable_ki_protection
    async def _main(self) -> None:
        scope, life, run, on_end = self._scope, self._scope.life, self._run, self._on_end
        del self._run, self._on_end  # A handle that is kept must not keep the task's arguments alive.
        self.task = trio.lowlevel.current_task()
        life.owners[self.task] = scope
        try:
            with self.cancel_scope:
                self._value = (await _interruptibly(run),)
        except BaseException as raised:
            self._error = life.contain(ungroup(raised))
        del life.owners[self.task]
        life.task_count -= 1
        scope.work.pop(self, None)
        self._done.set()
        if on_end:
            on_end(self._error)
        if not scope.open:
            life.advance(scope.node)


@trio.lowlevel.disable_ki_protection
async def _interruptibly(run: Callable[[], Awaitable[T]]) -> T:
    """Let Ctrl-C reach a plugin's code, although the kernel's code around it is protected."""
    return await run()


async def run_in_thread(fn: Callable[[], T]) -> T:
    """Call `fn` in a worker thread, which `lineage` can trace back to the current task."""
    thread_waiter.set(trio.lowlevel.current_task())
    limiter = trio.CapacityLimiter(1)  # Its own, so that it never queues behind threads that hang.
    # In a list, as trio refuses a coroutine for a value, and a lambda may return one for its caller to await.
    return (await trio.to_thread.run_sync(lambda: [fn()], abandon_on_cancel=True, limiter=limiter))[0]
