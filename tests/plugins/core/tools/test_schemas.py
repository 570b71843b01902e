import dataclasses
import datetime
import enum
import json
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import attrs
import msgspec
import pydantic
import pytest

from snaffle import Call, PluginError, define_tool, tool
from snaffle.services.content import ToolCall
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text


class StructUser(msgspec.Struct):
    id: int
    name: str = ""


@attrs.define
class AttrsUser:
    id: int
    name: str = ""


@dataclasses.dataclass
class DataUser:
    id: int
    name: str = ""


class DictUser(TypedDict):
    id: int
    name: NotRequired[str]


class ModelUser(pydantic.BaseModel):
    id: int
    name: str = ""


@pytest.mark.parametrize("kind", [StructUser, AttrsUser, DataUser, DictUser, ModelUser])
async def test_records_are_built_checked_and_returned(kind):
    got = []

    @tool
    async def save(users: list[kind], boss: kind | None = None) -> kind:
        got.extend(users)
        return users[0]

    async with open_rig(save) as rig:
        assert (await rig.call("save", users=[{"id": 1, "name": "Ada"}])).value == {"id": 1, "name": "Ada"}
        assert got == [kind(id=1, name="Ada")]
        wrong = await rig.says("save", users=[{"id": 1}, {"id": 2}, {"id": "x"}])
        assert "users[2].id" in wrong and "integer" in wrong
        assert "users[0]" in (unknown := await rig.says("save", users=[{"id": 1, "nmae": "A"}]))
        assert "nmae" in unknown
        assert "boss" in (optional := await rig.says("save", users=[], boss={"id": 1, "rank": 2}))
        assert "rank" in optional and "anyOf" not in optional
        assert "extra" in await rig.says("save", users=[], extra=1)
        assert '"users" is a required' in await rig.says("save")
        assert len(got) == 1


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Circle(msgspec.Struct, tag=True):
    radius: float


class Square(msgspec.Struct, tag=True):
    side: float


@dataclasses.dataclass
class Node:
    children: "list[Node]"


@dataclasses.dataclass
class Team:
    lead: ModelUser


@pytest.mark.parametrize(
    ("hint", "good", "parsed", "bad", "complaint"),
    [
        (Colour, "red", Colour.RED, "green", '"blue" or "red"'),
        (Literal["a", "b"], "a", "a", "c", '"a" or "b"'),
        (int | str, 1, 1, [], "integer"),
        (int, 10**30, 10**30, True, "integer"),
        (Annotated[int, msgspec.Meta(ge=1)], 1, 1, 0, "minimum of 1"),
        (Annotated[int, pydantic.Field(ge=1)], 1, 1, 0, "greater than or equal to 1"),
        (pydantic.PositiveInt, 1, 1, 0, "greater than 0"),
        (Path, "a/b", Path("a/b"), 1, "string"),
        (datetime.date, "2020-01-02", datetime.date(2020, 1, 2), "soon", "x: "),
        (dict[str, int], {"a": 1}, {"a": 1}, {"a": "b"}, "x.a"),
        (Circle | Square, {"type": "Square", "side": 1}, Square(1), {"type": "Square", "side": ""}, "x.side"),
        (Node, {"children": []}, Node([]), {"children": [{"children": [], "y": 1}]}, "x.children[0]"),
        (Team, {"lead": {"id": 1}}, Team(ModelUser(id=1)), {"lead": {}}, 'x.lead: "id"'),
    ],
)
async def test_types(hint, good, parsed, bad, complaint):
    got = []

    @tool
    async def take(x: hint) -> None:
        got.append(x)

    async with open_rig(take) as rig:
        assert not (await rig.call("take", x=good)).is_error
        assert complaint in await rig.says("take", x=bad)
        assert got == [parsed]


async def test_one_class_may_be_described_by_both_libraries():
    class Paint(pydantic.BaseModel):
        colour: Colour

    @tool
    async def mix(base: Colour, paint: Paint) -> str:
        return base.value + paint.colour.value

    async with open_rig(mix) as rig:
        assert await rig.says("mix", base="red", paint={"colour": "blue"}) == "redblue"


async def test_descriptions_defaults_and_the_injected_call():
    sentinel = object()

    @tool
    def find(
        query: str,
        call: Call,
        limit: Annotated[int, "At most this many."] = 5,
        tags: list[str] = ["a"],  # noqa: B006
        anything=sentinel,
        page: int = pydantic.Field(2, gt=0),
    ) -> str:
        """Find things.

        Args:
            query: What to find.
        """
        return f"{call.name} {query} {limit} {tags} {anything is sentinel} {page}"

    assert find.description == "Find things."
    assert find.parameters["required"] == ["query"]
    assert find.parameters["properties"] == {
        "query": {"type": "string", "description": "What to find."},
        "limit": {"type": "integer", "description": "At most this many.", "default": 5},
        "tags": {"type": "array", "items": {"type": "string"}, "default": ["a"]},
        "anything": {},
        "page": {"type": "integer", "exclusiveMinimum": 0, "default": 2},
    }
    async with open_rig(find) as rig:
        assert await rig.says("find", query="q") == "find q 5 ['a'] True 2"


