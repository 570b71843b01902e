"""Tools as people write them, each with arguments and the value that it must then receive.

This imports nothing of Snaffle's, so that other frameworks can be given the same table.
"""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import functools
import ipaddress
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, NewType, Optional, TypeVar

import pydantic
from pydantic import AliasChoices, BaseModel, Field
from typing_extensions import TypeAliasType, TypedDict, Unpack

if TYPE_CHECKING:
    from decimal import Decimal  # noqa: F401
    from fractions import Fraction as Ratio  # noqa: F401

T = TypeVar("T")
Nested = TypeAliasType("Nested", int | list["Nested"])
ID = uuid.UUID(int=1)
EVENING = dt.datetime(2026, 3, 1, 19, 30)


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 2


@dataclasses.dataclass
class Cat:
    name: str
    lives: int = 9


@dataclasses.dataclass
class Dog:
    name: str
    tricks: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Home:
    pet: Cat | Dog
    place: Path | int | None = None
    next_door: "Home | None" = None


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class Add(TypedDict):
    op: Literal["add"]
    value: int


class Say(TypedDict):
    op: Literal["say"]
    value: str


class Visit(TypedDict, total=False):
    when: dt.date | dt.datetime
    note: str


class Point(NamedTuple):
    x: int
    y: int


class Order(BaseModel):
    code: str = Field("x", validation_alias=AliasChoices("id", "code"))
    rush: bool = False
    tags: list[str] = []

    @pydantic.field_validator("tags", mode="before")
    @classmethod
    def split(cls, value):
        return value.split(",") if isinstance(value, str) else value


class Open(BaseModel, extra="allow"):
    a: int


class Refund(BaseModel):
    amount: int


