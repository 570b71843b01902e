"""Tools work as people write them, and take what models plainly mean."""

import collections
import dataclasses
import datetime as dt
import functools
import inspect
import json
import math
from pathlib import Path
from typing import Annotated, Literal

import attrs
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest

from snaffle import Call, define_tool, tool
from snaffle.services.cards import GenericCard
from snaffle.services.log import ToolCalled
from snaffle.services.tools import Ask, Invalid, PreExecute, json_shape, shape_of
from snaffle.services.tools.call import running
from snaffle.services.tools.schemas import read_json
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, text
from tests.plugins.core.tools.signatures import CASES, EVENING, Add, Cat, Dog, Home, Order, Say, taking


async def run(fn, arguments):
    made = tool(fn)
    assert made.fault is None
    json_shape(made.parameters)
    parsed = made.input.parse(json.dumps(made.input.convert(arguments)))
    token = running.set("the call")
    try:
        return await value if inspect.isawaitable(value := made.execute(parsed)) else value
    finally:
        running.reset(token)


@pytest.mark.parametrize("case", CASES)
async def test_a_signature_is_taken_as_written(case):
    fn, arguments, expected = CASES[case]
    assert await run(fn, arguments) == expected


@pytest.mark.parametrize(
    ("hint", "sent", "complaint"),
    [
        *((int, each, "integer") for each in ("2.5", "02", "", "two", "1e30", True, "true", None, "[1]")),
        *((float, each, "number") for each in ("NaN", "1e999", "1e-999", "0.12345678901234567890123", "1,5")),
        *((bool, each, "boolean") for each in ("yes", "1", 1)),
        (str, 2, "string"),
        (list[int], "1", "array"),
        (list[int], [None], r"x\[0\]"),
        (Cat, {"name": None}, "x.name"),
        (Cat | Dog, {"name": "a", "wings": 2}, "wings"),
        (Home, {"pet": {"name": "a"}, "next_door": {"pet": 1}}, "x.next_door.pet"),
        (Order, {"hurry": True}, "hurry"),
        (dt.datetime, "03/01/2026", "x: .*RFC3339"),
        (dt.date, "2026-03-01T19:30", "x: .*RFC3339"),
        (Annotated[dt.datetime, msgspec.Meta(tz=True)], "2026-03-01T19:30", "timezone"),
        (Annotated[dt.datetime, msgspec.Meta(tz=False)], "2026-03-01T19:30Z", "timezone"),
        (Annotated[list[dt.date], msgspec.Meta(min_length=1)], [], "x: "),
    ],
)
async def test_what_is_lossy_or_ambiguous_is_refused(hint, sent, complaint):
    with pytest.raises(Invalid, match=complaint):
        await run(taking(hint), {"x": sent})


INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "sent", "meant"),
    [
        ({"type": ["integer", "string"]}, "2", "2"),
        ({"type": ["string", "null"]}, "null", "null"),
        ({}, "[1]", "[1]"),
        ({"enum": [1, "a"]}, "1", 1),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "null", None),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, {"minimum": 0}]}, "2.0", 2),
        ({"type": "array", "prefixItems": [{"type": "string"}], "items": INTEGER}, '["1", "2"]', ["1", 2]),
        ({"additionalProperties": INTEGER}, {"a": "1"}, {"a": 1}),
        ({"patternProperties": {"^s": {}}, "additionalProperties": INTEGER}, {"s": "1"}, {"s": "1"}),
        ({"properties": {"a": INTEGER, "b": {}}}, {"a": None, "b": None}, {"b": None}),
        ({"$ref": "#"}, {"x": {"n": "1"}}, {"x": {"n": 1}}),
        ({"oneOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": {}}}]}, {"a": "1"}, {"a": "1"}),
    ],
)
def test_any_json_schema_guides_the_conversion(schema, sent, meant):
    shape = json_shape({"properties": {"x": schema, "n": INTEGER}, "$defs": {"a/b": INTEGER}})
    assert json.dumps(shape.convert({"x": sent})) == json.dumps({"x": meant})


def test_json_in_a_string_is_held_to_the_limit_on_depth():
    with pytest.raises(Invalid, match="nested"):
        read_json(json.dumps("[" * 200 + "]" * 200), json_shape({"type": "array"}).convert)


async def test_policies_approvals_cards_and_the_log_see_the_converted_arguments():
    seen = []

    @tool(present_call=lambda arguments: GenericCard(json.dumps(arguments)))
    async def place(count: int, order: Order, note: str = "none") -> str:
        return f"{count} {order.rush} {note}"

    def approve(request):
        return seen.append(request.call.arguments) or True

    async with open_rig(place, approve=approve) as rig:
        await rig.listen(PreExecute, lambda event: seen.append(event.call.arguments) or Ask("Sure?"))
        [result] = await rig.turn(call("place", count="2", order={"rush": "yes"}, note=None))
        [logged] = [event for event in rig.agent.session.events if type(event) is ToolCalled]
    assert text(result) == "2 True none"
    meant = {"count": 2, "order": {"rush": True}}
    assert all(each == meant for each in (*seen, logged.arguments, json.loads(logged.card.title)))
    assert len(seen) >= 2


async def test_a_permission_rule_matches_a_quoted_value():
    parameters = {"properties": {"force": {"type": "boolean"}}}
    push = define_tool(name="push", description="", parameters=parameters, execute=repr)
    rule = {"tool": "pus*", "arguments": {"force": "true"}}
    async with open_rig(push, permissions={"deny": [rule]}) as rig:
        assert (await rig.call("push", force="True")).is_error
        assert await rig.says("push", force="False") == "{'force': False}"


class Booking(msgspec.Struct, rename="camel", tag=True):
    """A table."""

    starts_at: dt.datetime
    guests: int = 2


