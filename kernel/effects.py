"""What a plugin undoes at its end: functions to call, and context managers to leave."""

import contextlib
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, TypeVar

import trio

from snaffle.kernel.errors import PluginError, Stuck, Unloaded, name_of, ungroup
from snaffle.kernel.state import Scope
from snaffle.kernel.tasks import Task

T = TypeVar("T")


class Cleanup:
    """A function to call once: at unload, after the plugin's tasks have ended, or earlier by `undo`."""

    __slots__ = ("_fn", "_scope", "_task")

    def __init__(self, scope: Scope, fn: Callable[[], object], label: str) -> None:
        self._scope, self._fn = scope, fn
        self._task: Task[object] | None = None
        scope.cleanups[self] = label

    def undo(self) -> None:
        """Call the function. If it is async, it goes on in a task that has a deadline."""
        scope, life = self._scope, self._scope.life
        if (name := scope.cleanups.pop(self, None)) is None:
            return
        try:
            pending = self._fn()
            if pending is None or not inspect.isawaitable(pending):
                return
        except BaseException as error:
            return life.report(scope, life.contain(error), f"cleanup {name}")
        label, deadline = f"cleanup {name}", trio.current_time() + life.timeout
        self._task = Task(
            scope, label, lambda: pending, self._ended, in_nursery=False, patient=True, deadline=deadline
        )

    async def aclose(self) -> None:
        """Call the function, and wait until it has ended."""
        self.undo()
        await (self._task.aclose() if self._task else trio.lowlevel.checkpoint())

    def _ended(self, error: Exception | None) -> None:
        scope, task = self._scope, self._task
        assert task
        if error is None and task.cancel_scope.cancelled_caught:
            error = Stuck(f"{scope.node.name}: {task.label} was cancelled after {scope.life.timeout:g} s.")
        if error is not None:
            scope.life.report(scope, error, task.label)


class Effect(Generic[T]):
    """A context manager that a plugin holds. Await this to enter it and get its value.

    It is entered and left by a `with` block in a task of its own, as a nursery or a cancel scope inside it
    requires. That task shares the context variables of the one that awaited the effect.
    """

    def __init__(
        self, scope: Scope, manager: AbstractContextManager[T] | AbstractAsyncContextManager[T]
    ) -> None:
        self._scope = scope
        self._label = f"effect {name_of(getattr(manager, 'func', type(manager)))}"
        self._cleanup: Cleanup | None = None
        self._error: BaseException | None = None
        self._settled, self._released, self._left = trio.Event(), trio.Event(), trio.Event()
        self._block = trio.CancelScope()
        self._entering = self._enter(manager)  # Made now, so that Python warns if it is never awaited.
        scope.unawaited_effects += (self._entering,)

    def __await__(self) -> Generator[Any, None, T]:
        return self._entering.__await__()

    def undo(self) -> None:
        """Have the context manager left now, and not at unload."""
        if self._cleanup:
            self._cleanup.undo()

    async def aclose(self) -> None:
        """Leave the context manager now, and wait until that is done."""
        await (self._cleanup.aclose() if self._cleanup else trio.lowlevel.checkpoint())

    async def _enter(self, manager: Any) -> T:
        scope, name = self._scope, self._scope.node.name
        scope.unawaited_effects = tuple(
            each for each in scope.unawaited_effects if each is not self._entering
        )
        if not scope.in_setup():  # A cancelled setup may have just acquired what needs undoing.
            scope.admit("effect")
        if not (hasattr(manager, "__aenter__") or hasattr(manager, "__enter__")):
            advice = " To call a function on unload, use ctx.defer()." if callable(manager) else ""
            raise PluginError(f"{name}: ctx.effect() takes a context manager, not {manager!r}.{advice}")
        self._holder = Task(scope, self._label, lambda: self._hold(manager), self._ended, in_nursery=False)
        assert self._holder.task
        self._holder.task.context = trio.lowlevel.current_task().context
        try:
            await self._settled.wait()
        except BaseException:
            self._holder.undo()
            self._give_up()
            raise
        if not self._cleanup:
            await self._holder.result()
        if not self._cleanup or self._holder.cancel_scope.cancel_called:
            raise Unloaded(f"{name} was unloaded while it entered its {self._label}.")
        scope.admit("effect")
        return self._value

    async def _hold(self, manager: Any) -> None:
        with self._block:
            if hasattr(manager, "__aenter__"):
                async with manager as value:
                    await self._stay(value)
            else:
                with manager as value:
                    await self._stay(value)

    async def _stay(self, value: T) -> None:
        """Be the body of the `with` block: wait for the cleanup's turn, then end as the plugin did."""
        if not self._scope.work.pop(self._holder, None):
            raise Unloaded(f"{self._scope.node.name} was unloaded while it entered its {self._label}.")
        # From here it is a cleanup and not a task, and is left in good order even if a cancellation came
        # too late to stop it being entered.
        self._block.shield = True
        self._value, self._cleanup = value, Cleanup(self._scope, self._leave, self._label)
        if self._holder.cancel_scope.cancel_called:
            self._give_up()
        self._settled.set()
        await self._released.wait()
        if self._error is not None:
            raise self._error

    def _give_up(self) -> None:
        """Leave a manager whose value never reached the plugin."""
        self._error = Unloaded(f"{self._scope.node.name} was cancelled while it entered its {self._label}.")
        self.undo()

    async def _leave(self) -> None:
        if self._scope.error is not None:
            self._error = self._scope.error
        with contextlib.ExitStack() as stack:
            if self._error is not None:  # Its traceback should show where the plugin raised it, and no more.
                stack.callback(self._error.with_traceback, self._error.__traceback__)
            self._released.set()
            self._block.deadline = trio.current_effective_deadline()
            with trio.CancelScope(shield=True):
                await self._left.wait()
        await trio.lowlevel.checkpoint_if_cancelled()

    def _ended(self, error: Exception | None) -> None:
        self._settled.set()
        self._left.set()
        if self._cleanup and error is not None and (self._error is None or error is not ungroup(self._error)):
            life = self._scope.life
            (life.report if self._released.is_set() else life.fail)(self._scope, error, self._label)
