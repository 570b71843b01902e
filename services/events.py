"""The events of an open session, as a sequence that holds only the latest in memory."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar, overload

from snaffle.services.lines import decode
from snaffle.services.log import PluginEvent, SessionEvent
from snaffle.services.store import Lines

E = TypeVar("E", bound=SessionEvent)

_WINDOW = 16_384
"""How many events' indexes a search sorts at a time, since its caller may want only the first few."""


class Events(Sequence[SessionEvent]):
    """A log to index, slice and iterate as a list. An older event is decoded each time that it is asked for.

    `select` and `named` read only the events that they yield, so use them to look through a whole log:

        steps = sum(1 for _ in session.events.select(StepStart))
        score = next(session.events.named("review/score", reverse=True), None)

    Its session makes it of the stored `lines` and their `events`, and adds to `lines` what it stores later.
    """

    def __init__(self, lines: Lines, events: Iterable[SessionEvent] = ()) -> None:
        self._lines = lines
        self._places = defaultdict[type | str, "array[int]"](partial(array, "I"))
        """The indexes of the events of each class, and of the plugins' events of each name."""
        for event in events:
            self._index(event)
        self._held: tuple[int, list[SessionEvent]] = len(lines), []
        """How many events are only in `lines`, and the rest. They are one value, as other threads read it."""

    def select(self, *types: type[E], after: int = 0, reverse: bool = False) -> Iterator[E]:
        """Yield the events of these classes that come after seq `after`: in order, or the latest first."""
        return self._find(types, after, reverse)

    def named(self, name: str, *, after: int = 0, reverse: bool = False) -> Iterator[PluginEvent]:
        """Yield the plugins' events that have this name, as `select` does."""
        return self._find([name], after, reverse)

    def append(self, event: SessionEvent) -> None:
        """Add the next event. It is for the session alone: call `Session.append`."""
        self._held[1].append(event)
        self._index(event)

    def release(self) -> None:
        """Let go of the events whose lines are stored."""
        (first, held), stored = self._held, len(self._lines)
        self._held = stored, held[stored - first :]

    def __len__(self) -> int:
        first, held = self._held
        return first + len(held)

    @overload
    def __getitem__(self, index: int) -> SessionEvent: ...
    @overload
    def __getitem__(self, index: slice) -> list[SessionEvent]: ...
    def __getitem__(self, index: int | slice) -> SessionEvent | list[SessionEvent]:
        first, held = self._held
        if not first:
            return held[index]
        at = range(first + len(held))[index]
        if isinstance(at, int):
            return held[at - first] if at >= first else decode(self._lines[at])
        if at.step != 1:
            return [self[each] for each in at]
        older = self._lines[at.start : min(at.stop, first)] if at.start < first else ()
        return [*map(decode, older), *held[max(at.start - first, 0) : max(at.stop - first, 0)]]

    def __iter__(self) -> Iterator[SessionEvent]:
        at = self._held[0]
        yield from map(decode, islice(self._lines, at))
        while at < len(self):
            yield self[at]
            at += 1

    def __reversed__(self) -> Iterator[SessionEvent]:
        first, held = self._held
        yield from reversed(held)
        for at in reversed(range(first)):
            yield decode(self._lines[at])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Events | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} events>"

    def _index(self, event: SessionEvent) -> None:
        self._places[type(event)].append(event.seq - 1)
        if type(event) is PluginEvent:
            self._places[event.name].append(event.seq - 1)

    def _find(self, kinds: Iterable[type | str], after: int, reverse: bool) -> Iterator[Any]:
        known = [self._places[kind] for kind in kinds if kind in self._places]
        starts = range(max(after, 0), end := len(self), _WINDOW)
        for start in reversed(starts) if reverse else starts:
            stop, found = min(start + _WINDOW, end), set[int]()
            for places in known:
                found.update(places[bisect_left(places, start) : bisect_left(places, stop)])
            yield from map(self.__getitem__, sorted(found, reverse=reverse))
