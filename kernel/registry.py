"""Who provides each service, and who needs it."""

import inspect
import typing
from typing import Any, Protocol

from snaffle.kernel.errors import PluginError
from snaffle.kernel.manifest import Key, key_name
from snaffle.kernel.state import ACTIVE, Node, Provision, Scope

_ADDED_BY_TYPING = {"__init__", "__subclasshook__", "__annotate__", "__annotate_func__"}


class Registry:
    """The services of a kernel, by slot. A slot is a key, paired with a realm where the key is isolated."""

    def __init__(self) -> None:
        self.provisions: dict[object, Provision] = {}
        self.watchers: dict[object, dict[Node, None]] = {}
        """The mounted plugins that need each slot, whether or not they have it."""

    def add(self, scope: Scope, key: Key, value: object) -> Provision:
        """Register a service, or raise `PluginError` if it has a rival or does not fit its protocol."""
        name = scope.node.name
        if not callable(key):
            raise PluginError(f"{name}: a service's key is its class, as in ctx.provide(Database, db).")
        scope.admit("service", while_draining=False)
        if missing := missing_members(key, value):
            raise PluginError(
                f"{name}: the {type(value).__name__} that it provides as {key_name(key)} lacks {missing}."
            )
        slot = scope.node.slot(key)
        if rival := self.provisions.get(slot):
            raise PluginError(
                f"{rival.scope.node.name} and {name} both provide {key_name(key)}."
                " Disable one of them, or isolate the service."
            )
        provision = Provision(scope, "service", key_name(key), self._remove, slot=slot, value=value)
        self.provisions[slot] = provision
        if scope.node.state is ACTIVE:
            self.announce(provision)
        return provision

    def _remove(self, provision: Provision) -> None:
        del self.provisions[provision.slot]
        for user in provision.users:
            user.life.schedule(user.node, urgent=True)

    def announce(self, provision: Provision) -> None:
        """Have the plugins that need a service looked at, now that it is visible."""
        for node in self.watchers.get(provision.slot, ()):
            provision.scope.life.schedule(node)

    def find(self, node: Node, key: Key) -> Provision | None:
        """Return the service that `node` sees under `key`. It is invisible until its provider is active."""
        provision = self.provisions.get(node.slot(key) if node.realms else key)
        return provision if provision and provision.scope.node.state is ACTIVE else None

    def supply(self, node: Node) -> tuple[Provision | None, ...] | None:
        """Return what each of `node`'s needs would be given, or None if it cannot start."""
        found = []
        for need in node.manifest.needs:
            if not (provision := self.find(node, need.key)) and not need.optional:
                return None
            found.append(provision)
        return tuple(found)

    def missing(self, node: Node) -> list[Key]:
        """Return the keys that `node` cannot start without, and does not see."""
        return [need.key for need in node.manifest.needs if not (need.optional or self.find(node, need.key))]

    def watch(self, node: Node) -> None:
        """Note what `node` needs."""
        for need in node.manifest.needs:
            self.watchers.setdefault(node.slot(need.key), {})[node] = None

    def unwatch(self, node: Node) -> None:
        """Forget what `node` needs."""
        for need in node.manifest.needs:
            peers = self.watchers.get(slot := node.slot(need.key), {})
            peers.pop(node, None)  # Two needs may have one key.
            if not peers:
                self.watchers.pop(slot, None)


def missing_members(key: Any, value: object) -> str:
    """List for a message what `value` lacks, if `key` is a protocol. No property is run to find out."""
    key, missing = typing.get_origin(key) or key, {}
    if Protocol not in getattr(key, "__bases__", ()):
        return ""
    for base in (base for base in key.__mro__ if base not in (Protocol, typing.Generic, object)):
        for name, member in {**inspect.get_annotations(base), **vars(base)}.items():
            is_method = inspect.isfunction(member)
            if name in _ADDED_BY_TYPING or (name.startswith("_") and not is_method):
                continue
            if isinstance(inspect.getattr_static(value, name, None), property):
                continue
            if not hasattr(value, name) or (is_method and not callable(getattr(value, name))):
                missing[name] = f"{name}()" if is_method else name
    return ", ".join(missing.values())
