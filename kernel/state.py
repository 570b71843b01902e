"""The kernel's records: a `Node` for each mounted plugin, and a `Scope` for each run of it.

Plugins and hosts never see these. They hold a `Plugin`, which stands for a node, and a `Context`, which
stands for a scope. Only `lifecycle` moves a node from state to state.
"""

from __future__ import annotations

import contextvars
import enum
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

import msgspec
import trio

from snaffle.kernel.errors import Unloaded
from snaffle.kernel.events import Gate
from snaffle.kernel.manifest import Key, Manifest, Target
from snaffle.kernel.nursery import PluginNursery

thread_waiter = contextvars.ContextVar[trio.lowlevel.Task]("snaffle thread")
"""In a plugin's worker thread or asyncio task, the trio task that waits for it."""

_NONE_YET: Any = MappingProxyType({})
"""Stands for an empty dict until one is needed, as most plugins never have a user or a child."""


class State(enum.StrEnum):
    """Where a plugin is in its life."""

    WAITING = "waiting"
    """A service that it needs is missing."""
    STARTING = "starting"
    ACTIVE = "active"
    DRAINING = "draining"
    """Its dependents and children are stopping, and may still use it."""
    STOPPING = "stopping"
    """Closed to calls. Its tasks end, then its cleanups run."""
    FAILED = "failed"
    """Stopped by its own error, until it is reloaded."""
    REMOVED = "removed"


class Request(enum.Enum):
    """What a plugin was last asked to do."""

    RUN = enum.auto()
    RESTART = enum.auto()
    REMOVE = enum.auto()


# Looking a member up on its enum is slow in Python 3.11, so the kernel's busy paths use these names.
WAITING, STARTING, ACTIVE, DRAINING, STOPPING, FAILED, REMOVED = State
RUN, RESTART, REMOVE = Request


class Handle(Protocol):
    """Takes back one thing that a plugin has done. Undoing twice is harmless."""

    def undo(self) -> None:
        """Undo it now. Whatever part has to wait goes on in the background."""

    async def aclose(self) -> None:
        """Undo it, and wait until that is done."""


class Supervisor(Protocol):
    """What the parts of a scope need of `Lifecycle`, where each member is described."""

    timeout: float
    owners: dict[trio.lowlevel.Task, Scope]
    task_count: int

    def schedule(self, node: Node, *, urgent: bool = False) -> None: ...
    def advance(self, node: Node | None = None) -> None: ...
    def contain(self, error: BaseException) -> Exception: ...
    def report(self, scope: Scope, error: BaseException, during: str) -> None: ...
    def fail(self, scope: Scope, error: BaseException, during: str) -> None: ...
    def nursery_of(self, scope: Scope) -> PluginNursery: ...


class Record(msgspec.Struct, eq=False):
    """The base of the records. They are structs, which are quicker than attrs classes to define and make."""

    def __repr__(self) -> str:  # Their fields lead to every other record, and to configs.
        return f"<{type(self).__name__}>"


class Signal(Record, kw_only=True):
    """Wakes the tasks that are waiting on it, each time that it is notified."""

    awaited: trio.Event | None = None
    """None while nobody waits, and there is then no need to `notify`."""

    async def wait(self) -> None:
        """Wait for the next `notify`."""
        if self.awaited is None:
            self.awaited = trio.Event()
        await self.awaited.wait()

    def notify(self) -> None:
        """Wake every waiter."""
        if self.awaited is not None:
            self.awaited.set()
            self.awaited = None


class Node(Signal):
    """A mounted plugin, through all its runs. As a signal, it is notified each time that it moves."""

    name: str
    target: Target
    manifest: Manifest
    raw_config: object
    config: object
    parent: Scope | None
    rank: int
    """Its place among its siblings."""
    realms: Mapping[Key, int]
    """For each isolated key, the rank of the plugin that isolates it."""
    gates: frozenset[Gate]
    """The gates that it keeps, or kept when it last ran."""
    variables: contextvars.Context = msgspec.field(default_factory=contextvars.copy_context)
    state: State = State.REMOVED
    request: Request = Request.RUN
    error: BaseException | None = None
    scope: Scope | None = None
    plugin: Any = None
    """The `Plugin` that stands for it."""

    def slot(self, key: Key) -> object:
        """Return the name under which this plugin provides or finds a service."""
        return (key, self.realms[key]) if key in self.realms else key


class Work:
    """What runs on a plugin's behalf: a task, or a call in another's task. Unloading waits for it."""

    overdue = False
    """It has already outstayed one deadline, so an unload need not wait for it again."""

    def __init__(self, label: str, cancel_scope: trio.CancelScope, task: trio.lowlevel.Task | None) -> None:
        self.label, self.cancel_scope, self.task = label, cancel_scope, task

    def interrupt(self, by: Scope) -> None:
        """Tell it that its plugin is stopping."""
        self.cancel_scope.cancel()

    def abandon(self) -> None:
        """Tell it that the kernel has stopped waiting for it."""
        self.cancel_scope.cancel()


