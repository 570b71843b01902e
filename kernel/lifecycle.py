"""The state machine. `Lifecycle._step` is the only place that moves a plugin from state to state.

    WAITING -> STARTING -> ACTIVE -> DRAINING -> STOPPING -> WAITING, FAILED or REMOVED
                   '--------------------^

Steps are synchronous, so none can interleave with another. Whatever has to wait (an async setup, a task,
a cleanup) runs as a task, and asks for the next step when it ends.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections import deque
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

import trio

from snaffle.kernel.bus import Listener, Listeners
from snaffle.kernel.context import Context, Failure
from snaffle.kernel.errors import USED_ASYNCIO, PluginError, Stuck, used_asyncio
from snaffle.kernel.events import Gate
from snaffle.kernel.manifest import Manifest, Target, entry_point, manifest_of, structure_config
from snaffle.kernel.plugin import Plugin, State, StateChanged, Wish
from snaffle.kernel.readiness import with_dependents
from snaffle.kernel.services import Provision, Registry
from snaffle.kernel.work import Task, call_interruptibly

if TYPE_CHECKING:
    from snaffle.kernel.kernel import Kernel

# Python 3.11 is slow to look up a member on its enum.
WAITING, STARTING, ACTIVE, DRAINING, STOPPING, FAILED, REMOVED = State
RUN, RESTART, REMOVE = Wish


class Lifecycle:
    kernel: Kernel

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.listeners = Listeners()
        self.registry = Registry()
        self.errors: deque[Failure] = deque(maxlen=100)
        self.reporting = False
        self.ranks = itertools.count()
        self.threads = trio.CapacityLimiter(1000)
        self.tasks: dict[trio.lowlevel.Task, Task] = {}  # type: ignore[type-arg]
        self.moving: dict[Plugin, None] = {}
        """The plugins that are starting, draining or stopping."""
        self.down: dict[Plugin, None] = {}
        """The plugins that are waiting or have failed."""
        self.awaited: dict[object, tuple[Plugin, set[Plugin]]] = {}
        """For each `ready()` that holds up transitions: whom it waits for, and whose those are."""
        self.deadlines: dict[Context, float] = {}
        """When to give up on the work that each stopping context is waiting for."""
        self.holds: dict[object, set[Gate] | None] = {}
        self.host_scope = trio.CancelScope()
        self.host_error: BaseException | None = None
        self._stops: list[Plugin] = []
        self._starts: deque[Plugin] = deque()
        self._stepping = False
        self._alarm = trio.CancelScope()
        self._changed: trio.Event | None = None

    def prepare(self, target: Target, config: object, name: str | None) -> tuple[Manifest, object]:
        """Check a plugin and its config, without running it."""
        manifest = manifest_of(target)
        return manifest, structure_config(name or manifest.name, manifest.config_type, config)

    def attach(self, plugin: Plugin) -> None:
        if parent := plugin._parent:
            parent._admit("child plugin", while_draining=False)
            parent._children[plugin] = None
        self.registry.watch(plugin)
        self._move(plugin, WAITING)

    def request(self, plugin: Plugin, *, urgent: bool = False) -> None:
        """Have `plugin` looked at soon. Stops are urgent, so that nothing starts on top of what is going."""
        (self._stops if urgent else self._starts).append(plugin)
        if not self._stepping:
            self._alarm.cancel()

    def announce(self, provision: Provision) -> None:
        for watcher in self.registry.watchers.get(provision.slot, ()):
            self.request(watcher)

    @trio.lowlevel.enable_ki_protection
    def advance(self, plugin: Plugin | None = None) -> None:
        """Take every step that can be taken now. This runs plugins' code, so only async callers do it."""
        if plugin:
            self._stops.append(plugin)
        if self._stepping or not (self._stops or self._starts):
            return
        self._stepping = True
        try:
            while self._stops or self._starts:
                self._step(self._stops.pop() if self._stops else self._starts.popleft())
        finally:
            self._stepping = False
        self.notify()

    async def drive(self, root: Plugin) -> None:
        """Serve the requests that sync code makes, and the deadlines, until the root is gone."""
        while root.state is not REMOVED:
            due = self._alarm.deadline if self.deadlines else math.inf
            self._alarm = trio.CancelScope(deadline=due, shield=True)
            if not (self._stops or self._starts):
                with self._alarm:
                    await trio.sleep_forever()
            if (now := trio.current_time()) >= self._alarm.deadline:
                for ctx in [ctx for ctx, deadline in self.deadlines.items() if deadline <= now]:
                    self._abandon(ctx)
                self._alarm.deadline = min(self.deadlines.values(), default=math.inf)
            self.advance()

    def unsteady(self) -> bool:
        return bool(self.moving or self.down or self._stops or self._starts or self.holds)

    async def change(self) -> None:
        if self._changed is None:
            self._changed = trio.Event()
        await self._changed.wait()

    def notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def contain(self, error: BaseException) -> BaseException:
        """Keep a plugin's exception from ending the host, unless it is the user's Ctrl-C."""
        if isinstance(error, Exception):
            if used_asyncio(error) and USED_ASYNCIO not in getattr(error, "__notes__", ()):
                error.add_note(USED_ASYNCIO)
            return error
        if BaseExceptionGroup("", [error]).subgroup(KeyboardInterrupt):
            self.interrupt_host(KeyboardInterrupt())
        contained = PluginError(f"The plugin raised {error!r}.")
        contained.__cause__ = error
        return contained

    def interrupt_host(self, error: BaseException) -> None:
        self.host_error = self.host_error or error
        self.host_scope.cancel()

    def _step(self, plugin: Plugin) -> None:
        while (state := plugin.state) is not REMOVED:
            ctx = plugin._ctx
            if ctx is None:
                if not self._step_at_rest(plugin):
                    return
            elif state is STARTING or state is ACTIVE:
                if plugin._wish is not RUN or plugin.error or self._outdated(ctx):
                    self._drain(ctx)
                elif state is STARTING and not ctx._setup:
                    self._activate(ctx)
                    return
                else:
                    return
            elif state is DRAINING:
                if ctx._users or ctx._children:
                    return
                self._close(ctx)
            elif ctx._work:
                self._await_work(ctx)
                return
            else:
                self.deadlines.pop(ctx, None)
                if ctx._cleanups:
                    ctx._cleanups.popitem()[0]._run()
                else:
                    self._finish(ctx)

    def _step_at_rest(self, plugin: Plugin) -> bool:
        """Remove, revive or start a plugin that has no context. Say whether it moved."""
        parent = plugin._parent
        if plugin._wish is REMOVE or (parent and parent._plugin.state is DRAINING):
            self._remove(plugin)
            return True
        if plugin._wish is RESTART:
            plugin._wish, plugin.error = RUN, None
            if plugin.state is FAILED:
                self._move(plugin, WAITING)
            return True
        if plugin.state is FAILED:
            return False
        if self._stops:  # What it needs may be about to go.
            self._starts.append(plugin)
            return False
        uses = []
        for need in plugin._manifest.needs:
            provision = self.registry.visible(plugin._slot(need.key))
            if not provision and not need.optional:
                return False
            uses.append(provision)
        # Whichever task happens to take this step, the plugin sees the variables of the one that mounted it.
        plugin._variables.copy().run(self._start, Context(plugin, tuple(uses)))
        return True

    def _start(self, ctx: Context) -> None:
        plugin = ctx._plugin
        manifest, apply = plugin._manifest, entry_point(plugin.target)
        plugin._ctx = ctx
        arguments: dict[str, object] = dict.fromkeys(manifest.contexts, ctx)
        if manifest.config_type is not None:
            arguments["config"] = plugin.config
        for provision in ctx._uses:
            if provision:
                provision.users[ctx] = provision._ctx._users[ctx] = None
        self._move(plugin, STARTING)
        try:
            for need, provision in zip(manifest.needs, ctx._uses):  # noqa: B905
                arguments[need.parameter] = provision and provision.given_to(ctx)
            pending = call_interruptibly(apply, arguments)
        except BaseException as error:
            ctx.fail(self.contain(error), "setup")
            return
        if pending is not None and inspect.isawaitable(pending):
            set_up = partial(self._set_up, ctx, pending)
            ctx._setup = Task(ctx, "setup", set_up, partial(self._end_setup, ctx))
        elif (pending is not None or ctx._unentered) and (mistake := _mistake(ctx, pending)):
            ctx.fail(mistake, "setup")

    @trio.lowlevel.disable_ki_protection
    async def _set_up(self, ctx: Context, pending: Awaitable[object]) -> None:
        if ctx._plugin.state is not STARTING and inspect.iscoroutine(pending):
            pending.close()  # It was stopped before its task had a turn.
        elif mistake := _mistake(ctx, await pending):
            raise mistake

    def _end_setup(self, ctx: Context, error: BaseException | None) -> None:
        ctx._setup = None
        if error:
            ctx.fail(error, "setup")
        self.advance(ctx._plugin)

    def _activate(self, ctx: Context) -> None:
        plugin = ctx._plugin
        if plugin._gates:
            kept = [entry.event.gate for entry in ctx._registrations if isinstance(entry, Listener)]
            kept += [Gate(entry.label) for entry in ctx._registrations if entry.kind == "gate"]
            plugin._gates = plugin._gates.intersection(kept)
        self._move(plugin, ACTIVE)
        for entry in ctx._registrations:
            if isinstance(entry, Provision):
                self.announce(entry)

    def _outdated(self, ctx: Context) -> bool:
        """Say whether the plugin's parent is going, or a service that it needs has changed."""
        plugin = ctx._plugin
        if plugin._parent and plugin._parent._plugin.state is DRAINING:
            return True
        for need, used in zip(plugin._manifest.needs, ctx._uses):  # noqa: B905
            current = self.registry.visible(plugin._slot(need.key))
            # An optional service that itself rests on this plugin would vanish with a restart.
            if current is not used and (used or (current and current._ctx not in with_dependents(ctx))):
                return True
        return False

    def _drain(self, ctx: Context) -> None:
        self._move(ctx._plugin, DRAINING)
        if ctx._setup:
            ctx._setup.undo()
        for entry in [*ctx._registrations]:
            if isinstance(entry, Provision):
                entry.undo()
        self._stops += ctx._children

    def _close(self, ctx: Context) -> None:
        ctx._open = False
        entries = [*reversed(ctx._registrations)]
        for entry in entries:
            if isinstance(entry, Listener):  # First, as withdrawing anything else may emit an event.
                entry.undo()
        for entry in entries:
            entry.undo()
        for work in [*ctx._work.values()]:
            work._interrupt(ctx)
        self._move(ctx._plugin, STOPPING)

    def _await_work(self, ctx: Context) -> None:
        if all(work.overdue for work in ctx._work.values()):
            self._abandon(ctx)
        elif ctx not in self.deadlines:
            # A cleanup is cancelled at its own deadline, and then gets as long as a task does.
            own = [work.scope.deadline for work in ctx._work.values() if work.scope.deadline < math.inf]
            self.deadlines[ctx] = deadline = max([trio.current_time(), *own]) + self.timeout
            self._alarm.deadline = min(self._alarm.deadline, deadline)

    def _abandon(self, ctx: Context) -> None:
        self.deadlines.pop(ctx, None)
        left, ctx._work = list(ctx._work.values()), {}
        self._stops.append(ctx._plugin)
        if left:
            names = ", ".join(work.label for work in left)
            message = f"{ctx.name} left behind what did not end when cancelled: {names}."
            ctx._stuck += (message,)
            for work in left:
                work._abandon()
            ctx.report(Stuck(message), "unload")

    def _finish(self, ctx: Context) -> None:
        plugin = ctx._plugin
        plugin._ctx = None
        for provision in ctx._uses:
            if provision:
                provision.users.pop(ctx, None)
                provision._ctx._users.pop(ctx, None)
                self._release(ctx, provision._ctx)
        if plugin._parent:
            self._release(ctx, plugin._parent)
        ctx._uses = ()
        if plugin._wish is REMOVE:
            self._remove(plugin)
        else:
            self._move(plugin, FAILED if plugin.error else WAITING)

    def _release(self, ended: Context, support: Context) -> None:
        if support._plugin.state is DRAINING:
            support._stuck = tuple(dict.fromkeys(support._stuck + ended._stuck))
            self._stops.append(support._plugin)

    def _remove(self, plugin: Plugin) -> None:
        self.registry.unwatch(plugin)
        for lost in self.holds.values():
            if lost is not None:
                lost |= plugin._gates
        if parent := plugin._parent:
            del parent._children[plugin]
            if parent._plugin.state is DRAINING:
                # The child was not removed on purpose, so the parent keeps its gates shut.
                parent._plugin._gates |= plugin._gates
                self._stops.append(parent._plugin)
        else:
            self._alarm.cancel()
        self._move(plugin, REMOVED)

    def _move(self, plugin: Plugin, state: State) -> None:
        if (before := plugin.state) is not ACTIVE and before is not REMOVED:
            del (self.down if before is WAITING or before is FAILED else self.moving)[plugin]
        if state is not ACTIVE and state is not REMOVED:
            (self.down if state is WAITING or state is FAILED else self.moving)[plugin] = None
        plugin.state = state
        if plugin._changed is not None:
            plugin._changed.set()
            plugin._changed = None
        if StateChanged in self.listeners.by_event:
            self.kernel.emit(StateChanged(plugin, state))


def _mistake(ctx: Context, returned: object) -> PluginError | None:
    """Catch a setup that looks as if it arranged a cleanup, and did not."""
    if ctx._unentered:
        for entering in ctx._unentered:
            entering.close()
        return PluginError(f"{ctx.name}: ctx.effect() does nothing until it is awaited, in an async def.")
    if inspect.isroutine(returned) or isinstance(returned, partial):
        return PluginError(f"{ctx.name}: apply returned a function. To call it on unload, use ctx.defer().")
    return None
