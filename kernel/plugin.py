"""The handle on a mounted plugin. It makes requests; `lifecycle` carries them out."""

from __future__ import annotations

import contextvars
import enum
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import trio

from snaffle.kernel import readiness
from snaffle.kernel.errors import Stuck
from snaffle.kernel.events import Emit, Gate
from snaffle.kernel.manifest import Key, Need, Target

if TYPE_CHECKING:
    from snaffle.kernel.context import Context
    from snaffle.kernel.lifecycle import Lifecycle


class State(enum.StrEnum):
    WAITING = "waiting"
    """For a service."""
    STARTING = "starting"
    ACTIVE = "active"
    DRAINING = "draining"
    """Its dependents and children are stopping, and may still use it."""
    STOPPING = "stopping"
    """Closed to calls. Its tasks end, then its cleanups run."""
    FAILED = "failed"
    """Stopped by its own error, until it is reloaded."""
    REMOVED = "removed"


class Wish(enum.Enum):
    """The latest request."""

    RUN = enum.auto()
    RESTART = enum.auto()
    REMOVE = enum.auto()


@attrs.frozen
class StateChanged(Emit, name="kernel/state"):
    plugin: Plugin
    state: State


_SAME: Any = object()
_NO_GATES: frozenset[Gate] = frozenset()
_NO_REALMS: Mapping[Key, object] = {}


class Plugin:
    __slots__ = (
        "__weakref__",
        "_changed",
        "_ctx",
        "_gates",
        "_life",
        "_manifest",
        "_parent",
        "_rank",
        "_raw_config",
        "_realms",
        "_variables",
        "_wish",
        "config",
        "error",
        "name",
        "state",
        "target",
    )

    def __init__(
        self,
        life: Lifecycle,
        parent: Context | None,
        target: Target,
        config: object,
        name: str | None,
        isolate: Iterable[Key],
    ) -> None:
        self._life = life
        self._parent = parent
        self._manifest, self.config = life.prepare(target, config, name)
        self._raw_config = config
        self._variables = contextvars.copy_context()
        self.target = target
        self.name = name or self._manifest.name
        self.state = State.REMOVED
        self.error: BaseException | None = None
        self._wish = Wish.RUN
        self._ctx: Context | None = None
        self._changed: trio.Event | None = None
        self._rank = next(life.ranks)
        self._realms: Mapping[Key, object] = parent._plugin._realms if parent else _NO_REALMS
        if isolate:
            self._realms = {**self._realms, **dict.fromkeys(isolate, self._rank)}
        # A parent that kept a gate before it restarted may be about to hand that job to this child.
        inherits = parent and parent._plugin.state is State.STARTING
        self._gates: frozenset[Gate] = parent._plugin._gates if parent and inherits else _NO_GATES

    def __repr__(self) -> str:
        return f"<Plugin {self.name}: {self.state}>"

    @property
    def active(self) -> bool:
        return self.state is State.ACTIVE

    @property
    def ctx(self) -> Context | None:
        """The current context, from the start of setup to the end of cleanup."""
        return self._ctx

    @property
    def parent(self) -> Plugin | None:
        return self._parent._plugin if self._parent else None

    @property
    def children(self) -> list[Plugin]:
        return sorted(self._ctx._children, key=lambda child: child._rank) if self._ctx else []

    @property
    def needs(self) -> tuple[Need, ...]:
        return self._manifest.needs

    def descendants(self) -> list[Plugin]:
        found, stack = [], self.children[::-1]
        while stack:
            found.append(plugin := stack.pop())
            stack += plugin.children[::-1]
        return found

    def provider(self, key: Key) -> Plugin | None:
        """Return the active plugin that provides `key` in this plugin's scope."""
        provision = self._life.registry.visible(self._slot(key))
        return provision._ctx._plugin if provision else None

    def missing(self) -> list[Key]:
        return [need.key for need in self.needs if not need.optional and not self.provider(need.key)]

    def explain(self) -> str:
        """Say why the plugin is not active."""
        return readiness.explain(self)

    def holdings(self) -> list[tuple[str, str]]:
        """Return the kind and label of each registration, task, call and cleanup that it has now."""
        if not (ctx := self._ctx):
            return []
        return [
            *((registration.kind, registration.label) for registration in ctx._registrations),
            *(("running", work.label) for work in ctx._work.values()),
            *(("cleanup", cleanup.label.removeprefix("cleanup ")) for cleanup in ctx._cleanups),
        ]

    async def ready(self) -> None:
        """Wait until it is active. Raises its error, or `NotReady` once it is clear that it cannot be."""
        await readiness.wait_ready(self)

    def undo(self) -> None:
        """Ask for the plugin to be unloaded, without waiting."""
        self._wish = Wish.REMOVE
        self._life.request(self, urgent=True)

    async def unload(self) -> None:
        """Unload the plugin, after its dependents and children, and wait until that is done.

        Raises `Stuck` if a task, call or cleanup would not end. From inside one of the plugins that are
        being stopped, it does not wait, as that would be to wait for itself.
        """
        ctx, self._wish = self._ctx, Wish.REMOVE
        self._life.advance(self)
        if ctx and not await self._outlast(ctx):
            return
        await trio.lowlevel.checkpoint()
        if ctx and ctx._stuck:
            raise Stuck(" ".join(ctx._stuck))

    aclose = unload

    async def reload(self, target: Target | None = None, config: object = _SAME) -> None:
        """Stop the plugin and set it up again, with new code or config if given. It keeps its place.

        Those are checked first, and nothing changes if they are wrong. Raises if the new setup fails.
        """
        life, ctx = self._life, self._ctx
        target = self.target if target is None else target
        config = self._raw_config if config is _SAME else config  # New code has a new config class.
        prepared = life.prepare(target, config, self.name)
        if self.state is State.REMOVED:
            life.attach(self)
        life.registry.unwatch(self)
        self.target, self._raw_config, (self._manifest, self.config) = target, config, prepared
        life.registry.watch(self)
        self._wish = Wish.RESTART
        life.advance(self)
        if not ctx or await self._outlast(ctx):
            await self._settle()

    async def _settle(self) -> None:
        """Wait until this plugin and those under it have come to rest, and raise if it has failed."""
        pending = [self]
        while pending:
            plugin = pending.pop()
            while plugin in self._life.moving:
                await plugin._change()
            pending += plugin._ctx._children if plugin._ctx else ()
        if self.error and self.state is State.FAILED:
            raise self.error
        await trio.lowlevel.checkpoint()

    async def _outlast(self, ctx: Context) -> bool:
        """Wait for `ctx` to end, unless that depends on the current task. Say whether it has."""
        if self._ctx is ctx and readiness.inside(self._life, readiness.with_dependents(ctx)):
            return False
        while self._ctx is ctx:
            await self._change()
        return True

    async def _change(self) -> None:
        if self._changed is None:
            self._changed = trio.Event()
        await self._changed.wait()

    def _slot(self, key: Key) -> object:
        return (key, self._realms[key]) if key in self._realms else key
