"""A base class for the services that plugins register things with."""

from collections.abc import Collection
from typing import ClassVar, Self

from snaffle.kernel.context import Context
from snaffle.kernel.errors import PluginError


class Service:
    """A service that hands each plugin its own view, so that it knows who is calling.

    The views share all state but `owner`, which is the context of the plugin that was handed it. So an entry
    goes with the plugin that asked for it, whichever task makes the call.

    ```python
    class Routes(Service):
        def add(self, path: str, handler: Handler) -> Handle:
            handle = self.owner.register(lambda: self.table.pop(path), "route", path)
            self.table[path] = handler
            return handle
    ```

    Subclassing is optional: the kernel calls `for_plugin` on any service whose class has it.
    """

    __slots__ = ("__dict__", "__weakref__", "owner")

    gate_methods: ClassVar[Collection[str] | None] = None
    """The methods by which `owner` can come to keep a gate, or None if any of them may. A plugin that calls
    none of these is no policy, so gated events do not wait for its setup."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__dict__.get("__slots__"):
            raise PluginError(f"{cls.__name__} cannot have slots: a service's views share its __dict__.")

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        """The provider's context."""
        self.owner = ctx

    def for_plugin(self, ctx: Context) -> Self:
        """Return the view whose `owner` is `ctx`."""
        view = object.__new__(type(self))
        view.__dict__ = self.__dict__
        view.owner = ctx
        return view
