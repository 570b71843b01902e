"""JSON Schemas, and checks against them whose errors give the path and what was expected."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import msgspec

MAX_ERRORS = 5

_WORD_START = re.compile(r"^[^\s,]*")
_WORD_END = re.compile(r"[^\s,]*$")

Schema = dict[str, Any]


class Invalid(Exception):
    """A value does not fit its schema."""


@attrs.frozen
class Shape:
    schema: Schema
    parse: Callable[[str | bytes], Any]
    """Checks JSON against the schema, and returns it as the tool wants it. Raises `Invalid`."""


ANYTHING = Shape({}, msgspec.json.decode)


def json_shape(schema: Schema | None) -> Shape:
    """Raises `ValueError` or `TypeError` if the schema is broken, or refers to anything outside itself."""
    if schema is None:
        return ANYTHING
    own: Schema = msgspec.json.decode(msgspec.json.encode(schema), type=Schema)
    check = checker(own)

    def parse(text: str | bytes) -> Any:
        check(value := msgspec.json.decode(text))
        return value

    return Shape(own, parse)


def checker(schema: Schema) -> Callable[[Any], None]:
    import jsonschema_rs

    try:
        validator = jsonschema_rs.validator_for(schema, offline=True)
    except jsonschema_rs.ValidationError as error:
        raise ValueError(problem(error.instance_path, error.message)) from None

    def check(value: Any) -> None:
        if not validator.is_valid(value):
            errors = itertools.islice(_causes(validator.iter_errors(value)), MAX_ERRORS)
            raise Invalid("; ".join(problem(error.instance_path, error.message) for error in errors))

    return check


def _causes(errors: Iterable[Any]) -> Iterator[Any]:
    """In place of "matches no branch of anyOf", give the errors of the branch that was probably meant."""
    for error in errors:
        branches = error.kind.context if error.kind.name in ("anyOf", "oneOf") else ()
        depth = len(error.instance_path)
        meant = [
            branch
            for branch in branches
            if branch and not any(e.kind.name == "type" and len(e.instance_path) == depth for e in branch)
        ]
        if meant or branches:
            yield from _causes(min(meant, key=_distance) if meant else itertools.chain(*branches))
        if not any(branches):
            yield error


def _distance(branch: list[Any]) -> tuple[int, int]:
    """A wrong constant is most often the tag of another branch."""
    return sum(error.kind.name in ("const", "enum") for error in branch), len(branch)


def problem(path: Iterable[str | int], message: str) -> str:
    way = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    text = f"{way}: {message}" if way else message
    if len(text) <= 500:
        return text
    # Half a word may be half a secret, which masking would miss.
    return f"{_WORD_END.sub('', text[:200])} ... {_WORD_START.sub('', text[-300:])}"


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of JSON-like data or a struct, with `change` applied to each string in it."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_text(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, msgspec.Struct):
        return type(value)(**{key: map_text(getattr(value, key), change) for key in value.__struct_fields__})
    return value
