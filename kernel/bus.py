"""Listeners, their order, and the five ways to dispatch an event to them."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any

import trio

from snaffle.kernel.errors import PluginError, Stuck, Unloaded, name_of, ungroup
from snaffle.kernel.events import Collect, Emit, Event, Gate
from snaffle.kernel.state import Node, Registration, Scope, Work
from snaffle.kernel.tasks import Visit


class Listener(Registration, kw_only=True):
    """One function's registration for one class of event."""

    event: type[Event]
    fn: Callable[..., Any]


def _removed(event: Event) -> None:
    """Stands in for a listener that was removed while a dispatch had it in hand."""


class Bus:
    """Every listener of a kernel. `Context` documents the ways to dispatch, and waits at the gate first."""

    def __init__(self) -> None:
        self.listeners: dict[type[Event], dict[Listener, None]] = {}
        self._sorted: dict[type[Event], tuple[Listener, ...]] = {}
        self._withdraw = self._remove  # Bound once, for all listeners to share.
        self._behind: dict[Gate, dict[type[Event], tuple[Listener, ...]]] = {}

    def add(self, scope: Scope, event: Any, fn: Callable[..., Any]) -> Listener:
        """Register a listener, or raise `PluginError` if it could never work."""
        name = scope.node.name
        if not (isinstance(event, type) and issubclass(event, Event)):
            raise PluginError(f"{name}: ctx.on() takes an event class, not {event!r}.")
        if not callable(fn):
            raise PluginError(f"{name}: write ctx.on({event.__name__}, fn), with a function, not {fn!r}.")
        if issubclass(event, Emit) and inspect.iscoroutinefunction(fn):
            raise PluginError(
                f"{name}: {name_of(fn)} is async, but observers of {event.event_name} are not awaited."
                " Make it a plain def, which can call ctx.spawn()."
            )
        listener = Listener(
            scope, "listener", event.event_name, self._withdraw, event.gate, event=event, fn=fn
        )
        self.listeners.setdefault(event, {})[listener] = None
        self._changed(event)
        return listener

    def _remove(self, listener: Listener) -> None:
        listener.fn = _removed
        del self.listeners[listener.event][listener]
        if not self.listeners[listener.event]:
            del self.listeners[listener.event]
        self._changed(listener.event)

    def _changed(self, event: type[Event]) -> None:
        self._sorted.pop(event, None)
        if event.gate:
            self._behind.pop(event.gate, None)

    def in_order(self, event: type[Event]) -> tuple[Listener, ...]:
        """Return an event's listeners in the order of the tree, where a reloaded plugin keeps its place."""
        if event not in self._sorted:
            if event not in self.listeners:
                return ()
            self._sorted[event] = tuple(_in_tree_order(self.listeners[event]))
        return self._sorted[event]

    def forget_order(self) -> None:
        """Sort again at the next dispatch, as plugins have changed places."""
        self._sorted.clear()
        self._behind.clear()

    def behind(self, gate: Gate) -> dict[type[Event], tuple[Listener, ...]]:
        """Return the listeners of each event that has this gate."""
        if gate not in self._behind:
            self._behind[gate] = {each: self.in_order(each) for each in self.listeners if each.gate == gate}
        return self._behind[gate]

    def emit(self, event: Emit) -> None:
        """Call each observer, and report those that raise."""
        for listener in self._sorted.get(type(event)) or self.in_order(type(event)):
            try:
                listener.fn(event)
            except BaseException as error:
                scope = listener.scope
                scope.life.report(scope, scope.life.contain(error), f"listener for {event.event_name}")

    async def parallel(self, event: Event) -> None:
        """Await all listeners together, and report those that raise."""
        lost: list[Unloaded] = []

        async def tell(listener: Listener) -> None:
            scope = listener.scope
            try:
                await _ask(listener, event)
            except (Exception, SystemExit, KeyboardInterrupt) as raised:
                error = scope.life.contain(ungroup(raised))
                if isinstance(error, Unloaded) and not scope.open:
                    lost.append(error)
                else:
                    scope.life.report(scope, error, f"listener for {event.event_name}")

        if listeners := self.in_order(type(event)):
            async with trio.open_nursery() as nursery:
                for listener in listeners:
                    nursery.start_soon(tell, listener)
        if lost:
            raise lost[0]

    async def serial(self, event: Event) -> Any:
        """Return the first answer."""
        for listener in self.in_order(type(event)):
            if (answer := await _ask(listener, event)) is not None:
                return answer
        return None

    async def collect(
        self, event: Collect[Any], timeout: float, revise: Callable[[str, Any], Collect[Any]] | None
    ) -> list[tuple[str, Any]]:
        """Return every answer and exception, each with the name of its plugin."""
        answers, listeners = [], self.in_order(type(event))
        for listener in reversed(listeners) if event.last_first else listeners:
            try:
                answer = await _ask(listener, event, timeout)
            except Exception as error:
                answer = error
            if answer is not None:
                answers.append((listener.scope.node.name, answer))
                event = revise(*answers[-1]) if revise else event
        return answers

    async def waterfall(self, event: Event, last: Callable[[Any], Awaitable[Any]]) -> Any:
        """Pass the event through the middleware to `last`."""
        if not (listeners := self.in_order(type(event))):
            return await last(event)
        chain = _Chain(event.event_name, listeners, last)
        with chain.cancel_scope:
            result = await chain.enter(0, event)
        chain.check()
        return result


