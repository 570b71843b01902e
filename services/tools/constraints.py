"""Chooses the library that checks a type hint, so that no constraint in it is silently ignored."""

import dataclasses
import importlib
import inspect
import typing
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")
"""The fields of `msgspec.Meta` that constrain a value."""


def pydantic_adapter(hint: Any) -> Any:
    """Return a `pydantic.TypeAdapter` if only pydantic can check `hint`, or None if msgspec can.

    Each library ignores the other's constraints. Raises `TypeError` if neither would enforce them all.
    """
    parts = list(parts_of(hint))
    if not (theirs := [part for part in parts if is_pydantic(part)]):
        return None
    for part in parts:
        if isinstance(part, msgspec.Meta) and any(getattr(part, limit) is not None for limit in _LIMITS):
            raise TypeError(f"{part} would be ignored beside {theirs[0]!r}. Use pydantic's Field for it")
        if isinstance(part, type) and (issubclass(part, msgspec.Struct) or attrs.has(part)):
            raise TypeError(
                f"{theirs[0]!r} cannot be checked together with {part.__name__}. Use msgspec.Meta for"
                f" constraints, or make {part.__name__} a dataclass"
            )
        if is_pydantic(part) and type(part).__name__ == "Timezone":
            raise TypeError(f"nothing enforces {part}. Use msgspec.Meta(tz=True) or pydantic.AwareDatetime")
    try:
        pydantic = importlib.import_module("pydantic")
    except ImportError:
        raise TypeError(f"only pydantic enforces {theirs[0]!r}. Install it, or use msgspec.Meta") from None
    try:
        return pydantic.TypeAdapter(hint)
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message.partition("\n")[0]) from None


def is_pydantic(part: Any) -> bool:
    """Say whether this is a model, type or constraint that only pydantic understands."""
    kind = part if isinstance(part, type) else type(part)
    marks = (
        "__pydantic_validator__",
        "__get_pydantic_core_schema__",
        "__is_annotated_types_grouped_metadata__",
    )
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return any(hasattr(kind, mark) for mark in marks) or not libraries.isdisjoint(
        ("pydantic", "pydantic_core", "annotated_types")
    )


def parts_of(hint: Any) -> Iterator[Any]:
    """Yield every type and annotation in a hint, through aliases and the fields of records, once each."""
    seen, stack = {}, [hint]
    while stack:
        if id(part := stack.pop()) not in seen:
            seen[id(part)] = part
            yield part
            stack += _inside(part)


def _inside(part: Any) -> list[Any]:
    if origin := typing.get_origin(part):
        return [] if origin is typing.Literal else [origin, *typing.get_args(part)]
    if isinstance(part, typing.TypeVar):
        return [part.__bound__, *part.__constraints__]
    if not isinstance(part, type):  # A NewType, a `type` statement, or nothing with parts.
        return [getattr(part, name) for name in ("__supertype__", "__value__") if hasattr(part, name)]
    if hasattr(part, "__pydantic_fields__"):
        fields = part.__pydantic_fields__.values()
        return [each for field in fields for each in (field.annotation, *field.metadata)]
    is_record = any(hasattr(part, mark) for mark in ("__total__", "_fields", "__struct_fields__"))
    if not (is_record or dataclasses.is_dataclass(part) or attrs.has(part)):
        return []
    # A default such as `Field(gt=0)` is a constraint too.
    given = () if hasattr(part, "__total__") else inspect.signature(part).parameters.values()
    defaults = [each.default for each in given if hasattr(each.default, "is_required")]
    return [
        *typing.get_type_hints(part, localns={part.__name__: part}, include_extras=True).values(),
        *defaults,
    ]
