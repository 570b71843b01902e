"""The five kinds of event. An event's class fixes how it is dispatched and what it returns."""

from collections.abc import Awaitable, Callable
from typing import ClassVar, Generic, Protocol, Self, TypeVar

import attrs
import msgspec

R = TypeVar("R")
E = TypeVar("E")
L = TypeVar("L")

Next = Callable[[E], Awaitable[R]]
"""The rest of a waterfall. Middleware calls it with the event, or with a changed copy."""

_Answerer = Callable[[E], Awaitable[R | None] | R | None]


class Gate(msgspec.Struct, frozen=True):
    """Makes a group of events fail closed. Gates of one name are one gate.

    A plugin that listens to one of the events keeps the gate. None of them is dispatched while a keeper is
    starting or reloading, and they raise `NotReady` while one is down.

    ```python
    POLICY = Gate("policy")

    class MayRun(Collect[str], gate=POLICY): ...
    ```
    """

    name: str


class Event:
    """The base of the five kinds. Subclass one of those, as a frozen attrs class.

    The class keywords are `name`, which is shown in errors and listings, and `gate`, a `Gate` or its name.
    """

    __slots__ = ()
    event_name: ClassVar[str]
    gate: ClassVar[Gate | None] = None

    def __init_subclass__(cls, name: str | None = None, gate: Gate | str | None = None) -> None:
        super().__init_subclass__()
        # attrs builds a slotted class a second time, without the keywords.
        cls.event_name = name or cls.__dict__.get("event_name", cls.__name__)
        cls.gate = (Gate(gate) if gate and isinstance(gate, str) else gate) or cls.gate


class Listenable(Protocol[L]):
    """Lets a type checker read the type of an event's listeners off the event's class."""

    def _listener(self, listener: L) -> L: ...


class Emit(Event):
    """News for sync observers, called in order. One that raises is reported, and the rest still run.

    ```python
    @attrs.frozen
    class Saved(Emit, name="doc/saved"):
        title: str

    ctx.on(Saved, lambda event: print(event.title))
    ctx.emit(Saved("Notes"))
    ```
    """

    __slots__ = ()

    def _listener(self, listener: Callable[[Self], None]) -> Callable[[Self], None]:
        return listener


class Parallel(Event):
    """Work for listeners that are awaited together. One that raises is reported, and the rest still run.

    ```python
    ctx.on(Flush, lambda event: file.flush())
    await ctx.parallel(Flush())
    ```
    """

    __slots__ = ()

    def _listener(self, listener: Callable[[Self], Awaitable[None]]) -> Callable[[Self], Awaitable[None]]:
        return listener


class Serial(Event, Generic[R]):
    """A question for listeners, sync or async, in order. The first answer other than None wins.

    ```python
    ctx.on(Lookup, lambda event: cache.get(event.key))
    value = await ctx.serial(Lookup("home"))
    ```
    """

    __slots__ = ()

    def _listener(self, listener: _Answerer[Self, R]) -> _Answerer[Self, R]:
        return listener


class Collect(Event, Generic[R]):
    """A question for every listener, sync or async, in turn. The sender gets all answers and exceptions.

    ```python
    ctx.on(MayRun, lambda event: "Not on Sundays." if event.day == 6 else None)
    for plugin, objection in await ctx.collect(MayRun(day=6)):
        print(plugin, objection)
    ```
    """

    __slots__ = ()
    last_first: ClassVar[bool] = False
    """Set this in a subclass to ask the last plugin first, so that the first has the last word."""

    def _listener(self, listener: _Answerer[Self, R]) -> _Answerer[Self, R]:
        return listener


class Waterfall(Event, Generic[R]):
    """A call that passes through middleware. The first plugin's is outermost.

    ```python
    async def shout(event: Send, next: Next[Send, str]) -> str:
        return await next(Send(event.text.upper()))

    ctx.on(Send, shout)
    receipt = await ctx.waterfall(Send("hello"), deliver)
    ```
    """

    __slots__ = ()

    def _listener(
        self, listener: Callable[[Self, Next[Self, R]], Awaitable[R]]
    ) -> Callable[[Self, Next[Self, R]], Awaitable[R]]:
        return listener


@attrs.frozen
class Failure(Emit, name="kernel/error"):
    """An exception that had no caller to go to."""

    plugin: str
    during: str
    error: BaseException
