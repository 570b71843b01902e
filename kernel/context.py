"""What plugins act through, `Context`, and what their host acts through, `Kernel`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Never, TypeVar, TypeVarTuple, cast

import trio

from snaffle.kernel import waiting
from snaffle.kernel.effects import Cleanup, Effect
from snaffle.kernel.errors import NotReady, PluginError, name_of
from snaffle.kernel.events import Collect, Emit, Event, Failure, Gate, Listenable, Parallel, Serial, Waterfall
from snaffle.kernel.lifecycle import Lifecycle
from snaffle.kernel.manifest import Key, Manifest, Target, key_name, prepare
from snaffle.kernel.plugin import Plugin
from snaffle.kernel.state import REMOVE, STARTING, Handle, Node, Registration, Scope, lineage
from snaffle.kernel.tasks import Task, Visit, run_in_thread

T = TypeVar("T")
L = TypeVar("L", bound=Callable[..., Any])
Args = TypeVarTuple("Args")

_NO_GATES: frozenset[Gate] = frozenset()


class Context:
    """What a plugin acts through. All that it does here is undone when it is unloaded.

    Each setup gets a new context, and unloading closes that for good.

    ```python
    async def apply(ctx: Context) -> None:
        db = await ctx.effect(open_database())
        ctx.provide(Database, db)
        ctx.on(Saved, lambda event: db.touch(event.title))
        ctx.spawn(db.compact_forever)
    ```
    """

    __slots__ = ("__weakref__", "_life", "_scope")

    def __init__(self, life: Lifecycle, scope: Scope) -> None:
        self._life, self._scope = life, scope

    @property
    def name(self) -> str:
        """The plugin's name."""
        return self._scope.node.name

    @property
    def kernel(self) -> Kernel:
        """The kernel, as this plugin sees it. What is registered through it still belongs to the plugin."""
        return Kernel(self._life, self._scope)

    @property
    def closed(self) -> bool:
        """True once the plugin takes no more registrations or calls."""
        return not self._scope.open

    # The two unions add no real case. They make mypy read T off the key alone, also off a protocol, and
    # then check the value against it.
    def provide(self, key: type[T] | Callable[[Never], Never], value: T | Callable[[T], Never]) -> Handle:
        """Provide a service under its type. Others see it once this plugin's setup has ended.

        Raises `PluginError` if `key` is a protocol and `value` lacks one of its members.
        """
        return self._mirrored(self._life.registry.add(self._scope, key, value), key, value)

    def find(self, key: Callable[..., T]) -> T | None:
        """Return a service if it is there now. The plugin is not restarted when it goes: do not keep it."""
        provision = self._life.registry.find(self._scope.node, key)
        return cast(T, view_for(self, provision.value)) if provision else None

    def on(self, event: type[Listenable[L]], listener: L) -> Handle:
        """Listen to a class of event. If that has a gate, the plugin keeps the gate."""
        entry = self._life.bus.add(self._scope, event, listener)
        return self._mirrored(entry, event, listener)

    def keep(self, gate: Gate) -> Handle:
        """Keep `gate` as a listener to one of its events does, without listening."""
        return Registration(self._scope, "gate", gate.name, lambda _: None, gate)

    def register(self, withdraw: Callable[[], object], kind: str, label: str) -> Handle:
        """Own an entry in a service's registry. `withdraw` is called the moment calls stop coming in."""
        return Registration(self._scope, kind, label, lambda _: withdraw())

    def spawn(self, async_fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> Task[object]:
        """Start a task in the plugin's nursery. If it raises, the plugin fails."""
        if inspect.iscoroutine(async_fn):
            async_fn.close()
            raise PluginError(f"{self.name}: write ctx.spawn(fn, *args), not ctx.spawn(fn(*args)).")
        self._scope.admit(label := f"task {name_of(async_fn)}")
        run = partial(async_fn, *args)
        return Task(self._scope, label, run, lambda error: None if error is None else self.fail(error, label))

    def submit(self, label: str, async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> Task[T]:
        """Start a task in the plugin's nursery whose value or exception goes to `await task.result()`."""
        self._scope.admit(label)
        return Task(self._scope, label, partial(async_fn, *args))

    def submit_blocking(self, label: str, fn: Callable[[*Args], T], *args: *Args) -> Task[T]:
        """Like `submit`, in a worker thread. Nothing can cancel a thread, so an unload waits for it."""
        self._scope.admit(label)
        run = partial(run_in_thread, partial(fn, *args))
        return Task(self._scope, label, run, patient=True)

    def effect(self, manager: AbstractContextManager[T] | AbstractAsyncContextManager[T]) -> Effect[T]:
        """`value = await ctx.effect(manager)` enters it now. It is left on unload, as a cleanup.

        If the plugin fails, or is unloaded during its setup, the manager is left with that exception.
        """
        return Effect(self._scope, manager)

    def defer(self, cleanup: Callable[[], object]) -> Handle:
        """Call a sync or async function on unload. Cleanups run last first."""
        if not callable(cleanup):
            raise PluginError(f"{self.name}: write ctx.defer(fn), not ctx.defer(fn()).")
        if not self._scope.open and self._scope.in_setup():  # It may have just acquired what this undoes.
            Cleanup(self._scope, cleanup, name_of(cleanup))
        self._scope.admit("cleanup")
        return Cleanup(self._scope, cleanup, name_of(cleanup))

    def plugin(
        self, child: Target, config: object = None, *, name: str | None = None, isolate: Iterable[Key] = ()
    ) -> Plugin:
        """Mount a child plugin. It and its descendants get their own instance of each `isolate` service."""
        self._life.schedule(node := self._mount(child, config, name, isolate))
        return cast(Plugin, node.plugin)

    def call(self, label: str) -> AbstractContextManager[None]:
        """Mark a call into this plugin. Unloading cancels the block, which then raises `Unloaded`."""
        return Visit(self._scope, label)

    def report(self, error: BaseException, during: str) -> None:
        """Record an exception in `kernel.errors`, and emit it as a `Failure`."""
        self._life.report(self._scope, error, during)

    def fail(self, error: BaseException, during: str) -> None:
        """Report an exception, unload this plugin and leave it failed, as a crashed task does."""
        self._life.fail(self._scope, error, during)

    def listening(self, event: type[Event]) -> bool:
        """Say whether anyone listens, for senders whose events are costly to make."""
        return event in self._life.bus.listeners

    def emit(self, event: Emit) -> None:
        """Call each observer in order. One that raises is reported, and the rest still run."""
        self._life.bus.emit(event)

    async def parallel(self, event: Parallel) -> None:
        """Await all listeners together. Raises `Unloaded` at the end if one was unloaded in mid-call."""
        await self._wait_at(event.gate)
        await self._life.bus.parallel(event)

    async def serial(self, event: Serial[T]) -> T | None:
        """Return the first answer that is not None. An exception from a listener goes to the caller."""
        await self._wait_at(event.gate)
        return cast(T, await self._life.bus.serial(event))

    async def collect(
        self,
        event: Collect[T],
        *,
        timeout: float = math.inf,
        revise: Callable[[str, T | Exception], Collect[T]] | None = None,
    ) -> list[tuple[str, T | Exception]]:
        """Ask every listener. Return each answer or exception with the name of its plugin, but no None.

        A listener that takes more than `timeout` seconds is cancelled, and its answer is `Stuck`. If there
        is a `revise`, it is called with each name and answer, and returns the event for the next listener.
        """
        await self._wait_at(event.gate)
        return await self._life.bus.collect(event, timeout, revise)

    async def waterfall(self, event: Waterfall[T], last: Callable[[Any], Awaitable[T]]) -> T:
        """Pass `event` through the middleware to `last`. Raises `Unloaded` if one is lost on the way."""
        if event.gate:
            await self._wait_at(event.gate)
        answer: T = await self._life.bus.waterfall(event, last)
        return answer

    async def pass_gate(self, gate: Gate) -> object:
        """Wait until `gate` is open, or raise `NotReady`.

        Two results are equal if the gate's events had the same listeners both times. So a sender can tell
        whether a decision that it was given earlier still stands.
        """
        await self._wait_at(gate)
        return self._life.bus.behind(gate)

    async def _wait_at(self, gate: Gate | None) -> None:
        if gate and not self._life.steady():
            await waiting.wait_at_gate(self._life, gate)

    def _mirrored(self, entry: Registration, key: object, value: object) -> Handle:
        if (mirror := self._life.mirror) and self._scope.node.parent:
            try:
                copy, withdraw = mirror(self, key, value), entry.withdraw
            except BaseException:
                entry.undo()
                raise
            if copy:

                def withdraw_both(entry: Registration) -> None:
                    withdraw(entry)
                    copy.undo()

                entry.withdraw = withdraw_both
        return entry

    def _mount(self, target: Target, config: object, name: str | None, isolate: Iterable[Key]) -> Node:
        manifest, checked = prepare(target, config, name)
        parent, rank = self._scope.node, next(self._life.ranks)
        realms = {**parent.realms, **dict.fromkeys(isolate, rank)} if isolate else parent.realms
        # A parent that kept a gate before it restarted may be about to hand that job to this child.
        gates = parent.gates if parent.state is STARTING else _NO_GATES
        node = Node(
            name or manifest.name, target, manifest, config, checked, self._scope, rank, realms, gates
        )
        Plugin(self._life, node)
        self._life.attach(node)
        return node


class Kernel(Context):
    """The host's context, from `open_kernel`. It can do all that a plugin can, and sees the whole tree.

    ```python
    async with open_kernel() as kernel:
        await kernel.load(index)
        kernel.emit(Saved("Notes"))
        print(kernel.get(Index))
    ```

    If a task that the host spawned here raises, `open_kernel` raises that.
    """

    def __eq__(self, other: object) -> bool:
        """Every plugin's `ctx.kernel` is equal to the host's."""
        return isinstance(other, Kernel) and other._life is self._life

    def __hash__(self) -> int:
        return hash(self._life)

    @property
    def root(self) -> Plugin:
        """The plugin that stands for the host, at the top of the tree."""
        return cast(Plugin, self._life.root.plugin)

    @property
    def errors(self) -> Sequence[Failure]:
        """The last hundred exceptions that had no caller to go to."""
        return tuple(self._life.errors)

    def plugins(self) -> list[Plugin]:
        """Return every mounted plugin, parents first."""
        return self.root.descendants()

    def inactive(self) -> list[Plugin]:
        """Return the mounted plugins that are not active, without looking at those that are."""
        return [node.plugin for node in (*self._life.moving, *self._life.down)]

    async def load(
        self, target: Target, config: object = None, *, name: str | None = None, isolate: Iterable[Key] = ()
    ) -> Plugin:
        """Mount a plugin, and return when it is active or is waiting for a service.

        If its setup raises, or this call is cancelled, the plugin is rolled back and removed.
        """
        node = self._mount(target, config, name, isolate)
        try:
            self._life.advance(node)
            await waiting.wait_at_rest(self._life, node)
        except BaseException:
            node.request = REMOVE
            self._life.advance(node)
            raise
        return cast(Plugin, node.plugin)

    def check(self, target: Target, config: object = None, *, name: str | None = None) -> Manifest:
        """Raise what loading would raise for a malformed plugin or a wrong config, and run nothing."""
        return prepare(target, config, name)[0]

    def get(self, key: Callable[..., T]) -> T:
        """Like `find`, but raises `NotReady` if there is no such service."""
        if not self._life.registry.find(self._scope.node, key):
            raise NotReady(f"No active plugin provides {key_name(key)}.")
        return cast(T, self.find(key))

    async def settle(self) -> None:
        """Wait until no plugin is starting or stopping, apart from any that the caller is part of."""
        await trio.lowlevel.checkpoint()
        while moving := waiting.moving_elsewhere(self._life):
            for node in moving:
                if node in self._life.moving:
                    await node.wait()

    @contextmanager
    def hold(self, *, only_lost: bool = False) -> Iterator[None]:
        """Keep gated events waiting across several changes, so that none sees a policy half swapped.

        With `only_lost`, a gate is held only if one of its keepers is down, or was removed inside the block.
        """
        self._life.holds[token := object()] = set() if only_lost else None
        try:
            yield
        finally:
            del self._life.holds[token]
            self._life.changed.notify()

    def mirror(self, copy: Callable[[Context, Any, Any], Handle | None]) -> None:
        """Have each later `on` and `provide` of a plugin repeated elsewhere, as in another process.

        `copy` gets the plugin's context and the two arguments. The handle that it returns is undone with
        the original. If it raises, the plugin's call raises.
        """
        self._life.mirror = copy

    def reorder(self, siblings: Sequence[Plugin]) -> None:
        """Give these plugins' listeners the order that they would have, had they been mounted in this one."""
        nodes = {node.plugin: node for node in self._nodes()}
        moved = [nodes[plugin] for plugin in siblings if plugin in nodes]
        for node, rank in zip(moved, sorted(node.rank for node in moved), strict=True):
            node.rank = rank
        self._life.bus.forget_order()

    def plugin_of(self, task: trio.lowlevel.Task) -> Plugin | None:
        """Return the plugin that started `task`, or a task that it runs under."""
        owners = self._life.owners
        return next((owners[each].node.plugin for each in lineage(task) if each in owners), None)

    def plugins_in(self, task: trio.lowlevel.Task) -> set[Plugin]:
        """Return the plugins that `task`, or a task that it runs under, belongs to or is calling into."""
        tasks = lineage(task)
        return {node.plugin for node in self._nodes() if node.scope and node.scope.runs(tasks)}

    def holdings(self) -> list[tuple[str, str]]:
        """Return what the host itself has registered, as `Plugin.holdings` does."""
        return self.root.holdings()

    def statistics(self) -> dict[str, int]:
        """Count what the kernel holds. Loading and then unloading a plugin changes none of these."""
        life = self._life
        return {
            "plugins": len(self.plugins()),
            "services": len(life.registry.provisions),
            "needs": sum(map(len, life.registry.watchers.values())),
            "listeners": sum(map(len, life.bus.listeners.values())),
            "tasks": life.task_count,
        }

    def _nodes(self) -> list[Node]:
        nodes = [self._life.root]
        for node in nodes:
            nodes += node.scope.children if node.scope else ()
        return nodes


def view_for(ctx: Context, service: Any) -> object:
    """Return what a plugin is handed of a service: its own view, if the service has `for_plugin`."""
    return service.for_plugin(ctx) if hasattr(type(service), "for_plugin") else service