TYPES = {
    "any": (Any, [1], [1]),
    "bare list": (list, [1, "a"], [1, "a"]),
    "bare dict": (dict, {"a": 1}, {"a": 1}),
    "sequence": (Sequence[int], [1], [1]),
    "iterable": (Iterable[int], [1], [1]),
    "mapping": (Mapping[str, int], {"a": 1}, {"a": 1}),
    "integer keys": (dict[int, str], {"1": "a"}, {1: "a"}),
    "set": (frozenset[int], [1], frozenset({1})),
    "tuple": (tuple[int, str], [1, "a"], (1, "a")),
    "deque": (collections.deque[int], [1], collections.deque([1])),
    "ordered dict": (collections.OrderedDict[str, int], {"a": 1}, collections.OrderedDict(a=1)),
    "named tuple": (Point, [1, 2], Point(1, 2)),
    "generic record": (Box[int], {"item": 1}, Box(1)),
    "new type": (NewType("UserId", int), 1, 1),
    "alias": (TypeAliasType("Ids", list[int]), [1], [1]),
    "recursive alias": (Nested, [1, [2]], [1, [2]]),
    "default dict": (collections.defaultdict[str, int], {"a": 1}, {"a": 1}),
    "complex": (complex, "1+2j", 1 + 2j),
    "type variable": (T, 1, 1),
    "int enum": (Level, 2, Level.HIGH),
    "literal bool": (Literal[True], True, True),
    "literal float": (Literal[0.5, 1.5], 0.5, 0.5),
    "mixed literal": (Literal["auto", 1, None], 1, 1),
    "decimal": (decimal.Decimal, "1.10", decimal.Decimal("1.10")),
    "decimal as a number": (decimal.Decimal, 1.5, decimal.Decimal("1.5")),
    "uuid": (uuid.UUID, str(ID), ID),
    "address": (ipaddress.IPv4Address, "192.0.2.1", ipaddress.IPv4Address("192.0.2.1")),
    "pattern": (re.Pattern, "a+", re.compile("a+")),
    "url": (pydantic.HttpUrl, "https://example.com/", pydantic.HttpUrl("https://example.com/")),
    "secret": (pydantic.SecretStr, "s", pydantic.SecretStr("s")),
    "quoted in a list": (list["Cat"], [{"name": "a"}], [Cat("a")]),
    "quoted in Optional": (Optional["Cat"], {"name": "a"}, Cat("a")),
    "quoted whole": ("dict[str, 'Cat']", {"a": {"name": "a"}}, {"a": Cat("a")}),
    "only for the checker": ("Decimal", "1.5", decimal.Decimal("1.5")),
    "renamed for the checker": ("Ratio", "1/2", 0.5),
    "str or path": (str | Path, "a", "a"),
    "path or str": (Path | str, "a", Path("a")),
    "list of str or path": (list[str | Path], ["a"], ["a"]),
    "path or none": (Path | None, "a", Path("a")),
    "path or paths": (Path | list[Path], ["a"], [Path("a")]),
    "uuid or str": (uuid.UUID | str, "me", "me"),
    "uuid or int": (uuid.UUID | int, str(ID), ID),
    "literal or str": (Literal["auto"] | str, "x", "x"),
    "enum or str": (Colour | str, "pink", "pink"),
    "literal or date": (Literal["today"] | dt.date, "2026-03-01", EVENING.date()),
    "date or datetime, a date": (dt.datetime | dt.date, "2026-03-01", EVENING.date()),
    "date or datetime, a time": (dt.date | dt.datetime, "2026-03-01T19:30:00", EVENING),
    "str or bytes": (str | bytes, "a", "a"),
    "two lists": (list[int] | list[str], ["1"], ["1"]),
    "list or tuple": (list[int] | tuple[int, ...], [1], [1]),
    "two dataclasses": (Cat | Dog, {"name": "a", "tricks": ["sit"]}, Dog("a", ["sit"])),
    "record or dict": (Cat | dict[str, int], {"a": 1}, {"a": 1}),
    "tagged dicts": (list[Add | Say], [{"op": "say", "value": "1"}], [{"op": "say", "value": "1"}]),
    "two models": (Order | Refund, {"amount": 1}, Refund(amount=1)),
    "union in a record": (
        Home,
        {"pet": {"name": "a", "lives": 1}, "next_door": {"pet": {"name": "b", "tricks": []}, "place": "p"}},
        Home(Cat("a", 1), None, Home(Dog("b"), Path("p"))),
    ),
    "union in a typed dict": (Visit, {"when": "2026-03-01"}, {"when": EVENING.date()}),
    "union in a generic": (Box[str | Path], {"item": "a"}, Box("a")),
    "naive": (dt.datetime, "2026-03-01T19:30:00", EVENING),
    "aware": (dt.datetime, "2026-03-01T19:30:00Z", EVENING.replace(tzinfo=dt.UTC)),
    "no seconds": (dt.datetime, "2026-03-01T19:30", EVENING),
    "no seconds, offset": (dt.datetime, "2026-03-01 20:30+01:00", EVENING.replace(tzinfo=dt.UTC)),
    "a date for a datetime": (dt.datetime, "2026-03-01", dt.datetime(2026, 3, 1)),
    "midnight for a date": (dt.date, "2026-03-01T00:00:00", EVENING.date()),
    "time": (dt.time, "19:30", dt.time(19, 30)),
    "duration": (dt.timedelta, "PT90S", dt.timedelta(seconds=90)),
    "duration in seconds": (dt.timedelta, 90, dt.timedelta(seconds=90)),
    "quoted integer": (int, "2", 2),
    "quoted float": (float | None, "2.5", 2.5),
    "quoted bool": (bool, "true", True),
    "quoted in a record": (Cat, {"name": "1", "lives": "1"}, Cat("1", 1)),
    "list in a string": (list[int], "[1, 2]", [1, 2]),
    "record in a string": (Refund, '{"amount": 1}', Refund(amount=1)),
    "model's validator": (Order, {"tags": "a,b"}, Order(tags=["a", "b"])),
    "model's other alias": (Order, {"code": "y"}, Order(id="y")),
    "model's own reading": (Order, {"rush": "yes"}, Order(rush=True)),
    "model with extras": (Open, {"a": 1, "b": 2}, Open(a=1, b=2)),
    "annotated validator": (Annotated[list[str], pydantic.BeforeValidator(str.split)], "a b", ["a", "b"]),
}


