"""The handle on a mounted plugin. It makes requests, and `lifecycle` carries them out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import trio

from snaffle.kernel import waiting
from snaffle.kernel.errors import Stuck
from snaffle.kernel.events import Emit
from snaffle.kernel.lifecycle import Lifecycle
from snaffle.kernel.manifest import Key, Need, Target, prepare
from snaffle.kernel.state import ACTIVE, REMOVE, REMOVED, RESTART, Node, State

if TYPE_CHECKING:
    from snaffle.kernel.context import Context

_SAME: Any = object()


class Plugin:
    """A plugin that has been mounted, by `Kernel.load` or `Context.plugin`. It stays the same across reloads.

    ```python
    plugin = await kernel.load(indexer, {"depth": 2})
    await plugin.ready()
    await plugin.reload(config={"depth": 3})
    await plugin.unload()
    ```
    """

    __slots__ = ("__weakref__", "_life", "_node")

    def __init__(self, life: Lifecycle, node: Node) -> None:
        self._life, self._node = life, node
        node.plugin = self

    def __repr__(self) -> str:
        return f"<Plugin {self.name}: {self.state}>"

    @property
    def name(self) -> str:
        """The name that it was mounted with, or else that of its module or function."""
        return self._node.name

    @property
    def target(self) -> Target:
        """The module or function that it runs."""
        return self._node.target

    @property
    def config(self) -> object:
        """Its config, as the type that it asked for."""
        return self._node.config

    @property
    def needs(self) -> tuple[Need, ...]:
        """The services that its parameters ask for."""
        return self._node.manifest.needs

    @property
    def state(self) -> State:
        """Where it is in its life."""
        return self._node.state

    @property
    def active(self) -> bool:
        """True from the end of its setup until it begins to stop."""
        return self._node.state is ACTIVE

    @property
    def error(self) -> BaseException | None:
        """The exception that stopped it, until it is reloaded."""
        return self._node.error

    @property
    def ctx(self) -> Context | None:
        """Its current context, from the start of setup to the end of cleanup."""
        return self._node.scope.context if self._node.scope else None

    @property
    def parent(self) -> Plugin | None:
        """The plugin that mounted it. Only `Kernel.root` has none."""
        return self._node.parent.node.plugin if self._node.parent else None

    @property
    def children(self) -> list[Plugin]:
        """The plugins that it has mounted, in order."""
        nodes = self._node.scope.children if self._node.scope else ()
        return [node.plugin for node in sorted(nodes, key=lambda node: node.rank)]

    def descendants(self) -> list[Plugin]:
        """Return every plugin under this one, parents first."""
        found, stack = [], self.children[::-1]
        while stack:
            found.append(plugin := stack.pop())
            stack += plugin.children[::-1]
        return found

    def provider(self, key: Key) -> Plugin | None:
        """Return the active plugin that provides `key` to this one."""
        provision = self._life.registry.find(self._node, key)
        return provision.scope.node.plugin if provision else None

    def missing(self) -> list[Key]:
        """Return the services that it cannot start without, and that no active plugin provides."""
        return self._life.registry.missing(self._node)

    def explain(self) -> str:
        """Say why the plugin is not active."""
        return waiting.explain(self._life, self._node)

    def holdings(self) -> list[tuple[str, str]]:
        """Return the kind and label of each registration, task, call and cleanup that it has now."""
        if not (scope := self._node.scope):
            return []
        return [
            *((entry.kind, entry.label) for entry in scope.registrations),
            *(("running", label) for label in scope.running()),
            *(("cleanup", label) for label in scope.cleanups.values()),
        ]

    async def ready(self) -> None:
        """Wait until it is active. Raises its error, or `NotReady` once it is clear that it cannot be."""
        await waiting.wait_ready(self._life, self._node)

    def undo(self) -> None:
        """Ask for the plugin to be unloaded, without waiting."""
        self._node.request = REMOVE
        self._life.schedule(self._node, urgent=True)

    async def unload(self) -> None:
        """Unload the plugin, after its dependents and children, and wait until that is done.

        Raises `Stuck` if a task, call or cleanup would not end. From inside one of the plugins that are
        being stopped, it does not wait, as that would be to wait for itself.
        """
        scope, self._node.request = self._node.scope, REMOVE
        self._life.advance(self._node)
        if scope and not await scope.wait_ended():
            return
        await trio.lowlevel.checkpoint()
        if scope and scope.stuck:
            raise Stuck(" ".join(scope.stuck))

    aclose = unload

    async def reload(self, target: Target | None = None, config: object = _SAME) -> None:
        """Stop the plugin and set it up again, with new code or config if given. It keeps its place.

        Those are checked first, and nothing changes if they are wrong. Raises if the new setup fails.
        """
        life, node, scope = self._life, self._node, self._node.scope
        target = node.target if target is None else target
        config = node.raw_config if config is _SAME else config  # New code has a new config class.
        prepared = prepare(target, config, node.name)
        if node.state is REMOVED:
            life.attach(node)
        life.registry.unwatch(node)
        node.target, node.raw_config, (node.manifest, node.config) = target, config, prepared
        life.registry.watch(node)
        node.request = RESTART
        life.advance(node)
        if not scope or await scope.wait_ended():
            await waiting.wait_at_rest(life, node)


@attrs.frozen
class StateChanged(Emit, name="kernel/state"):
    """A plugin has moved to another state."""

    plugin: Plugin
    state: State