async def _ask(listener: Listener, event: Event, timeout: float = math.inf) -> Any:
    name = listener.scope.node.name
    if listener.fn is _removed and event.gate and not listener.scope.open:
        raise Unloaded(f"{name} was unloaded during {event.event_name}.")
    answer = listener.fn(event)
    if answer is None or not inspect.isawaitable(answer):
        return answer
    with Visit(listener.scope, f"listener for {event.event_name}"):
        if timeout == math.inf:
            return await answer
        with trio.move_on_after(timeout):
            return await answer
    raise Stuck(f"{name} did not answer {event.event_name} within {timeout:g} s.")


class _Chain(Work):
    """One run of a waterfall. It has one cancel scope, so no middleware can outlive the loss of another."""

    def __init__(self, label: str, listeners: tuple[Listener, ...], last: Callable[[Any], Awaitable[Any]]):
        super().__init__(label, trio.CancelScope(), trio.lowlevel.current_task())
        self._listeners, self._last = (*listeners, None), last
        self._lost: str | None = None

    async def enter(self, index: int, event: Event) -> Any:
        listener = self._listeners[index]
        if listener and listener.fn is _removed:
            self.interrupt(listener.scope)
        if self._lost:  # Cancellation alone would let the rest run as far as its first await.
            await trio.lowlevel.checkpoint()
            self.check()
        if not listener:
            return await self._last(event)
        rest = partial(self.enter, index + 1)
        listener.scope.work[rest] = self
        try:
            return await listener.fn(event, rest)
        finally:
            listener.scope.leave(rest)

    def check(self) -> None:
        if self._lost:
            raise Unloaded(f"{self._lost} was unloaded during {self.label}.")

    def interrupt(self, by: Scope) -> None:
        self._lost = by.node.name
        self.cancel_scope.cancel()


def _in_tree_order(listeners: Iterable[Listener]) -> Iterator[Listener]:
    """Walk only the branches that have listeners, each plugin before its children."""
    own: dict[Node, list[Listener]] = {}
    below: dict[Node | None, list[Node]] = {}
    for listener in listeners:
        node: Node | None = listener.scope.node
        while node and node not in own:
            own[node] = []
            parent = node.parent.node if node.parent else None
            below.setdefault(parent, []).append(node)
            node = parent
        own[listener.scope.node].append(listener)
    stack = below[None]
    while stack:
        yield from own[node := stack.pop()]
        stack += sorted(below.get(node, ()), key=lambda child: child.rank, reverse=True)