@attrs.define
class Stay:
    _until: dt.time
    rooms: list[int] = attrs.Factory(list)


async def test_a_date_states_its_format_wherever_it_is():
    assert shape_of(dt.datetime).schema == {"type": "string", "format": "date-time"}
    schema = shape_of(Booking).schema
    assert (schema["description"], schema["properties"]["guests"]) == ("A table.", INTEGER | {"default": 2})
    assert schema["properties"]["startsAt"]["format"] == "date-time"
    sent = [{"type": "Booking", "startsAt": "2026-03-01T19:30"}, {"until": "19:30"}]
    assert await run(taking(list[Booking | Stay]), {"x": sent}) == [Booking(EVENING), Stay(EVENING.time())]


def test_any_type_has_a_shape():
    shape = shape_of(list[Add | Say])
    assert shape.parse('[{"op": "add", "value": "1"}]') == [{"op": "add", "value": 1}]
    with pytest.raises(Invalid, match=r"^\[0\].value: "):
        shape.parse('[{"op": "add", "value": "a"}]')
    with pytest.raises(Invalid, match="not valid JSON"):
        shape.parse("Sure!")
    assert shape_of(Cat).schema["required"] == ["name"] and "$defs" not in shape_of(Cat).schema
    assert json_shape(shape_of(Home).schema).parse('{"pet": {"name": "a"}}') == {"pet": {"name": "a"}}
    assert shape_of(Literal["yes", "no"]).parse('"no"') == "no"


async def test_the_call_is_injected_however_it_is_typed():
    def act(a: Call[Cat], b: "Call[NotImported] | None", c: Call["Nor"], /, n: int):  # noqa: F821
        return a, b, c, n

    assert await run(act, {"n": 1}) == (*["the call"] * 3, 1)


async def test_a_quoted_name_may_be_local():
    @dataclasses.dataclass
    class Item:
        n: int

    @dataclasses.dataclass
    class Basket:
        items: "list[Item]"

    @tool
    def first(basket: "Basket"):
        return basket.items[0]

    assert await run(first, {"basket": {"items": [{"n": 1}]}}) == Item(1)


@tool
async def early(item: "Later") -> int:
    return item.n


@dataclasses.dataclass
class Later:
    n: int


async def test_a_quoted_name_may_be_defined_below_the_tool():
    async with open_rig(early) as rig:
        assert await rig.says("early", item={"n": 1}) == "1"


async def test_other_keywords_do_not_reach_what_is_bound():
    def fetch(key: str, call: Call, **query: int):
        return key, query

    bound = functools.partial(fetch, key="mine")
    assert await run(bound, {"page": "2", "query": 1}) == ("mine", {"page": 2, "query": 1})
    for name in ("key", "call"):
        with pytest.raises(Invalid, match=name):
            await run(bound, {name: 1})


def test_a_tool_is_called_like_its_function():
    assert tool(CASES["partial"][0])(x=3) == 6
    counter = tool(CASES["callable object"][0])
    assert (counter.name, counter.description, counter([])) == ("Scaler", "Count cats.", 0)


class Markup(str):
    def __str__(self):
        return "not this"


class Figures(pydantic.BaseModel):
    extra: dict


TABLE = pd.DataFrame({"kind": ["a", "a"], "n": [1, 2], "day": pd.to_datetime(["2026-01-01", None])})
ROWS = [{"kind": "a", "n": 1, "day": "2026-01-01T00:00:00"}, {"kind": "a", "n": 2, "day": None}]


async def test_results_may_hold_numpy_and_pandas_values_and_subclasses():
    cases = [
        (float, TABLE.n.mean(), 1.5),
        (dict[str, int], {"total": TABLE.n.sum()}, {"total": 3}),
        (dict, {np.int64(1): np.bool_(True), np.str_("a"): pd.NA}, {"1": True, "a": None}),
        (dict, TABLE.dropna().set_index("day").n.to_dict(), {"2026-01-01T00:00:00": 1}),
        (np.ndarray, np.array([[0.1]], np.float32), [[0.1]]),
        (np.typing.NDArray[np.float64], np.array([math.inf]), [math.inf]),
        (list, np.array(["2026-01-01", "NaT"], "datetime64[ns]"), ["2026-01-01T00:00:00.000000000", None]),
        (pd.DataFrame, TABLE, ROWS),
        (list[dict], TABLE.to_dict("records"), ROWS),
        (pd.Series, TABLE.n, [1, 2]),
        (pd.Series, TABLE.groupby("kind").n.sum(), {"a": 3}),
        (pd.Series, TABLE.set_index("kind").n, [{"kind": "a", "n": 1}, {"kind": "a", "n": 2}]),
        (pd.DataFrame, TABLE.groupby("kind").agg({"n": ["min"]}), [{"kind": "a", "n min": 1}]),
        (
            list,
            [pd.Timedelta(seconds=90), pd.Period("2026-01"), TABLE.columns[:1]],
            ["PT90S", "2026-01", ["kind"]],
        ),
        (Figures, Figures(extra={"n": np.int64(1)}), {"extra": {"n": 1}}),
        (Markup, Markup("hi"), "hi"),
        (collections.Counter, collections.Counter("aa"), {"a": 2}),
        (collections.deque[int], collections.deque([1]), [1]),
        (str | Path, Path("a"), "a"),
        (Cat | Dog, Dog("a"), {"name": "a", "tricks": []}),
    ]

    def giving(at):
        async def give() -> cases[at][0]:
            return cases[at][1]

        return tool(name=f"give_{at}")(give)

    async with open_rig(*map(giving, range(len(cases)))) as rig:
        results = [await rig.call(f"give_{at}") for at in range(len(cases))]
    assert [text(each) if each.is_error else each.value for each in results] == [case[2] for case in cases]
