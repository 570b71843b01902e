"""What a function's signature binds or constrains is never left to the model."""

import dataclasses
import datetime
import functools
import math
import socket
import subprocess
import sys
from typing import Annotated, Generic, NamedTuple, NewType, TypeVar

import attrs
import msgspec
import pydantic
import pytest
from annotated_types import Interval, Le, Predicate, Timezone

from snaffle import Call, define_tool, tool
from tests.plugins.core.tools.rig import open_rig

T = TypeVar("T")
Small = Annotated[int, Le(100)]


def weather(peer: socket.socket, city: str, call: Call, api_key: str = "") -> str:
    """Give the weather.

    Args:
        city: Where.
        api_key: The key.
    """
    return f"{city} {len(api_key)}"


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def bound():
    return functools.partial(weather, None, api_key="made-up")


@pytest.mark.parametrize(
    "fn",
    [
        bound(),
        functools.partial(functools.partial(weather, api_key="made-up"), peer=None),
        functools.partial(logged(weather), None, api_key="made-up"),
        functools.update_wrapper(bound(), weather),
        logged(functools.update_wrapper(bound(), weather)),
    ],
)
async def test_bound_arguments_are_no_parameters(fn):
    made = tool(fn)
    assert (made.name, made.description) == ("weather", "Give the weather.")
    assert made.parameters["properties"] == {"city": {"type": "string", "description": "Where."}}
    async with open_rig(made) as rig:
        assert await rig.says("weather", city="Oslo") == "Oslo 7"
        assert "Invalid arguments" in await rig.says("weather", city="Oslo", api_key="mine")


def taking(hint):
    @tool
    async def take(x: hint) -> str:
        return "ran"

    return take


@dataclasses.dataclass
class Order:
    amount: Small


@dataclasses.dataclass
class FieldOrder:
    amount: int = pydantic.Field(le=100)


@dataclasses.dataclass
class Box(Generic[T]):
    amount: Small
    item: T | None = None


class Pair(NamedTuple):
    amount: Small


class StructOrder(msgspec.Struct):
    amount: Small


@attrs.define
class AttrsOrder:
    amount: Small


class MetaModel(pydantic.BaseModel):
    amount: Annotated[int, msgspec.Meta(le=100)]


@pytest.mark.parametrize(
    ("hint", "wrap"),
    [
        (Small, int),
        (Small | None, int),
        (NewType("Cents", Small), int),
        (Annotated[int, Interval(le=100)], int),
        (Annotated[int, Predicate(lambda n: n <= 100)], int),
        (Annotated[int, msgspec.Meta(extra_json_schema={"maximum": 100})], int),
        (list[Small], lambda n: [n]),
        (Pair, lambda n: [n]),
        *((kind, lambda n: {"amount": n}) for kind in (Order, FieldOrder, Box[str])),
    ],
)
async def test_a_constraint_is_enforced(hint, wrap):
    async with open_rig(taking(hint)) as rig:
        assert await rig.says("take", x=wrap(100)) == "ran"
        assert "Invalid arguments" in await rig.says("take", x=wrap(5000))


@pytest.mark.parametrize(
    "hint",
    [
        StructOrder,
        AttrsOrder,
        MetaModel,
        Annotated[Small, msgspec.Meta(ge=1)],
        Annotated[datetime.datetime, Timezone(...)],
    ],
)
def test_a_constraint_that_would_be_ignored_is_refused(hint):
    assert "Use " in taking(hint).fault


@pytest.mark.parametrize(
    ("before", "expected"),
    [("", "less than or equal to 100"), ("sys.modules['pydantic'] = None", "Install it")],
)
def test_a_constraint_does_not_depend_on_pydantic_being_imported(before, expected):
    program = f"""
import sys, typing, annotated_types, snaffle
{before}
@snaffle.tool
def pay(amount: typing.Annotated[int, annotated_types.Le(100)]): ...
sys.exit(pay.fault or pay.input.parse('{{"amount": 5000}}'))
"""
    assert expected in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


async def test_a_constraint_on_the_result_is_enforced():
    @tool
    async def half(n: int) -> Annotated[int, Predicate(lambda n: n % 2 == 0)]:
        return n // 2

    async with open_rig(half) as rig:
        assert await rig.says("half", n=4) == "2"
        assert "breaks its output schema" in await rig.says("half", n=6)


async def test_pydantic_takes_nothing_that_the_schema_refuses():
    async with open_rig(taking(Annotated[bool, pydantic.Field(description="Force it.")])) as rig:
        assert "boolean" in await rig.says("take", x="yes")


def test_an_infinite_default_is_not_shown_as_null():
    def wait(seconds: float = math.inf): ...

    assert tool(wait).parameters["properties"] == {"seconds": {"type": "number"}}


async def test_a_tool_without_parameters_changes_no_other():
    def untyped():
        return "text"

    made = define_tool(name="ping", description="", parameters=None, execute=lambda _: "pong")
    assert (made.parameters, tool(untyped).output.schema) == ({"type": "object", "properties": {}}, {})
    async with open_rig(made) as rig:
        assert await rig.says("ping") == "pong"


@pytest.mark.parametrize("before", range(170, 200, 10))
async def test_a_long_complaint_is_masked_before_it_is_shortened(before, monkeypatch):
    monkeypatch.setenv("DOOR_PASSWORD", secret := "open sesame, says Ali Baba")

    @tool
    async def count() -> int:
        return "x " * (before // 2) + secret + " x" * 1000

    async with open_rig(count) as rig:
        assert len(said := await rig.says("count")) < 600 and "open" not in said
