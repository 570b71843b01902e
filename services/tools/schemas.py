"""JSON Schemas, and checks against them whose errors give the path and what was expected."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import msgspec

from snaffle.services.tools.conversion import Converter, Schema
from snaffle.support.nesting import MAX_DEPTH, too_deep

MAX_ERRORS = 5


class Invalid(Exception):
    """A value does not fit its schema. Each argument is one problem, which may quote the whole value."""

    def __str__(self) -> str:
        return "; ".join(self.args)

    def brief(self, mask: Callable[[str], str]) -> str:
        """Return the problems for a model to read: masked, and only then shortened."""
        masked = map(mask, self.args)
        return "; ".join(text if len(text) <= 500 else f"{text[:200]} ... {text[-300:]}" for text in masked)


@attrs.frozen
class Shape:
    """A JSON Schema, and the function that holds a value to it."""

    schema: Schema
    parse: Callable[[str | bytes], Any]
    """Checks JSON against the schema, and returns it as the tool wants it. Raises `Invalid`."""
    convert: Callable[[Any], Any] = lambda value: value
    """Returns plain data as it was plainly meant, such as 2 for "2", or else the same object."""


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

    return Shape(own, parse, Converter(own))


def read_json(text: str | bytes, convert: Callable[[Any], Any]) -> Any:
    """Return the converted data of JSON that a model wrote. Raises `Invalid` if it is broken or too deep."""
    try:
        sent = msgspec.json.decode(text)
        if not too_deep(text, sent):
            meant = convert(sent)
            if meant is sent or not too_deep(msgspec.json.encode(meant), meant):
                return meant
    except RecursionError:
        pass
    except msgspec.DecodeError as error:
        raise Invalid(f"not valid JSON ({error})") from None
    raise Invalid(f"nested more than {MAX_DEPTH} deep")


def checker(schema: Schema) -> Callable[[Any], None]:
    """Return a function that raises `Invalid` for plain data that does not fit the schema."""
    import jsonschema_rs

    try:
        validator = jsonschema_rs.validator_for(schema, offline=True)
    except jsonschema_rs.ValidationError as error:
        raise ValueError(problem(error.instance_path, error.message)) from None

    def check(value: Any) -> None:
        if not validator.is_valid(value):
            errors = itertools.islice(_causes(validator.iter_errors(value)), MAX_ERRORS)
            raise Invalid(*(problem(error.instance_path, error.message) for error in errors))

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
    """Put the path of a value, such as `users[2].id`, before what is wrong with it."""
    way = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return f"{way}: {message}" if way else message


def nodes(schema: Any) -> Iterator[Schema]:
    """Yield every dict in a schema, or in a list of schemas."""
    if isinstance(schema, dict):
        yield schema
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from nodes(child)


def storable(value: Any) -> Any:
    """Return a copy of plain data with the strings "NaN", "Infinity" and "-Infinity" for those numbers.

    JSON lacks them, and msgspec would write null in their place.
    """
    return json.loads(json.dumps(value), parse_constant=str)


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
