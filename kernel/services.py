"""Services: who provides each, and who is waiting for it."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar, Self

import trio

from snaffle.kernel.errors import PluginError
from snaffle.kernel.handles import Registration
from snaffle.kernel.manifest import Key, key_name

if TYPE_CHECKING:
    from snaffle.kernel.context import Context
    from snaffle.kernel.plugin import Plugin


class Service:
    """A base for services that plugins register things with.

    Each plugin is handed its own view of the service. The views share all state but `owner`, which is
    the context of the plugin that was handed it. So `self.owner.register(...)` ties an entry's life to
    the plugin that asked for it, whichever task makes the call.
    """

    __slots__ = ("__dict__", "__weakref__", "owner")
    gate_methods: ClassVar[Collection[str] | None] = None
    """The methods by which `owner` can come to keep a gate, or None if any of them may."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__dict__.get("__slots__"):
            raise PluginError(f"{cls.__name__} cannot have slots: a service's views share its __dict__.")

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        """The provider's context."""
        self.owner = ctx

    def for_plugin(self, ctx: Context) -> Self:
        view = object.__new__(type(self))
        view.__dict__ = self.__dict__
        view.owner = ctx
        return view


class Provision(Registration):
    """One registration of a service. Its users restart when it goes, even if its provider stays."""

    __slots__ = ("slot", "users", "value")

    def __init__(self, ctx: Context, key: Key, value: object) -> None:
        self.slot = ctx._plugin._slot(key)
        if rival := ctx._life.registry.provisions.get(self.slot):
            raise PluginError(
                f"{rival._ctx.name} and {ctx.name} both provide {key_name(key)}."
                " Disable one of them, or isolate the service."
            )
        super().__init__(ctx, "service", key_name(key), Provision._remove)
        self.value = value
        self.users: dict[Context, None] = {}
        ctx._life.registry.provisions[self.slot] = self

    def given_to(self, ctx: Context) -> object:
        return self.value.for_plugin(ctx) if isinstance(self.value, Service) else self.value

    async def aclose(self) -> None:
        """Withdraw the service, and wait until its users have let go of it."""
        self.undo()
        self._ctx._life.advance()
        for user in list(self.users):
            await user._plugin._outlast(user)
        await trio.lowlevel.checkpoint()

    def _remove(self) -> None:
        life = self._ctx._life
        del life.registry.provisions[self.slot]
        for user in self.users:
            life.request(user._plugin, urgent=True)


class Registry:
    """A slot is a service's key, paired with a label where the key is isolated."""

    __slots__ = ("provisions", "watchers")

    def __init__(self) -> None:
        self.provisions: dict[object, Provision] = {}
        self.watchers: dict[object, dict[Plugin, None]] = {}

    def visible(self, slot: object) -> Provision | None:
        provision = self.provisions.get(slot)
        return provision if provision and provision._ctx._plugin.active else None

    def watch(self, plugin: Plugin) -> None:
        for need in plugin.needs:
            self.watchers.setdefault(plugin._slot(need.key), {})[plugin] = None

    def unwatch(self, plugin: Plugin) -> None:
        for need in plugin.needs:
            peers = self.watchers.get(slot := plugin._slot(need.key), {})
            peers.pop(plugin, None)  # Two needs may have one key.
            if not peers:
                self.watchers.pop(slot, None)
