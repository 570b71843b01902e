"""What a plugin has done, in the form that undoes it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import trio

from snaffle.kernel.errors import PluginError, Stuck, Unloaded
from snaffle.kernel.work import Task

if TYPE_CHECKING:
    from snaffle.kernel.context import Context

T = TypeVar("T")


class Handle(Protocol):
    """Every registration returns one. Undoing twice is harmless."""

    def undo(self) -> None:
        """Undo it now. Whatever part has to wait goes on in the background."""

    async def aclose(self) -> None:
        """Undo it, and wait until that is done."""


class Registration:
    """An entry in some registry. All of a plugin's are withdrawn at once, before its tasks are cancelled."""

    __slots__ = ("_ctx", "_withdraw", "kind", "label")

    def __init__(self, ctx: Context, kind: str, label: str, withdraw: Callable[[Any], object]) -> None:
        ctx._admit(kind)
        self._ctx = ctx
        self._withdraw = withdraw
        self.kind = kind
        self.label = label
        ctx._registrations[self] = None

    def undo(self) -> None:
        if self in self._ctx._registrations:
            del self._ctx._registrations[self]
            try:
                self._withdraw(self)
            except BaseException as error:
                self._ctx.report(self._ctx._life.contain(error), f"withdrawal of {self.kind} {self.label}")

    async def aclose(self) -> None:
        self.undo()
        await trio.lowlevel.checkpoint()


class Cleanup:
    """A function to call once: at unload, after the plugin's tasks have ended, or earlier by `undo`."""

    __slots__ = ("_ctx", "_fn", "_task")

    def __init__(self, ctx: Context, fn: Callable[[], object]) -> None:
        self._ctx = ctx
        self._fn = fn
        self._task: Task[object] | None = None
        ctx._cleanups[self] = None

    @property
    def label(self) -> str:
        return f"cleanup {name_of(self._fn)}"

    def undo(self) -> None:
        if self in self._ctx._cleanups:
            del self._ctx._cleanups[self]
            self._run()

    async def aclose(self) -> None:
        self.undo()
        await (self._task.aclose() if self._task else trio.lowlevel.checkpoint())

    def _run(self) -> None:
        ctx = self._ctx
        try:
            pending = self._fn()
        except BaseException as error:
            ctx.report(ctx._life.contain(error), self.label)
            return
        if pending is not None and inspect.isawaitable(pending):
            deadline = trio.current_time() + ctx._life.timeout
            self._task = Task(ctx, self.label, lambda: pending, self._ended, patient=True, deadline=deadline)

    def _ended(self, error: BaseException | None) -> None:
        ctx = self._ctx
        if error:
            ctx.report(error, self.label)
        elif self._task and self._task.scope.cancelled_caught:
            late = Stuck(f"{ctx.name}: {self.label} was cancelled after {ctx._life.timeout:g} s.")
            ctx.report(late, self.label)


class Effect(Generic[T]):
    """A context manager that a plugin holds. Await this to enter it and get its value."""

    __slots__ = ("_cleanup", "_entering")

    def __init__(
        self, ctx: Context, manager: AbstractContextManager[T] | AbstractAsyncContextManager[T]
    ) -> None:
        self._cleanup: Cleanup | None = None
        # Made now, so that Python warns if it is never awaited.
        self._entering = self._enter(ctx, manager)
        ctx._unentered += (self._entering,)

    def __await__(self) -> Generator[Any, None, T]:
        return self._entering.__await__()

    def undo(self) -> None:
        if self._cleanup:
            self._cleanup.undo()

    async def aclose(self) -> None:
        await (self._cleanup.aclose() if self._cleanup else trio.lowlevel.checkpoint())

    async def _enter(self, ctx: Context, manager: Any) -> T:
        ctx._unentered = tuple(other for other in ctx._unentered if other is not self._entering)
        if not ctx._setting_up():
            ctx._admit("effect")
        value: T
        if hasattr(manager, "__aenter__"):
            value, self._cleanup = await _hold(ctx, manager)
        elif hasattr(manager, "__enter__"):
            value = manager.__enter__()
            self._cleanup = Cleanup(ctx, functools.partial(manager.__exit__, None, None, None))
        else:
            advice = " To call a function on unload, use ctx.defer()." if callable(manager) else ""
            raise PluginError(f"{ctx.name}: ctx.effect() takes a context manager, not {manager!r}.{advice}")
        ctx._admit("effect")
        return value


async def _hold(ctx: Context, manager: AbstractAsyncContextManager[T]) -> tuple[T, Cleanup]:
    """Enter and leave `manager` in one task of its own, as any nursery or cancel scope in it requires."""
    settled, released, held = trio.Event(), trio.Event(), trio.CancelScope()
    entered: list[tuple[T, Cleanup]] = []
    label = f"effect {name_of(getattr(manager, 'func', type(manager)))}"

    async def hold() -> None:
        with held:
            async with manager as value:
                if ctx._work.pop(holder, None):
                    # From here it is a cleanup and not a task, and is left in good order even if a
                    # cancellation came too late to stop it being entered.
                    held.shield = True
                    entered.append((value, cleanup := Cleanup(ctx, leave)))
                    if holder.scope.cancel_called:
                        cleanup.undo()
                    settled.set()
                    await released.wait()

    async def leave() -> None:
        released.set()
        held.deadline = trio.current_effective_deadline()
        with trio.CancelScope(shield=True):
            await holder._done.wait()
        await trio.lowlevel.checkpoint_if_cancelled()

    def ended(error: BaseException | None) -> None:
        settled.set()
        if error and entered:
            (ctx.report if released.is_set() else ctx.fail)(error, label)

    leave.__qualname__ = label
    holder = Task(ctx, label, hold, ended)
    try:
        await settled.wait()
    except BaseException:
        (entered[0][1] if entered else holder).undo()
        raise
    if not entered:
        await holder.result()
    if not entered or holder.scope.cancel_called:
        raise Unloaded(f"{ctx.name} was unloaded while it entered its {label}.")
    return entered[0]


def name_of(fn: Callable[..., object] | Awaitable[object]) -> str:
    fn = fn.func if isinstance(fn, functools.partial) else fn
    return str(getattr(fn, "__qualname__", type(fn).__name__)).rpartition("<locals>.")[2]
