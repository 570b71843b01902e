"""Chooses the library that checks a type hint, so that no constraint in it is silently ignored."""

import contextlib
import dataclasses
import importlib
import inspect
import sys
import typing
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import msgspec

from snaffle.services.tools.names import field_hints
from snaffle.services.tools.schemas import MAX_ERRORS, Invalid, problem

_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")
"""The fields of `msgspec.Meta` that constrain a value."""


class PydanticType(msgspec.Struct, frozen=True):
    """A type that pydantic checks."""

    adapter: Any
    judges: bool
    """Whether it has models or validators, which may take what its schema does not show."""
    extra: Literal["forbid"] | None
    """An unknown key is most often a slip, so it is refused unless a model has its own way with such keys."""

    def validate(self, text: str | bytes, *path: str) -> Any:
        """Return the value that this JSON stands for. Raises `Invalid`."""
        try:
            return self.adapter.validate_json(text, extra=self.extra)
        except sys.modules["pydantic"].ValidationError as error:
            raise Invalid(*(_problem(path, each) for each in error.errors()[:MAX_ERRORS])) from None

    def as_read(self, sent: Any) -> Any:
        """Return plain data as pydantic has read it, such as true for "yes", for the policies to see.

        It stays as it was sent if the other form would be read as another value, as a secret's would.
        """
        value = self.validate(msgspec.json.encode(sent))
        with contextlib.suppress(Invalid, ValueError, TypeError):
            for by_alias in (True, False):
                written = self.adapter.dump_json(
                    value, by_alias=by_alias, exclude_unset=True, round_trip=True, warnings=False
                )
                with contextlib.suppress(Invalid):
                    if self.validate(written) == value:
                        return msgspec.json.decode(written)
        return sent


def _problem(path: tuple[str, ...], error: dict[str, Any]) -> str:
    way = [*path, *error["loc"]]
    if error["type"] == "missing" and error["loc"]:
        return problem(way[:-1], f'"{way[-1]}" is a required property')
    return problem(way, error["msg"])


def pydantic_type(hint: Any) -> PydanticType | None:
    """Return how pydantic checks `hint` if only pydantic can, or None if msgspec can.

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
        adapter = pydantic.TypeAdapter(hint)
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message.partition("\n")[0]) from None
    models = [part for part in parts if isinstance(part, type) and hasattr(part, "__pydantic_validator__")]
    early = pydantic.BeforeValidator | pydantic.WrapValidator | pydantic.PlainValidator
    judges = bool(models) or any(isinstance(part, early) for part in parts)
    return PydanticType(adapter, judges, None if any(map(_reads_unknown_keys, models)) else "forbid")


def _reads_unknown_keys(model: Any) -> bool:
    config = getattr(model, "model_config", None) or getattr(model, "__pydantic_config__", {})
    validators = model.__pydantic_decorators__.model_validators.values()
    return config.get("extra") in ("allow", "ignore") or any(each.info.mode != "after" for each in validators)


def is_field_info(part: Any) -> bool:
    """Say whether this is what `pydantic.Field` returns."""
    return is_pydantic(part) and hasattr(part, "is_required")


def is_record(part: Any) -> bool:
    """Say whether this is a dataclass, an attrs class, a struct, a `TypedDict` or a `NamedTuple`."""
    marked = any(hasattr(part, mark) for mark in ("__total__", "_fields", "__struct_fields__"))
    return isinstance(part, type) and (marked or dataclasses.is_dataclass(part) or attrs.has(part))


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
    if not is_record(part):
        return []
    # A default such as `Field(gt=0)` is a constraint too.
    given = () if hasattr(part, "__total__") else inspect.signature(part).parameters.values()
    defaults = [each.default for each in given if hasattr(each.default, "is_required")]
    return [*field_hints(part).values(), *defaults]
