from __future__ import annotations

import dataclasses
import datetime
import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import attrs
import msgspec
import pytest

from snaffle.kernel import ConfigText, FieldError, structure_config


class Colour(enum.StrEnum):
    RED = "red"


@attrs.frozen
class Attrs:
    port: int
    log: Path | None = None
    tags: tuple[str, ...] = ()


@dataclasses.dataclass
class Data:
    port: int
    log: Path | None = None
    tags: tuple[str, ...] = ()


class Typed(TypedDict):
    port: int
    log: NotRequired[Path | None]
    tags: NotRequired[tuple[str, ...]]


class Struct(msgspec.Struct):
    port: Annotated[int, msgspec.Meta(gt=0)]
    log: Path | None = None
    tags: tuple[str, ...] = ()


@attrs.frozen
class Node:
    children: list[Node] = attrs.Factory(list)


@pytest.fixture(params=[Attrs, Data, Typed, Struct, "pydantic"])
def record(request):
    if request.param != "pydantic":
        return request.param
    pydantic = pytest.importorskip("pydantic")
    return pydantic.create_model(
        "Model", port=(int, ...), log=(Path | None, None), tags=(tuple[str, ...], ())
    )


def from_environment(value):
    return ConfigText(value, template="${VAR}")


def refusal(kind, raw):
    with pytest.raises(FieldError) as caught:
        structure_config("p", kind, raw)
    return str(caught.value).removeprefix("p: config")


def test_every_kind_of_class_gets_the_same_values(record):
    raw = {
        "port": from_environment("80"),
        "log": ConfigText("a.log", Path("/etc")),
        "tags": [ConfigText("x")],
    }
    config = structure_config("p", record, raw)
    values = config if isinstance(config, dict) else {key: getattr(config, key) for key in raw}
    assert values == {"port": 80, "log": Path("/etc/a.log"), "tags": ("x",)}
    assert type(values["tags"][0]) is str
    assert structure_config("p", record, config) == config


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"prot": 1}, '.prot: unknown key "prot". Did you mean "port"?'),
        ({}, ': "port" is missing, and has no default.'),
        ({"port": "80"}, ".port: expected a whole number, not text."),
        ({"port": 1, "tags": "ab"}, ".tags: expected a list, not text."),
        ({"port": 1, "tags": ["a", 3]}, ".tags[1]: expected text, not a whole number. Put it in quotes."),
        ({"port": 1, "log": 3}, ".log: expected a path, not a whole number."),
        ([1], ": expected a mapping of keys to values, not a list."),
    ],
)
def test_every_kind_of_class_refuses_the_same_mistakes(record, raw, message):
    assert refusal(record, raw) == message


@pytest.mark.parametrize(
    ("kind", "raw", "value"),
    [
        (float, 3, 3.0),
        (bool, from_environment("False"), False),
        (float, from_environment("0.5"), 0.5),
        (str, from_environment("007"), "007"),
        (int | str, "3", "3"),
        (str | list[str], ["a"], ["a"]),
        (Literal["a", 2], from_environment("2"), 2),
        (Literal["a"] | None, None, None),
        (Colour, ConfigText("red"), Colour.RED),
        (frozenset[int], [1], frozenset({1})),
        (Sequence[str], ["a"], ["a"]),
        (tuple[int, str], [1, "a"], (1, "a")),
        (Mapping[str, int], {"a": 1}, {"a": 1}),
        (dict, {"a": [ConfigText("b")]}, {"a": ["b"]}),
        (Any, {"a": [ConfigText("b")]}, {"a": ["b"]}),
        (datetime.date, ConfigText("2026-01-02"), datetime.date(2026, 1, 2)),
        (Path, ConfigText("~/x", Path("/etc")), Path.home() / "x"),
        (Node, {"children": [{}]}, Node([Node()])),
        (Attrs | Node, {"children": []}, Node()),
    ],
)
def test_values_that_are_taken(kind, raw, value):
    got = structure_config("p", dict[str, kind], {"v": raw})["v"]
    assert (got, type(got)) == (value, type(value))
    assert "ConfigText" not in {type(leaf).__name__ for leaf in (got["a"] if kind in (dict, Any) else [])}


@pytest.mark.parametrize(
    ("kind", "raw"),
    [
        (bool, "false"),
        (bool, 1),
        (str, 3),
        (str, None),
        (int, True),
        (int, 1.5),
        (float, "1"),
        (Literal[1], True),
        (Colour, "blue"),
        (list[str], {"a": 1}),
        (tuple[str, str], "ab"),
        (tuple[str, str], ["a"]),
        (dict[str, str], [["a", "b"]]),
        (Path, ""),
        (datetime.date, "soon"),
    ],
)
def test_nothing_is_converted_that_could_be_a_mistake(kind, raw):
    assert refusal(dict[str, kind], {"v": raw}).startswith(".v: ")


def test_errors_hold_no_values():
    @attrs.frozen
    class Checked:
        key: str = attrs.field(validator=attrs.validators.matches_re("sk-.*"))

    assert refusal(Attrs, {"port": from_environment("hunter2")}).endswith("not what ${VAR} holds.")
    assert refusal(Checked, {"key": from_environment("hunter2")}).endswith("('${VAR}' doesn't)")
    assert "hunter2" not in refusal(Checked, {"key": "hunter2"})
    assert "hunter2" not in refusal(dict[str, Colour], {"key": "hunter2"})


def test_a_class_checks_its_own_constraints():
    @attrs.frozen
    class Checked:
        steps: int = attrs.field(validator=attrs.validators.ge(1))

    assert refusal(Checked, {"steps": 0}) == ".steps: must be >= 1: 0"
    assert ">= 1" in refusal(Struct, {"port": 0})


def test_a_plugin_without_config_refuses_one():
    assert "takes no config" in refusal(None, {"a": 1})
    assert structure_config("p", None, {}) is None
