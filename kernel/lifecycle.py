"""The state machine. `Lifecycle._step` is the only place that moves a plugin from state to state.

    WAITING -> STARTING -> ACTIVE -> DRAINING -> STOPPING -> WAITING, FAILED or REMOVED
                   '--------------------^

Steps are synchronous, so none can interleave with another. Whatever has to wait (an async setup, a task,
a cleanup) runs as a task, and asks for the next step when it ends.
"""

import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from snaffle.kernel.bus import Bus, Listener
from snaffle.kernel.errors import PluginError, Stuck, Unloaded, as_exception, ungroup
from snaffle.kernel.events import Failure, Gate
from snaffle.kernel.manifest import Manifest
from snaffle.kernel.nursery import PluginNursery
from snaffle.kernel.registry import Registry
from snaffle.kernel.state import (
    ACTIVE,
    DRAINING,
    FAILED,
    REMOVE,
    REMOVED,
    RESTART,
    RUN,
    STARTING,
    STOPPING,
    WAITING,
    Handle,
    Node,
    Provision,
    Scope,
    Signal,
    State,
)
from snaffle.kernel.tasks import Task


class Lifecycle:
    """Starts and stops the plugins of one kernel.

    The objects that plugins see are built on this one, so it is given the ways to make them: `new_context`
    for each new scope, `set_up` to call a plugin's `apply`, and `move_event`, the class of `StateChanged`.
    """

    def __init__(
        self,
        timeout: float,
        new_context: Callable[["Lifecycle", Scope], object],
        set_up: Callable[["Lifecycle", Scope], object],
        move_event: Any,
    ) -> None:
        self.timeout = timeout
        self.bus, self.registry = Bus(), Registry()
        self.errors: deque[Failure] = deque(maxlen=100)
        self.ranks = itertools.count()
        host = Manifest("host", (), (), (), None)
        self.root = Node(host.name, lambda: None, host, None, None, None, next(self.ranks), {}, frozenset())
        self.root.state = ACTIVE
        self.owners: dict[trio.lowlevel.Task, Scope] = {}
        """The scope that each task which the kernel started belongs to."""
        self.task_count = 0
        self.moving: dict[Node, None] = {}
        """The plugins that are starting, draining or stopping."""
        self.down: dict[Node, None] = {}
        """The plugins that are waiting or have failed."""
        self._lists: dict[State, dict[Node, None] | None] = {ACTIVE: None, REMOVED: None}
        self._lists |= dict.fromkeys([STARTING, DRAINING, STOPPING], self.moving)
        self._lists |= dict.fromkeys([WAITING, FAILED], self.down)
        self.changed = Signal()
        self.ready_waits: dict[object, tuple[Node, set[Node]]] = {}
        """For each `ready()` that holds up transitions: whom it waits for, and whose those are."""
        self.gate_waits: dict[object, tuple[Gate, set[Node]]] = {}
        """The same for each wait at a gate."""
        self.deadlines: dict[Scope, float] = {}
        """When to give up on the work that each stopping scope is waiting for."""
        self.holds: dict[object, set[Gate] | None] = {}
        """The gates that each `Kernel.hold` keeps shut. None stands for all of them."""
        self.mirror: Callable[..., Handle | None] | None = None
        """As given to `Kernel.mirror`."""
        self.host_scope = trio.CancelScope()
        self.host_error: BaseException | None = None
        self._new_context, self._set_up, self._move_event = new_context, set_up, move_event
        self._stops: list[Node] = []
        self._starts: deque[Node] = deque()
        self._stepping = self._reporting = False
        self._alarm = trio.CancelScope()

    def attach(self, node: Node) -> None:
        """Put a plugin in the tree, waiting."""
        if node.parent:
            node.parent.admit("child plugin", while_draining=False)
            node.parent.children = node.parent.children or {}
            node.parent.children[node] = None
        self.registry.watch(node)
        self._move(node, WAITING)

    def schedule(self, node: Node, *, urgent: bool = False) -> None:
        """Have a plugin looked at soon. Stops are urgent, so that nothing starts on top of what is going."""
        (self._stops if urgent else self._starts).append(node)
        if not self._stepping:
            self._alarm.cancel()

    @trio.lowlevel.enable_ki_protection
    def advance(self, node: Node | None = None) -> None:
        """Take every step that can be taken now. This runs plugins' code, so only async callers do it."""
        if node:
            self._stops.append(node)
        if self._stepping or not (self._stops or self._starts):
            return
        self._stepping = True
        try:
            while self._stops or self._starts:
                self._step(self._stops.pop() if self._stops else self._starts.popleft())
        finally:
            self._stepping = False
        self.changed.notify()

    async def drive(self) -> None:
        """Take the steps that sync code has scheduled, and keep the deadlines, until the root is gone."""
        while self.root.state is not REMOVED:
            due = self._alarm.deadline if self.deadlines else math.inf
            self._alarm = trio.CancelScope(deadline=due, shield=True)
            if not (self._stops or self._starts):
                with self._alarm:
                    await trio.sleep_forever()
            if (now := trio.current_time()) >= self._alarm.deadline:
                for scope in [scope for scope, deadline in self.deadlines.items() if deadline <= now]:
                    self._abandon(scope)
                self._alarm.deadline = min(self.deadlines.values(), default=math.inf)
            self.advance()

    def steady(self) -> bool:
        """Say whether every plugin is active, and nothing is about to change that."""
        return not (self.moving or self.down or self._stops or self._starts or self.holds)

    def contain(self, error: BaseException) -> Exception:
        """Turn what a plugin raised into an exception that ends no host. Ctrl-C still reaches the host."""
        if not isinstance(error, Exception) and BaseExceptionGroup("", [error]).subgroup(KeyboardInterrupt):
            self._interrupt_host(KeyboardInterrupt())
        return as_exception(error)

    def report(self, scope: Scope, error: BaseException, during: str) -> None:
        """Record an exception that has no caller to go to, and emit it as a `Failure`."""
        self.errors.append(failure := Failure(scope.node.name, during, error))
        if not self._reporting:  # An observer of failures may itself fail.
            self._reporting = True
            try:
                self.bus.emit(failure)
            finally:
                self._reporting = False

    def fail(self, scope: Scope, error: BaseException, during: str) -> None:
        """Report an exception, and stop its plugin."""
        # An `Unloaded` in a plugin that is already on its way out is no news.
        if self._stop_for(scope, error) or not isinstance(error, Unloaded):
            if scope.error is None:
                scope.error = error
            self.report(scope, error, during)

    def nursery_of(self, scope: Scope) -> PluginNursery:
        """Return a plugin's nursery, which is opened the first time that it is asked for."""
        if scope.nursery:
            return scope.nursery
        node = scope.node
        # trio gives up a child's exception only when all children have ended. Until then this stands in.
        cancelled = PluginError(f"{node.name}: a task in its nursery raised, or the nursery was cancelled.")

        def ended(raised: BaseException | None) -> None:
            del self.owners[nursery.holder]
            scope.nursery = None
            error = cancelled if raised is None else self.contain(ungroup(raised))
            if node.error is cancelled:
                node.error = scope.error = error
                self.report(scope, error, "nursery")
            elif raised is not None:
                self.fail(scope, error, "nursery")
            self.advance(node)

        def broken() -> None:
            self._stop_for(scope, cancelled)

        scope.nursery = nursery = PluginNursery(node.name, broken, ended)
        self.owners[nursery.holder] = scope
        return nursery

    def _stop_for(self, scope: Scope, error: BaseException) -> bool:
        """Have a plugin stopped and left failed. Return False if it is already on its way out."""
        node = scope.node
        if not scope.open or node.state is DRAINING or node.error is not None:
            return False
        node.error = scope.error = error
        self.schedule(node, urgent=True)
        if node.parent is None:
            self._interrupt_host(error)
        return True

    def _interrupt_host(self, error: BaseException) -> None:
        if self.host_error is None:
            self.host_error = error
        self.host_scope.cancel()

    def _step(self, node: Node) -> None:
        while (state := node.state) is not REMOVED:
            scope = node.scope
            if scope is None:
                if not self._step_at_rest(node):
                    return
            elif state is STARTING or state is ACTIVE:
                if node.request is RUN and node.error is None and not self._outdated(scope):
                    if state is STARTING and not scope.setup:
                        self._activate(scope)
                    return
                self._drain(scope)
            elif state is DRAINING:
                if scope.users or scope.children:
                    return
                self._close(scope)
            elif scope.work or scope.nursery:
                return self._await_work(scope)
            else:
                self.deadlines.pop(scope, None)
                if scope.cleanups:
                    next(reversed(scope.cleanups)).undo()
                else:
                    self._finish(scope)

    def _step_at_rest(self, node: Node) -> bool:
        """Remove, revive or start a plugin that is not running. Say whether it moved."""
        if node.request is REMOVE or (node.parent and node.parent.node.state is DRAINING):
            self._remove(node)
        elif node.request is RESTART:
            node.request, node.error = RUN, None
            if node.state is FAILED:
                self._move(node, WAITING)
        elif node.state is FAILED:
            return False
        elif self._stops:  # What it needs may be about to go.
            self._starts.append(node)
            return False
        elif (uses := self.registry.supply(node)) is None:
            return False
        else:
            # Whichever task takes this step, the plugin sees the variables of the one that mounted it.
            node.variables.copy().run(self._start, node, uses)
        return True

    def _start(self, node: Node, uses: tuple[Provision | None, ...]) -> None:
        node.scope = scope = Scope(self, node, uses)
        scope.context = self._new_context(self, scope)
        for provision in uses:
            if provision:
                provision.scope.users = provision.scope.users or {}
                provision.users[scope] = provision.scope.users[scope] = None
        self._move(node, STARTING)
        try:
            # A plugin that takes its nursery cannot be called until that is open.
            pending = None if node.manifest.nurseries else self._set_up(self, scope)
            if node.manifest.nurseries or (pending is not None and inspect.isawaitable(pending)):
                run, ended = partial(self._run_setup, scope, pending), partial(self._end_setup, scope)
                scope.setup = Task(scope, "setup", run, ended, in_nursery=pending is None)
            elif pending is not None or scope.unawaited_effects:
                _check_setup(scope, pending)
        except BaseException as error:
            self.fail(scope, self.contain(error), "setup")

    async def _run_setup(self, scope: Scope, pending: object) -> None:
        if scope.node.state is not STARTING and (pending is None or inspect.iscoroutine(pending)):
            return pending.close() if pending else None  # It was stopped before its task had a turn.
        if pending is None:
            pending = self._set_up(self, scope)
        _check_setup(scope, await pending if inspect.isawaitable(pending) else pending)

    def _end_setup(self, scope: Scope, error: Exception | None) -> None:
        scope.setup = None
        if error is not None:
            self.fail(scope, error, "setup")
        self.advance(scope.node)

    def _activate(self, scope: Scope) -> None:
        node = scope.node
        if node.gates:  # New code may have stopped being a policy.
            node.gates = node.gates.intersection(entry.gate for entry in scope.registrations)
        self._move(node, ACTIVE)
        for entry in scope.registrations:
            if type(entry) is Provision:
                self.registry.announce(entry)

    def _outdated(self, scope: Scope) -> bool:
        """Say whether the plugin's parent is going, or a service that it needs has changed."""
        node = scope.node
        if node.parent and node.parent.node.state is DRAINING:
            return True
        for need, used in zip(node.manifest.needs, scope.uses, strict=False) if scope.uses else ():
            current = self.registry.find(node, need.key)
            # An optional service that itself rests on this plugin would vanish with a restart.
            if current is not used and (used or (current and current.scope not in scope.with_dependents())):
                return True
        return False

    def _drain(self, scope: Scope) -> None:
        self._move(scope.node, DRAINING)
        if scope.setup:
            scope.setup.interrupt(scope)
            if scope.error is None:
                scope.error = Unloaded(f"{scope.node.name} was unloaded during its setup.")
        for entry in [*scope.registrations]:
            if type(entry) is Provision:
                entry.undo()
        self._stops += scope.children

    def _close(self, scope: Scope) -> None:
        scope.open = False
        if scope.registrations:
            entries = [*reversed(scope.registrations)]
            for entry in entries:
                if type(entry) is Listener:  # First, as withdrawing anything else may emit an event.
                    entry.undo()
            for entry in entries:
                entry.undo()
        for work in [*scope.work.values()] if scope.work else ():
            work.interrupt(scope)
        if scope.nursery:
            scope.nursery.close()
        self._move(scope.node, STOPPING)

    def _await_work(self, scope: Scope) -> None:
        works = scope.work.values()
        if works and all(work.overdue for work in works) and len(scope.running()) == len(works):
            self._abandon(scope)
        elif scope not in self.deadlines:
            # A cleanup is cancelled at its own deadline, and then gets as long as a task does.
            own = [work.cancel_scope.deadline for work in works if work.cancel_scope.deadline < math.inf]
            self.deadlines[scope] = deadline = max([trio.current_time(), *own]) + self.timeout
            self._alarm.deadline = min(self._alarm.deadline, deadline)

    def _abandon(self, scope: Scope) -> None:
        self.deadlines.pop(scope, None)
        left, names = list(scope.work.values()), ", ".join(scope.running())
        scope.work, scope.nursery = {}, None
        self._stops.append(scope.node)
        for work in left:
            work.abandon()
        if names:
            scope.stuck += (f"{scope.node.name} left behind what did not end when cancelled: {names}.",)
            self.report(scope, Stuck(scope.stuck[-1]), "unload")

    def _finish(self, scope: Scope) -> None:
        node, supports = scope.node, []
        for provision in scope.uses:
            if provision:
                provision.users.pop(scope, None)
                provision.scope.users.pop(scope, None)
                supports.append(provision.scope)
        for support in (*supports, node.parent):
            if support and support.node.state is DRAINING:
                if scope.stuck:
                    support.stuck = tuple(dict.fromkeys(support.stuck + scope.stuck))
                self._stops.append(support.node)
        node.scope, scope.uses, scope.context = None, (), None  # No cycle is left for the collector.
        if node.request is REMOVE:
            self._remove(node)
        else:
            self._move(node, WAITING if node.error is None else FAILED)

    def _remove(self, node: Node) -> None:
        self.registry.unwatch(node)
        for held in self.holds.values():
            if held is not None:
                held |= node.gates
        if parent := node.parent:
            del parent.children[node]
            if parent.node.state is DRAINING:
                # The child was not removed on purpose, so the parent keeps its gates shut.
                parent.node.gates |= node.gates
                self._stops.append(parent.node)
        else:
            self._alarm.cancel()
        self._move(node, REMOVED)

    def _move(self, node: Node, state: State) -> None:
        if (old := self._lists[node.state]) is not None:
            del old[node]
        if (new := self._lists[state]) is not None:
            new[node] = None
        node.state = state
        if node.awaited is not None:
            node.notify()
        if self._move_event in self.bus.listeners:
            self.bus.emit(self._move_event(node.plugin, state))


def _check_setup(scope: Scope, returned: object) -> None:
    """Refuse a setup that looks as if it arranged a cleanup, and did not."""
    name = scope.node.name
    if scope.unawaited_effects:
        for entering in scope.unawaited_effects:
            entering.close()
        raise PluginError(f"{name}: ctx.effect() does nothing until it is awaited, in an async def.")
    if returned is not None and (inspect.isroutine(returned) or isinstance(returned, partial)):
        raise PluginError(f"{name}: apply returned a function. To call it on unload, use ctx.defer().")
