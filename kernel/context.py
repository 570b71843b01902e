"""What a plugin acts through. Each setup gets a new context, and unloading closes it for good."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, cast

import attrs

from snaffle.kernel.bus import Dispatcher, Listener
from snaffle.kernel.errors import PluginError, Unloaded
from snaffle.kernel.events import Emit, Gate, Listenable
from snaffle.kernel.handles import Cleanup, Effect, Handle, Registration, name_of
from snaffle.kernel.manifest import Key, Target
from snaffle.kernel.plugin import Plugin, State
from snaffle.kernel.services import Provision
from snaffle.kernel.work import Call, Task, Work, in_thread, lineage

if TYPE_CHECKING:
    from snaffle.kernel.kernel import Kernel

T = TypeVar("T")
L = TypeVar("L", bound=Callable[..., Any])
Args = TypeVarTuple("Args")


@attrs.frozen
class Failure(Emit, name="kernel/error"):
    """An exception that had no caller to go to."""

    plugin: str
    during: str
    error: BaseException


class Context(Dispatcher):
    __slots__ = (
        "_children",
        "_cleanups",
        "_open",
        "_plugin",
        "_registrations",
        "_setup",
        "_stuck",
        "_unentered",
        "_users",
        "_uses",
        "_work",
    )

    def __init__(self, plugin: Plugin, uses: tuple[Provision | None, ...]) -> None:
        self._plugin = plugin
        self._life = plugin._life
        self._listeners = plugin._life.listeners
        self._uses = uses
        """What each of the plugin's needs was given."""
        self._users: dict[Context, None] = {}
        self._children: dict[Plugin, None] = {}
        self._registrations: dict[Registration, None] = {}
        self._cleanups: dict[Cleanup, None] = {}
        self._work: dict[object, Work] = {}
        self._setup: Task[object] | None = None
        self._stuck: tuple[str, ...] = ()
        self._unentered: tuple[Coroutine[Any, Any, object], ...] = ()
        """The effects that have been made and not yet awaited."""
        self._open = True

    @property
    def name(self) -> str:
        return self._plugin.name

    @property
    def kernel(self) -> Kernel:
        return self._life.kernel

    @property
    def closed(self) -> bool:
        """True once the plugin takes no more registrations or calls."""
        return not self._open

    def provide(self, key: Key, value: object) -> Handle:
        """Provide a service under its type. Others see it once this plugin's setup has ended."""
        if not callable(key):
            raise PluginError(f"{self.name}: a service's key is its class, as in ctx.provide(Database, db).")
        self._admit("service", while_draining=False)
        provision = Provision(self, key, value)
        if self._plugin.active:
            self._life.announce(provision)
        return provision

    def on(self, event: type[Listenable[L]], listener: L) -> Handle:
        handle = Listener(self, event, listener)  # type: ignore[arg-type]
        if handle.event.gate:
            self._plugin._gates |= {handle.event.gate}
        return handle

    def keep(self, gate: Gate) -> Handle:
        """Keep `gate` as a listener to one of its events does, without listening."""
        handle = Registration(self, "gate", gate.name, lambda _: None)
        self._plugin._gates |= {gate}
        return handle

    def find(self, key: Callable[..., T]) -> T | None:
        """Return a service if it is there now. The caller is not restarted when it goes: do not keep it."""
        provision = self._life.registry.visible(self._plugin._slot(key))
        return cast(T, provision.given_to(self)) if provision else None

    def spawn(self, async_fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> Task[object]:
        """Start a task in the plugin's nursery. If it raises, the plugin fails."""
        if inspect.iscoroutine(async_fn):
            async_fn.close()
            raise PluginError(f"{self.name}: write ctx.spawn(fn, *args), not ctx.spawn(fn(*args)).")
        label = f"task {name_of(async_fn)}"
        self._admit(label)
        return Task(
            self, label, partial(async_fn, *args), lambda error: self.fail(error, label) if error else None
        )

    def submit(self, label: str, async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> Task[T]:
        """Start a task in the plugin's nursery whose value or exception goes to `await task.result()`."""
        self._admit(label)
        return Task(self, label, partial(async_fn, *args))

    def submit_blocking(self, label: str, fn: Callable[[*Args], T], *args: *Args) -> Task[T]:
        """Like `submit`, in a worker thread. Nothing can cancel a thread, so an unload waits for it."""
        self._admit(label)
        run = partial(in_thread, partial(fn, *args), self._life.threads)
        return Task(self, label, run, patient=True)

    def effect(self, manager: AbstractContextManager[T] | AbstractAsyncContextManager[T]) -> Effect[T]:
        """`value = await ctx.effect(manager)` enters it now. It is left on unload, as a cleanup."""
        return Effect(self, manager)

    def defer(self, cleanup: Callable[[], object]) -> Handle:
        """Call a sync or async function on unload. Cleanups run last first."""
        if not callable(cleanup):
            raise PluginError(f"{self.name}: write ctx.defer(fn), not ctx.defer(fn()).")
        if not self._open and self._setting_up():
            Cleanup(self, cleanup)
        self._admit("cleanup")
        return Cleanup(self, cleanup)

    def plugin(
        self, child: Target, config: object = None, *, name: str | None = None, isolate: Iterable[Key] = ()
    ) -> Plugin:
        """Mount a child plugin. It and its descendants get their own instance of each `isolate` service."""
        plugin = Plugin(self._life, self, child, config, name, isolate)
        self._life.attach(plugin)
        self._life.request(plugin)
        return plugin

    def register(self, withdraw: Callable[[], object], kind: str, label: str) -> Handle:
        """Own an entry in a service's registry. `withdraw` is called the moment calls stop coming in."""
        return Registration(self, kind, label, lambda _: withdraw())

    def call(self, label: str) -> AbstractContextManager[None]:
        """Mark a call into this plugin. Unloading cancels the block, which then raises `Unloaded`."""
        return Call(self, label)

    def report(self, error: BaseException, during: str) -> None:
        """Record an exception in `kernel.errors`, and emit it as a `Failure`."""
        life, failure = self._life, Failure(self.name, during, error)
        life.errors.append(failure)
        if not life.reporting:  # An observer of failures may itself fail.
            life.reporting = True
            try:
                self.emit(failure)
            finally:
                life.reporting = False

    def fail(self, error: BaseException, during: str) -> None:
        """Report an exception, unload this plugin and leave it failed, as a crashed task does."""
        plugin = self._plugin
        if self._open and plugin.state is not State.DRAINING and plugin.error is None:
            plugin.error = error
            self._life.request(plugin, urgent=True)
            if plugin.parent is None:
                self._life.interrupt_host(error)
        elif isinstance(error, Unloaded):
            return  # It only found out that it is on its way out.
        self.report(error, during)

    def _admit(self, what: str, *, while_draining: bool = True) -> None:
        if not self._open or (not while_draining and self._plugin.state is State.DRAINING):
            raise Unloaded(f"{self.name} is unloaded or unloading, so it takes no new {what}.")

    def _setting_up(self) -> bool:
        """Say whether the caller is the setup. A cancelled one may have just acquired what needs undoing."""
        return self._setup is not None and self._setup in self._work and self._setup.task in lineage()

    def _leave(self, token: object) -> None:
        self._work.pop(token, None)
        if not self._open:
            self._life.request(self._plugin)
