"""Carries calls and values between trio and asyncio.

Data crosses as it is. A function, or an object that has a life of its own, stays at home, and the other side
gets a stand-in whose calls run there. A stand-in that is carried back is the object again. Either way,
context variables go along, and a cancelled caller cancels the other side and waits for its cleanup.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import inspect
import weakref
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import attrs
import outcome

from snaffle.kernel.errors import SnaffleError
from snaffle.kernel.events import Event
from snaffle.kernel.runtimes.sides import Job, Side

T = TypeVar("T")

adopter = contextvars.ContextVar[dict[Any, None] | None]("snaffle tasks", default=None)
"""The set that the asyncio tasks which are made from here belong to."""

RULES: dict[str, Callable[[Any, Crossing], Any]] = {}
"""By name, the keywords and members of Snaffle's own objects that are carried by a rule of their own."""

_TAKE_TARGETS = {"plugin", "load", "check", "reload", "submit_blocking"}
"""The kernel's methods whose arguments must not be carried, as they choose where their function runs."""
_SIGNS_OF_LIFE = {"__await__", "__aenter__", "__aiter__", "__call__", "for_plugin", "undo"}
_PASSED_ON = {"__call__", "__enter__", "__exit__", "__aiter__", "__anext__", "__iter__", "__next__"}
_PASSED_ON |= {
    "__len__",
    "__bool__",
    "__contains__",
    "__getitem__",
    "__setitem__",
    "__delitem__",
    "for_plugin",
}


