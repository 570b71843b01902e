"""Listeners, and the ways to dispatch an event to them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from snaffle.kernel.errors import PluginError, Stuck, Unloaded, ungroup
from snaffle.kernel.events import Collect, Emit, Event, Gate, Parallel, Serial, Waterfall
from snaffle.kernel.handles import Registration, name_of
from snaffle.kernel.readiness import pass_gate
from snaffle.kernel.work import Call, Work

if TYPE_CHECKING:
    from snaffle.kernel.context import Context
    from snaffle.kernel.lifecycle import Lifecycle
    from snaffle.kernel.plugin import Plugin

R = TypeVar("R")


def _gone(event: Event) -> None:
    """Stands in for a listener that was removed while a dispatch had it in hand."""


class Listener(Registration):
    __slots__ = ("event", "fn")

    def __init__(self, ctx: Context, event: type[Event], fn: Callable[..., Any]) -> None:
        if not (isinstance(event, type) and issubclass(event, Event)):
            raise PluginError(f"{ctx.name}: ctx.on() takes an event class, not {event!r}.")
        if not callable(fn):
            raise PluginError(f"{ctx.name}: write ctx.on({event.__name__}, fn), with a function, not {fn!r}.")
        if issubclass(event, Emit) and inspect.iscoroutinefunction(fn):
            raise PluginError(
                f"{ctx.name}: {name_of(fn)} is async, but observers of {event.event_name} are not awaited."
                " Make it a plain def, which can call ctx.spawn()."
            )
        super().__init__(ctx, "listener", event.event_name, Listener._remove)
        self.event = event
        self.fn = fn
        ctx._listeners.add(self)

    def _remove(self) -> None:
        self.fn = _gone
        self._ctx._listeners.discard(self)


class Listeners(dict[type[Event], tuple[Listener, ...]]):
    """Each event's listeners, sorted when first asked for after a change.

    The order is that of the plugins in the tree, so a reloaded plugin gets its place back.
    """

    __slots__ = ("by_event",)

    def __init__(self) -> None:
        self.by_event: dict[type[Event], dict[Listener, None]] = {}

    def __missing__(self, event: type[Event]) -> tuple[Listener, ...]:
        if event not in self.by_event:
            return ()
        self[event] = tuple(_in_tree_order(self.by_event[event]))
        return self[event]

    def add(self, listener: Listener) -> None:
        self.by_event.setdefault(listener.event, {})[listener] = None
        self.pop(listener.event, None)

    def discard(self, listener: Listener) -> None:
        peers = self.by_event[listener.event]
        del peers[listener]
        if not peers:
            del self.by_event[listener.event]
        self.pop(listener.event, None)


def _in_tree_order(listeners: Iterable[Listener]) -> Iterator[Listener]:
    """Walk only the branches that have listeners, each plugin before its children."""
    own: dict[Plugin, list[Listener]] = {}
    below: dict[Plugin | None, list[Plugin]] = {}
    for listener in listeners:
        plugin: Plugin | None = listener._ctx._plugin
        while plugin and plugin not in own:
            own[plugin] = []
            below.setdefault(plugin.parent, []).append(plugin)
            plugin = plugin.parent
        own[listener._ctx._plugin].append(listener)
    stack = below[None]
    while stack:
        yield from own[plugin := stack.pop()]
        if plugin in below:
            stack += sorted(below[plugin], key=lambda child: child._rank, reverse=True)


class _Flight(Work):
    """One run of a waterfall. It has one cancel scope, so no middleware can outlive the loss of another."""

    __slots__ = ("_last", "_listeners", "_lost")

    def __init__(
        self, label: str, listeners: tuple[Listener, ...], last: Callable[[Any], Awaitable[Any]]
    ) -> None:
        super().__init__(label, trio.CancelScope(), trio.lowlevel.current_task())
        self._listeners = listeners
        self._last = last
        self._lost: str | None = None

    async def enter(self, index: int, event: Event) -> Any:
        listener = self._listeners[index] if index < len(self._listeners) else None
        if listener and listener.fn is _gone:
            self._interrupt(listener._ctx)
        if self._lost:  # Cancellation alone would let the rest run as far as its first await.
            await trio.lowlevel.checkpoint()
            self.check()
        if not listener:
            return await self._last(event)
        ctx, middleware, rest = listener._ctx, listener.fn, partial(self.enter, index + 1)
        ctx._work[rest] = self
        try:
            return await middleware(event, rest)
        finally:
            ctx._leave(rest)

    def check(self) -> None:
        if self._lost:
            raise Unloaded(f"{self._lost} was unloaded during {self.label}.")

    def _interrupt(self, by: Context) -> None:
        self._lost = by.name
        self.scope.cancel()


class Dispatcher:
    """The sending half of a `Context`."""

    __slots__ = ("_life", "_listeners")
    _life: Lifecycle
    _listeners: Listeners

    def listening(self, event: type[Event]) -> bool:
        """Say whether anyone listens, for senders whose events are costly to make."""
        return event in self._listeners.by_event

    def roster(self, event: type[Event]) -> object:
        """Return a value that stays equal for as long as the same listeners listen."""
        return self._listeners[event]

    def emit(self, event: Emit) -> None:
        for listener in self._listeners[type(event)]:
            try:
                observe = listener.fn
                observe(event)
            except BaseException as error:
                listener._ctx.report(self._life.contain(error), f"listener for {event.event_name}")

    async def parallel(self, event: Parallel) -> None:
        """Raises `Unloaded`, once the others have finished, if a listener was unloaded in mid-call."""
        lost: list[Unloaded] = []

        async def tell(listener: Listener) -> None:
            try:
                await _ask(listener, event)
            except (Exception, SystemExit, KeyboardInterrupt) as raised:
                error = self._life.contain(ungroup(raised))
                if isinstance(error, Unloaded) and not listener._ctx._open:
                    lost.append(error)
                else:
                    listener._ctx.report(error, f"listener for {event.event_name}")

        if listeners := await self._admitted(event):
            async with trio.open_nursery() as nursery:
                for listener in listeners:
                    nursery.start_soon(tell, listener)
        if lost:
            raise lost[0]

    async def serial(self, event: Serial[R]) -> R | None:
        """Return the first answer. An exception from a listener goes to the caller."""
        for listener in await self._admitted(event):
            answer: R | None = await _ask(listener, event)
            if answer is not None:
                return answer
        return None

    async def collect(
        self,
        event: Collect[R],
        *,
        timeout: float = math.inf,
        revise: Callable[[str, R | Exception], Collect[R]] | None = None,
    ) -> list[tuple[str, R | Exception]]:
        """Ask every listener, and return each answer or exception with the name of its plugin."""
        answers: list[tuple[str, R | Exception]] = []
        listeners = await self._admitted(event)
        for listener in reversed(listeners) if event.last_first else listeners:
            try:
                answer = await _ask(listener, event, timeout)
            except Exception as error:
                answer = error
            if answer is not None:
                answers.append((listener._ctx.name, answer))
                if revise:
                    event = revise(listener._ctx.name, answer)
        return answers

    async def pass_gate(self, gate: Gate) -> object:
        """Wait until `gate` is open. The result stays equal while its events keep the same listeners."""
        if self._life.unsteady():
            await pass_gate(self._life, gate)
        return {event: self._listeners[event] for event in self._listeners.by_event if event.gate == gate}

    async def poll(self, event: Serial[R], patience: float = math.inf) -> list[tuple[str, R | Exception]]:
        """Ask every listener, and return each answer or exception with the name of its plugin.

        One that takes more than `patience` seconds is cancelled, and its answer is `Stuck`.
        """
        answers: list[tuple[str, R | Exception]] = []
        for listener in await self._admitted(event):
            try:
                answer = await _ask(listener, event, patience)
            except Exception as error:
                answer = error
            if answer is not None:
                answers.append((listener._ctx.name, answer))
        return answers

    async def fold(
        self, event: Serial[R], revise: Callable[[str, R | Exception], Serial[R]], patience: float = math.inf
    ) -> None:
        """Like `poll`, but last first, and `revise` turns each answer into the event for the next."""
        for listener in reversed(await self._admitted(event)):
            try:
                answer = await _ask(listener, event, patience)
            except Exception as error:
                answer = error
            if answer is not None:
                event = revise(listener._ctx.name, answer)

    async def waterfall(self, event: Waterfall[R], last: Callable[[Any], Awaitable[R]]) -> R:
        """Pass `event` through the middleware to `last`. Raises `Unloaded` if one is lost on the way."""
        if event.gate and self._life.unsteady():
            await pass_gate(self._life, event.gate)
        listeners = self._listeners[type(event)]
        if not listeners:
            return await last(event)
        flight = _Flight(event.event_name, listeners, last)
        with flight.scope:
            result: R = await flight.enter(0, event)
        flight.check()
        return result

    async def _admitted(self, event: Event) -> tuple[Listener, ...]:
        if event.gate and self._life.unsteady():
            await pass_gate(self._life, event.gate)
        return self._listeners[type(event)]


async def _ask(listener: Listener, event: Event, patience: float = math.inf) -> Any:
    ctx = listener._ctx
    if listener.fn is _gone and event.gate and not ctx._open:
        raise Unloaded(f"{ctx.name} was unloaded during {event.event_name}.")
    answer = listener.fn(event)
    if answer is None or not inspect.isawaitable(answer):
        return answer
    with Call(ctx, f"listener for {event.event_name}"):
        if patience == math.inf:
            return await answer
        with trio.move_on_after(patience):
            return await answer
    raise Stuck(f"{ctx.name} did not answer {event.event_name} within {patience:g} s.")