def takes_socket(peer: socket.socket): ...
def takes_function(callback: Callable[[], None]): ...
def takes_anything(**options): ...
def takes_missing(x: "Missing"): ...  # noqa: F821
def gives_socket() -> socket.socket: ...
def generates():
    yield


def raw(parameters, **options):
    options = {"name": "raw", "description": "", "execute": lambda arguments: arguments} | options
    return define_tool(parameters=parameters, **options)


@pytest.mark.parametrize(
    ("definition", "complaint"),
    [
        (tool(takes_socket), '"peer" cannot be described'),
        (tool(takes_function), '"callback" cannot be described'),
        (tool(takes_anything), r"\*\*options"),
        (tool(takes_missing), "Missing"),
        (tool(gives_socket), "return type"),
        (tool(generates), "generator"),
        (raw({"type": "array"}), '"type": "object"'),
        (raw({"properties": {"a": {"type": "text"}}}), "properties.a.type"),
        (raw({}, name="two words"), "two words"),
        (raw({}, timeout=0), "timeout"),
        (raw({"properties": {"run_in_background": {}}}, background=True), "must not declare"),
        (takes_socket, "not a tool"),
    ],
)
async def test_a_bad_definition_fails_at_registration_and_names_the_plugin(definition, complaint):
    async with open_rig() as rig:
        with pytest.raises(PluginError, match=f"mine: .*{complaint}"):
            await rig.offer(definition, name="mine")


async def test_a_duplicate_names_both_plugins():
    async with open_rig(raw({})) as rig:
        with pytest.raises(PluginError, match=r"mine: .* by kit"):
            await rig.offer(raw({}), name="mine")


def test_a_ref_reaches_neither_the_disk_nor_the_network(tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "string"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            assert target in raw({"properties": {"a": {"$ref": target}}}).fault
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_raw_schemas_check_arguments_and_values():
    schema = {"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"items": {"type": "integer"}}}}
    async with open_rig(raw(schema, output={"required": ["n"]})) as rig:
        assert await rig.says("raw", n=[1], city="北京") == '{"n":[1],"city":"北京"}'
        assert 'n[1]: "x" is not of type "integer"' in await rig.says("raw", n=[1, "x"])
        assert len(await rig.says("raw", n=["x" * 100_000] * 100)) < 3000
        assert "breaks its output schema" in await rig.says("raw")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ('{"what": ', "not valid JSON"),
        ("[]", "JSON object"),
        ('{"what": 1e999}', "out of range"),
        ('{"what": ' + "9" * 5000 + "}", "out of range"),
        ('{"what": "\\ud800"}', "not valid JSON"),
        ('{"what": ' + "[" * 101 + "]" * 101 + "}", "nested"),
        ('{"what": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested"),
        (json.dumps({"what": "x" * 2**24}), "16 MiB"),
    ],
    ids=range(8),
)
async def test_unusable_arguments_become_an_error_and_the_turn_goes_on(arguments, complaint):
    act, runs = recorder()
    async with open_rig(act) as rig:
        bad, good = await rig.turn(ToolCall("", "act", arguments), call("act"))
        assert bad.is_error and complaint in text(bad)
        assert (good.is_error, runs, rig.reply.reason) == (False, [""], "completed")


async def test_an_unknown_tool_gets_a_suggestion():
    async with open_rig(recorder()[0]) as rig:
        assert 'Did you mean "act"?' in await rig.says("acts")


@pytest.mark.parametrize(
    "sections, rest",
    [
        ("Args:\n    a: One.\n\nReturns:\n    It.", "Never twice.\n\nNote:\n    It is costly."),
        ("Parameters\n----------\na : int\n    One.", "Notes\n-----\nIt is costly."),
        (":param a: One.\n:returns: It.", "Never twice."),
    ],
)
def test_what_a_docstring_says_after_its_parameters_reaches_the_model(sections, rest):
    def act(a: int): ...

    act.__doc__ = f"Do it.\n\n{sections}\n\n{rest}"
    made = tool(act)
    assert [line for line in made.description.splitlines() if line] == [
        "Do it.",
        *filter(None, rest.splitlines()),
    ]
    assert made.parameters["properties"]["a"]["description"] == "One."


async def test_a_whole_number_with_a_point_is_an_integer():
    @tool
    async def act(count: int, ratio: float, users: list[DataUser]) -> str:
        """Act."""
        return repr((count, ratio, users[0].id))

    async with open_rig(act) as rig:
        assert await rig.says("act", count=2.0, ratio=3.0, users=[{"id": 1e3}]) == "(2, 3.0, 1000)"
        for inexact in (2.5, 1e30):
            result = await rig.call("act", count=inexact, ratio=1, users=[{"id": 1}])
            assert result.is_error and "count: " in text(result)