class Crossing:
    """The way to the code and objects that live on the side `home`, for the side `away`."""

    def __init__(
        self, home: Side, away: Side, tasks: dict[Any, None] | None = None, back: Crossing | None = None
    ) -> None:
        self.home, self.away, self.tasks = home, away, tasks
        self.back: Crossing = back or Crossing(away, home, tasks, self)
        self._proxies = weakref.WeakValueDictionary[int, Proxy]()
        self.copies = weakref.WeakKeyDictionary[Any, Any]()
        """Of the records that compare by identity, so that carrying one twice gives one copy."""

    def call(self, fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Call a plain function at home, from any thread, and block until it returns."""
        if self.home.is_current():
            return fn(*args, **kwargs)
        return self.home.call(functools.partial(self.variables().run, fn, *args, **kwargs), self.away)

    @overload
    async def run(self, fn: Callable[..., Awaitable[T]], /, *args: object) -> T: ...
    @overload
    async def run(self, fn: Callable[..., Awaitable[T] | T], /, *args: object) -> T: ...
    async def run(self, fn: Callable[..., Any], /, *args: object) -> Any:
        """Run a sync or async function in a task at home. It costs one wake-up each way."""
        bound = functools.partial(_finish, fn, *args)
        return await (bound() if self.home.is_current() else Errand(self, bound).result())

    async def finish(self, awaitable: Awaitable[Any]) -> Any:
        """Await something from home, there, and carry its value."""
        value = await self.run(lambda: awaitable)
        return value if self.home.is_current() else self.carry(value)

    def carry(self, value: Any) -> Any:
        """Return a value from home as the other side must hold it."""
        if isinstance(value, Proxy):
            return value.proxy_of if value.proxy_by.home is self.away else value
        return carried(value, self)

    def carry_member(self, owner: object, name: str, value: Any) -> Any:
        """Carry the value of one of `owner`'s attributes, or of a keyword for one of its methods."""
        if name in RULES and type(owner).__module__.startswith("snaffle."):
            return RULES[name](value, self)
        return self.carry(value)

    def keywords(self, owner: object, given: Mapping[str, Any]) -> dict[str, Any]:
        """Carry home the keywords for one of `owner`'s methods."""
        return {name: self.back.carry_member(owner, name, value) for name, value in given.items()}

    def lend(self, value: Any, kind: type[Proxy] | None = None) -> Any:
        """Like `carry`, but always make a proxy, of the class `kind` if given."""
        if isinstance(value, Proxy):
            return self.carry(value)
        if (proxy := self._proxies.get(id(value))) is None or (kind and not isinstance(proxy, kind)):
            special = frozenset(name for name in _SPECIAL if hasattr(type(value), name))
            proxy = self._proxies[id(value)] = _class_with(kind or Proxy, special)(value, self)  # type: ignore[arg-type]
        return proxy

    def function(self, fn: Callable[..., Any], *, carry_arguments: bool = True) -> Callable[..., Any]:
        """Return a function that calls `fn` at home. It is async if `fn` is."""
        owner = getattr(fn, "__self__", None)

        def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
            if carry_arguments:
                args, kwargs = tuple(map(self.back.carry, args)), self.keywords(owner, kwargs)
            return functools.partial(fn, *args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            if self.home.is_current():
                return await fn(*args, **kwargs)
            return self.carry(await self.run(bind(args, kwargs)))

        def blocking(*args: Any, **kwargs: Any) -> Any:
            return (
                fn(*args, **kwargs) if self.home.is_current() else self.carry(self.call(bind(args, kwargs)))
            )

        named = fn.func if isinstance(fn, functools.partial) else fn
        stand_in: Any = awaiting if inspect.iscoroutinefunction(fn) else blocking
        functools.update_wrapper(stand_in, named, updated=())
        stand_in.__wrapped__ = fn
        return stand_in  # type: ignore[no-any-return]

    def variables(self) -> contextvars.Context:
        """Return the context variables for a call that goes home from here."""
        context = self.away.variables() if self.away.is_current() else contextvars.copy_context()
        context.run(adopter.set, self.tasks)
        return context


async def _finish(fn: Callable[..., Any], /, *args: object) -> Any:
    value = fn(*args)
    return await value if inspect.isawaitable(value) else value


class Errand(Generic[T]):
    """A task at home, started from away. `on_end` is called away when it has ended."""

    def __init__(
        self, crossing: Crossing, fn: Callable[[], Awaitable[T]], on_end: Job = lambda: None
    ) -> None:
        self._home, self._away = home, away = crossing.home, crossing.away
        if not away.is_current():
            raise SnaffleError("This can be awaited only on the event loop that it was handed to.")
        self.ended, context = away.flag(), crossing.variables()
        self.outcome: outcome.Outcome[T]

        def end(result: outcome.Outcome[T]) -> None:
            self.outcome = result
            self.ended.set()
            on_end()

        def start() -> None:
            self._cancel = home.spawn(fn, context, lambda result: away.notify(lambda: end(result)))

        home.post(start)

    def cancel(self) -> None:
        """Cancel the task."""
        self._home.notify(lambda: self._cancel())

    async def result(self, *, cancellable: bool = True) -> T:
        """Wait for the task to end, even if the caller is cancelled. That cancels it, if `cancellable`."""
        await self._away.see_through(self.ended, self.cancel if cancellable else lambda: None)
        return self.outcome.unwrap()


class Held:
    """A context manager from home, for an `async with` away. One task at home enters it and leaves it.

    `on_lost` is called if it raises while the block is still going on, as one with a task group can.
    """

    def __init__(
        self,
        crossing: Crossing,
        make: Callable[[], Any],
        on_lost: Callable[[BaseException], object] | None = None,
    ) -> None:
        self._crossing, self._make, self._on_lost = crossing, make, on_lost
        self._error: BaseException | None = None
        self._inside = False
        self.variables: dict[contextvars.ContextVar[Any], Any] = {}
        """The context variables that entering it has set."""

    async def __aenter__(self) -> Any:
        home, away = self._crossing.home, self._crossing.away
        self._settled = settled = away.flag()
        values: list[Any] = []

        async def stay(value: object, before: contextvars.Context) -> None:
            values.append(value)
            now = contextvars.copy_context().items()
            self.variables = {key: new for key, new in now if key not in before or before[key] is not new}
            self._released = home.flag()
            away.notify(settled.set)
            await self._released.wait()
            if self._error is not None:
                raise self._error

        async def hold() -> None:
            before = contextvars.copy_context()
            if hasattr(manager := self._make(), "__aenter__"):
                async with manager as value:
                    await stay(value, before)
            else:
                with manager as value:
                    await stay(value, before)

        self._errand = errand = Errand(self._crossing, hold, self._ended)
        try:
            await settled.wait()
        except BaseException:
            errand.cancel()
            await away.see_through(errand.ended, lambda: None)
            raise
        if errand.ended.is_set():
            errand.outcome.unwrap()
        self._inside = True
        return self._crossing.carry(values.pop())

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        lost, self._inside = not self._inside, False
        if error is not None and not isinstance(error, Exception):  # Each side has its own cancellation.
            self._errand.cancel()
            await self._crossing.away.see_through(self._errand.ended, lambda: None)
        elif not lost:
            self._error = error
            self._crossing.home.notify(self._released.set)
            await self._errand.result()
            return True
        return False

    def _ended(self) -> None:
        self._settled.set()
        if self._inside and self._on_lost and isinstance(result := self._errand.outcome, outcome.Error):
            self._inside = False
            self._on_lost(result.error)


class Proxy:
    """Stands for an object on the other side. Its methods run there, and a plain one blocks until it returns.

    Attributes are read in place, and `isinstance` and `match` see the object's own class.
    """

    __slots__ = ("__weakref__", "_held", "proxy_by", "proxy_of")
    proxy_of: Any
    proxy_by: Crossing
    _held: list[Held]

    def __init__(self, value: object, crossing: Crossing) -> None:
        for name, member in {"proxy_of": value, "proxy_by": crossing, "_held": []}.items():
            object.__setattr__(self, name, member)

    if not TYPE_CHECKING:  # A subclass that declares its members keeps its misspellings flagged.

        @property
        def __class__(self) -> type:
            return type(self.proxy_of)

        def __getattr__(self, name: str) -> Any:
            member, crossing, module = (
                getattr(self.proxy_of, name),
                self.proxy_by,
                type(self.proxy_of).__module__,
            )
            if crossing.home.is_current():
                return member
            if name in _TAKE_TARGETS and module.startswith("snaffle.kernel.") and callable(member):
                return crossing.function(member, carry_arguments=False)
            return crossing.carry_member(self.proxy_of, name, member)

        def __setattr__(self, name: str, value: object) -> None:
            setattr(self.proxy_of, name, self.proxy_by.back.carry_member(self.proxy_of, name, value))

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.proxy_of), *dir(type(self))})

    def __eq__(self, other: object) -> bool:
        return bool(self.proxy_of == (other.proxy_of if isinstance(other, Proxy) else other))

    def __hash__(self) -> int:
        return hash(self.proxy_of)

    def __repr__(self) -> str:
        return repr(self.proxy_of)

    def __str__(self) -> str:
        return str(self.proxy_of)


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: self.proxy_by.function(getattr(self.proxy_of, name))(
        *args, **kwargs
    )


