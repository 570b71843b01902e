"""The four kinds of event. An event's class fixes how it is dispatched and what it returns."""

from collections.abc import Awaitable, Callable
from typing import ClassVar, Generic, Protocol, Self, TypeVar

import attrs

R = TypeVar("R")
E = TypeVar("E")
L = TypeVar("L")

Next = Callable[[E], Awaitable[R]]
"""The rest of a waterfall. Middleware calls it with the event, or with a changed copy."""


@attrs.frozen
class Gate:
    """Holds back its events while a plugin that keeps it is not active. Gates of one name are one gate."""

    name: str


class Event:
    """Subclass one of the four modes as a frozen attrs class: `class Saved(Emit, name="doc/saved")`.

    Events that share a `gate` fail closed. They are not dispatched while a plugin that listens to one
    of them is starting or reloading, and raise `NotReady` while such a plugin is down.
    """

    __slots__ = ()
    event_name: ClassVar[str]
    gate: ClassVar[Gate | None] = None

    def __init_subclass__(cls, name: str | None = None, gate: Gate | str | None = None) -> None:
        super().__init_subclass__()
        # attrs builds a slotted class a second time, without the keywords.
        cls.event_name = name or cls.__dict__.get("event_name", cls.__name__)
        cls.gate = (Gate(gate) if isinstance(gate, str) else gate) or cls.gate


class Listenable(Protocol[L]):
    """Lets a type checker read the type of an event's listeners off the event's class."""

    def _listener(self, listener: L) -> L: ...


class Emit(Event):
    """Sync observers, called in order. One that raises is reported, and the rest still run."""

    __slots__ = ()

    def _listener(self, listener: Callable[[Self], None]) -> Callable[[Self], None]:
        return listener


class Parallel(Event):
    """Listeners that are awaited together. One that raises is reported, and the rest still run."""

    __slots__ = ()

    def _listener(self, listener: Callable[[Self], Awaitable[None]]) -> Callable[[Self], Awaitable[None]]:
        return listener


class Serial(Event, Generic[R]):
    """Listeners, sync or async, that are asked in order. The first answer other than None wins."""

    __slots__ = ()

    def _listener(
        self, listener: Callable[[Self], Awaitable[R | None] | R | None]
    ) -> Callable[[Self], Awaitable[R | None] | R | None]:
        return listener


class Collect(Event, Generic[R]):
    """Listeners, sync or async, that are all asked in turn. The sender gets every answer and exception."""

    __slots__ = ()
    last_first: ClassVar[bool] = False
    """Set this in a subclass to ask the last plugin first, so that the first has the last word."""

    def _listener(
        self, listener: Callable[[Self], Awaitable[R | None] | R | None]
    ) -> Callable[[Self], Awaitable[R | None] | R | None]:
        return listener


class Waterfall(Event, Generic[R]):
    """Middleware, `async def (event, next)`. The first plugin's is outermost."""

    __slots__ = ()

    def _listener(
        self, listener: Callable[[Self, Next[Self, R]], Awaitable[R]]
    ) -> Callable[[Self, Next[Self, R]], Awaitable[R]]:
        return listener