class Scope(Record):
    """One run of a plugin, from its setup to its last cleanup, and all that the run holds.

    The dicts whose values are None are sets that keep their order.
    """

    life: Supervisor
    node: Node
    uses: tuple[Provision | None, ...] = ()
    """What each of the plugin's needs was given."""
    users: dict[Scope, None] = _NONE_YET
    children: dict[Node, None] = _NONE_YET
    registrations: dict[Registration, None] = {}
    cleanups: dict[Handle, str] = {}
    """Each cleanup, and its label."""
    work: dict[object, Work] = {}
    setup: Work | None = None
    nursery: PluginNursery | None = None
    open: bool = True
    error: BaseException | None = None
    """Why the run did not go well, if it did not. Its effects are left with this exception."""
    unawaited_effects: tuple[Any, ...] = ()
    stuck: tuple[str, ...] = ()
    """What this run and its dependents left behind, as sentences."""
    context: Any = None
    """The `Context` that stands for it."""

    def admit(self, what: str, *, while_draining: bool = True) -> None:
        """Raise `Unloaded` if it is too late to add `what`."""
        if not self.open or (not while_draining and self.node.state is DRAINING):
            raise Unloaded(f"{self.node.name} is unloaded or unloading, so it takes no new {what}.")

    def leave(self, token: object) -> None:
        """Note that a call into the plugin has ended."""
        self.work.pop(token, None)
        if not self.open:
            self.life.schedule(self.node)

    def in_setup(self) -> bool:
        """Say whether the current task is the plugin's setup, or is one that the setup waits for."""
        return self.setup is not None and self.setup in self.work and self.setup.task in lineage()

    def runs(self, tasks: list[trio.lowlevel.Task]) -> bool:
        """Say whether one of `tasks` belongs to the plugin, or is making a call into it."""
        return any(self.life.owners.get(task) is self for task in tasks) or any(
            work.task in tasks for work in self.work.values()
        )

    def running(self) -> list[str]:
        """Name the plugin's work, and the tasks that were started straight in its nursery."""
        children = self.nursery.children() if self.nursery else ()
        own = {f"{self.node.name}: {work.label}" for work in self.work.values()}
        others = sorted(f"task {task.name}" for task in children if task.name not in own)
        return [work.label for work in self.work.values()] + others

    def with_dependents(self) -> set[Scope]:
        """Return this scope and every one that has to end before it can."""
        found, stack = {self}, [self]
        while stack:
            scope = stack.pop()
            fresh = {*scope.users, *(child.scope for child in scope.children if child.scope)} - found
            found |= fresh
            stack += fresh
        return found

    async def wait_ended(self) -> bool:
        """Wait for the run to end, unless that depends on the current task. Say whether it has ended."""
        if self.node.scope is self:
            tasks = lineage()
            if any(scope.runs(tasks) for scope in self.with_dependents()):
                return False
        while self.node.scope is self:
            await self.node.wait()
        return True


class Registration(Record):
    """An entry in some registry. All of a plugin's are withdrawn at once, before its tasks are cancelled."""

    scope: Scope
    kind: str
    label: str
    withdraw: Callable[[Any], object]
    """Takes the registration out of its registry."""
    gate: Gate | None = None
    """The gate that the plugin keeps by this registration."""

    def __post_init__(self) -> None:
        self.scope.admit(self.kind)
        self.scope.registrations[self] = None
        if self.gate:
            self.scope.node.gates |= {self.gate}

    def undo(self) -> None:
        """Withdraw the entry."""
        scope = self.scope
        if self in scope.registrations:
            del scope.registrations[self]
            try:
                self.withdraw(self)
            except BaseException as error:
                scope.life.report(scope, scope.life.contain(error), f"withdrawal of {self.kind} {self.label}")

    async def aclose(self) -> None:
        """Withdraw the entry."""
        self.undo()
        await trio.lowlevel.checkpoint()


class Provision(Registration, kw_only=True):
    """One registration of a service. Its users restart when it goes, even if its provider stays."""

    slot: object
    value: object
    users: dict[Scope, None] = {}

    async def aclose(self) -> None:
        """Withdraw the service, and wait until its users have let go of it."""
        self.undo()
        self.scope.life.advance()
        for user in list(self.users):
            await user.wait_ended()
        await trio.lowlevel.checkpoint()


def lineage(task: trio.lowlevel.Task | None = None) -> list[trio.lowlevel.Task]:
    """Return a task, by default the current one, and then the tasks that are waiting for it to end.

    Those are the ones whose nurseries it runs in, and those whose thread or asyncio task called into trio.
    """
    waiter = task.context.get(thread_waiter) if task else thread_waiter.get(None)
    tasks = [task := task or trio.lowlevel.current_task()]
    while waiter and waiter not in tasks:
        tasks.append(waiter)
        waiter = waiter.context.get(thread_waiter)
    while task.parent_nursery:
        tasks.append(task := task.parent_nursery.parent_task)
    return tasks