def _await(self: Proxy) -> Generator[Any, None, Any]:
    return self.proxy_by.finish(self.proxy_of).__await__()


async def _enter(self: Proxy) -> Any:
    if self.proxy_by.home.is_current():
        return await self.proxy_of.__aenter__()
    value = await (held := Held(self.proxy_by, lambda: self.proxy_of)).__aenter__()
    self._held.append(held)
    return value


async def _exit(self: Proxy, *error: Any) -> Any:
    return await (self.proxy_of if self.proxy_by.home.is_current() else self._held.pop(0)).__aexit__(*error)


_SPECIAL = {name: _passing_on(name) for name in _PASSED_ON}
_SPECIAL |= {"__await__": _await, "__aenter__": _enter, "__aexit__": _exit}


@functools.cache
def _class_with(base: type[Proxy], special: frozenset[str]) -> type[Proxy]:
    """Python looks these methods up on the class, so a proxy's class has just those that its object has."""
    return type(base.__name__, (base,), {name: _SPECIAL[name] for name in special if not hasattr(base, name)})


_alive = weakref.WeakKeyDictionary[type, bool]()


def is_alive(kind: type) -> bool:
    """Say whether a class's objects belong to an event loop, as those with an async method do."""
    if (known := _alive.get(kind)) is None:
        members = [item for base in kind.__mro__[:-1] for item in list(vars(base).items())]
        known = _alive[kind] = any(
            name in _SIGNS_OF_LIFE or inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
            for name, each in members
        )
    return known


@functools.singledispatch
def carried(value: Any, crossing: Crossing) -> Any:
    """Return `value` as the side away from it must hold it. Register a class that needs a rule of its own."""
    kind = type(value)
    if kind in (str, int, float, bool, bytes) or value is None:
        return value
    if isinstance(value, type) or kind.__module__ in ("types", "typing", "typing_extensions"):
        return value  # A type such as `list[int]` can be called, and is data all the same.
    if kind in (list, tuple):
        items = [crossing.carry(item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=False)) else kind(items)
    if inspect.isroutine(value) or kind is functools.partial:
        return crossing.function(value)
    if inspect.iscoroutine(value):  # A task can be made only of a real one.
        return crossing.finish(value)
    if is_alive(kind) and not isinstance(value, Event):
        return crossing.lend(value)
    if not attrs.has(kind) or not attrs.inspect(kind).is_frozen:
        return value  # It may be changed, so a copy would not do.
    if kind.__eq__ is not object.__eq__:
        return _carry_record(value, crossing)
    if (record := crossing.copies.get(value) or _carry_record(value, crossing)) is not value:
        crossing.copies[value] = record
    return record


def _carry_record(value: Any, crossing: Crossing) -> Any:
    """Return a frozen record, such as an event, or a copy of it if it holds something that is alive."""
    record = value
    for name in (field.name for field in attrs.fields(type(value)) if not field.name.startswith("_")):
        if (new := crossing.carry_member(value, name, old := getattr(value, name, None))) is not old:
            record = copy.copy(value) if record is value else record
            object.__setattr__(record, name, new)
    return record