def taking(hint):
    def take(x):
        return x

    take.__annotations__ = {"x": hint}
    return take


def untyped(x=1):
    return x


def positional(x: int, /):
    return x


def keyword_only(*, x: int):
    return x


def open_ended(x: int, **more: int):
    return x + sum(more.values())


def unpacked(**visit: Unpack[Add]):
    return visit


def implicit_none(x: str = None):  # noqa: RUF013
    return x


def null_for_default(x: int = 5):
    return x


def field_default(x: int = Field(5, gt=0)):
    return x


def field_factory(x: list[int] = Field(default_factory=list)):  # noqa: B008
    return x


def annotated_default(x: Annotated[int, Field(default=5)]):
    return x


def annotated_factory(x: Annotated[list[int], Field(default_factory=list)]):
    return x


def field_alias(from_: str = Field(alias="from")):
    return from_


def annotated_alias(from_: Annotated[str, Field(validation_alias=AliasChoices("from", "sender"))] = ""):
    return from_


def spread(first: int, *more: int):
    return [first, *more]


def reserved_names(schema: str, json: int, model_config: int, _hidden: int = 0):
    return [schema, json, model_config]


def odd_result(x: int) -> "Unknown":  # noqa: F821
    return x


def scale(factor: int, x: int):
    return factor * x


class Scaler:
    def __call__(self, x: "list[Cat]"):
        """Count cats."""
        return len(x)

    def method(self, x: int):
        return x

    @classmethod
    def of_class(cls, x: int):
        return x


class AsyncScaler:
    async def __call__(self, x: int):
        return x


CASES = {name: (taking(hint), {"x": sent}, got) for name, (hint, sent, got) in TYPES.items()} | {
    "untyped": (untyped, {}, 1),
    "positional only": (positional, {"x": 1}, 1),
    "keyword only": (keyword_only, {"x": 1}, 1),
    "**kwargs": (open_ended, {"x": 1, "y": 2}, 3),
    "*args": (spread, {"first": 1, "more": [2, 3]}, [1, 2, 3]),
    "unpacked": (unpacked, {"op": "add", "value": 1}, {"op": "add", "value": 1}),
    "implicit None": (implicit_none, {"x": None}, None),
    "null for a default": (null_for_default, {"x": None}, 5),
    "Field default": (field_default, {}, 5),
    "Field factory": (field_factory, {}, []),
    "annotated default": (annotated_default, {}, 5),
    "annotated factory": (annotated_factory, {}, []),
    "Field alias": (field_alias, {"from": "a"}, "a"),
    "annotated alias": (annotated_alias, {"from": "a"}, "a"),
    "second alias": (annotated_alias, {"sender": "a"}, "a"),
    "reserved names": (reserved_names, {"schema": "a", "json": 1, "model_config": 2}, ["a", 1, 2]),
    "unknown result type": (odd_result, {"x": 1}, 1),
    "partial": (functools.partial(scale, 2), {"x": 3}, 6),
    "partial by keyword": (functools.partial(scale, factor=2), {"x": 3}, 6),
    "partial of an object": (functools.partial(AsyncScaler()), {"x": 3}, 3),
    "callable object": (Scaler(), {"x": [{"name": "a"}]}, 1),
    "async callable object": (AsyncScaler(), {"x": 1}, 1),
    "method": (Scaler().method, {"x": 1}, 1),
    "class method": (Scaler.of_class, {"x": 1}, 1),
    "cached": (functools.cache(scale), {"factor": 2, "x": 3}, 6),
    "class": (Cat, {"name": "a"}, Cat("a")),
}
