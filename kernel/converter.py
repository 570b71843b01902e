"""cattrs, made strict: it converts nothing that could be a mistake, and its errors hold no values."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import attrs
import cattrs
from cattrs import cols
from cattrs.gen import make_dict_structure_fn, typeddicts

from snaffle.kernel.config import ConfigText, FieldError, Keys
from snaffle.kernel.errors import suggest

Hook = Callable[[Any, Any], Any]

_origin: Callable[[Any], Any] = typing.get_origin
_KINDS: dict[Any, str] = {
    types.NoneType: "nothing",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    Mapping: "a mapping of keys to values",
    list: "a list",
}
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _WrongKind(FieldError):
    def __init__(self, expected: str, raw: object) -> None:
        found = next((name for kind, name in _KINDS.items() if isinstance(raw, kind)), type(raw).__name__)
        if isinstance(raw, ConfigText) and raw.template:
            found = f"what {raw.template} holds"
        quote = " Put it in quotes." if expected == "text" and isinstance(raw, int | float) else ""
        super().__init__(f"expected {expected}, not {found}.{quote}")
        self.expected = expected


def convert(raw: object, kind: Any) -> Any:
    """Raises `FieldError` for the first thing that is wrong."""
    return _structure(_converter(kind), raw, kind)


def plain(raw: Any, _: object = None) -> Any:
    """Return `raw` with each `ConfigText` in it as a `str`."""
    if type(raw) is dict:
        return {key: plain(value) for key, value in raw.items()}
    if type(raw) is list:
        return [plain(item) for item in raw]
    return str(raw) if isinstance(raw, ConfigText) else raw


@functools.lru_cache(maxsize=32)
def _converter(_: Any) -> cattrs.Converter:
    """A converter keeps every class that it has met, so there is one per config type, and few are kept."""
    converter = cattrs.Converter(structure_fallback_factory=lambda _: _other)
    for primitive in (str, int, float, bool):
        converter.register_structure_hook(primitive, _primitive)
    converter.register_structure_hook(Path, _path)
    converter.register_structure_hook(enum.Enum, _choice)
    converter.register_structure_hook_func(lambda kind: _origin(kind) is Literal, _choice)
    converter.register_structure_hook_func(lambda kind: kind in (Any, object, None), plain)
    for applies, factory in (
        (lambda kind: cols.is_sequence(kind) or cols.is_any_set(kind), _sequence),
        (_is_fixed_tuple, _fixed_tuple),
        (cols.is_mapping, _mapping),
        (lambda kind: _origin(kind) in (typing.Union, types.UnionType), _union),
        (_is_record, _record),
    ):
        converter.register_structure_hook_factory(applies, factory)
    return converter


def _structure(converter: cattrs.Converter, raw: Any, kind: Any) -> Any:
    try:
        return converter.structure(raw, kind)
    except (cattrs.BaseValidationError, ValueError, TypeError) as error:
        raise _first(error, raw) from None


def _first(error: BaseException, raw: Any) -> FieldError:
    """Follow cattrs' tree of errors down to the first one."""
    keys: Keys = ()
    while isinstance(error, cattrs.BaseValidationError):
        error = error.exceptions[0]
        for note in getattr(error, "__notes__", ()):
            if isinstance(note, cattrs.AttributeValidationNote):
                keys += (note.name.lstrip("_"),)
            elif isinstance(note, cattrs.IterableValidationNote):
                keys += (note.index,)
    if isinstance(error, FieldError):
        return FieldError(error.problem, keys + error.keys) if keys else error
    if type(error).__module__.startswith("pydantic"):
        detail = error.errors()[0]  # type: ignore[attr-defined]
        return FieldError(_without_values(detail["msg"], raw), keys + detail["loc"])
    # The plugin's own validator. Those of attrs pass a message that starts with the field, then the value.
    message = str(error.args[0] if error.args else repr(error))
    if field := re.match(r"'(\w+)' (?=must)", message):
        message, keys = message[field.end() :], (*keys, field[1])
    return FieldError(_without_values(message, raw), keys)


def _without_values(message: str, raw: object) -> str:
    for text in sorted(_texts(raw), key=len, reverse=True):
        template = text.template if isinstance(text, ConfigText) else None
        for form in {text, repr(str(text))[1:-1]}:
            pattern = rf"(?<!\w){re.escape(form)}(?!\w)" if len(form) < 8 else re.escape(form)
            message = (template or "...").join(re.split(pattern, message)) if form else message
    return message


def _texts(raw: object) -> Iterator[str]:
    if isinstance(raw, str):
        yield raw
    elif isinstance(raw, dict | list):
        for item in raw.values() if isinstance(raw, dict) else raw:
            yield from _texts(item)


def _primitive(raw: Any, kind: Any) -> Any:
    if issubclass(kind, enum.Enum):
        return _choice(raw, kind)
    base = next(base for base in (bool, int, float, str) if issubclass(kind, base))
    if isinstance(raw, ConfigText) and raw.template and base is not str:
        with contextlib.suppress(ValueError, KeyError):
            return _SWITCHES[raw.strip().lower()] if base is bool else kind(raw)
    elif isinstance(raw, int | float if base is float else base) and isinstance(raw, bool) is (base is bool):
        return kind(raw)
    raise _WrongKind(_KINDS[base], raw)


def _path(raw: Any, _: type) -> Path:
    if not isinstance(raw, str | os.PathLike):
        raise _WrongKind("a path", raw)
    if not raw:
        raise FieldError("a path cannot be empty.")
    return (raw.folder if isinstance(raw, ConfigText) else Path()) / os.path.expanduser(str(raw))


def _choice(raw: Any, kind: Any) -> Any:
    choices = list(typing.get_args(kind) or kind)
    values = [choice.value if isinstance(choice, enum.Enum) else choice for choice in choices]
    for choice, value in zip(choices, values, strict=True):
        with contextlib.suppress(FieldError):
            if raw is choice or (type(value) in (str, int, bool) and _primitive(raw, type(value)) == value):
                return choice
        if type(raw) is type(value) and raw == value:
            return choice
    raise FieldError(f"this is not one of the choices.{suggest(raw, map(str, values))}")


def _other(raw: Any, kind: Any) -> Any:
    """Take a date, a UUID and the like as msgspec spells it, and a host's own object as it is."""
    if kind is types.NoneType and raw is not None:
        raise _WrongKind("nothing", raw)
    if hasattr(kind, "__get_pydantic_core_schema__") or not isinstance(raw, str | int | float | dict | list):
        return plain(raw)
    import msgspec

    try:
        return msgspec.convert(plain(raw), kind)
    except (msgspec.ValidationError, TypeError):
        if isinstance(raw, dict) and isinstance(kind, type) and inspect.get_annotations(kind):
            raise FieldError(f"the class {kind.__name__} needs @attrs.frozen or @dataclass on it.") from None
        raise _WrongKind(f"a {getattr(kind, '__name__', kind)}", raw) from None


def _sequence(kind: Any, converter: cattrs.Converter) -> Hook:
    container, arguments = _origin(kind) or kind, typing.get_args(kind) or (Any,)
    hook = cols.list_structure_factory(types.GenericAlias(list, arguments[:1]), converter)  # type: ignore[arg-type]
    if inspect.isabstract(container):
        container = frozenset if issubclass(container, Set) else list

    def structure(raw: Any, _: Any) -> Any:
        if not isinstance(raw, list | tuple | Set | container):
            raise _WrongKind("a list", raw)
        return container(hook(raw, kind))

    return structure


def _is_fixed_tuple(kind: Any) -> bool:
    return _origin(kind) is tuple and ... not in typing.get_args(kind)


def _fixed_tuple(kind: Any, converter: cattrs.Converter) -> Hook:
    members = typing.get_args(kind)

    def structure(raw: Any, _: Any) -> Any:
        if not isinstance(raw, list | tuple):
            raise _WrongKind("a list", raw)
        if len(raw) != len(members):
            raise FieldError(f"expected a list of {len(members)}, not of {len(raw)}.")
        return tuple(_structure(converter, item, member) for item, member in zip(raw, members, strict=True))

    return structure


def _mapping(kind: Any, converter: cattrs.Converter) -> Hook:
    typed = kind if typing.get_args(kind) not in ((), (Any, Any)) else dict[object, object]
    hook = cols.mapping_structure_factory(typed, converter)

    def structure(raw: Any, _: Any) -> Any:
        if not isinstance(raw, Mapping):
            raise _WrongKind(_KINDS[Mapping], raw)
        return hook(raw, typed)

    return structure


def _union(kind: Any, converter: cattrs.Converter) -> Hook:
    members = [member for member in typing.get_args(kind) if member is not types.NoneType]

    def structure(raw: Any, _: Any) -> Any:
        if raw is None and types.NoneType in typing.get_args(kind):
            return None
        errors = []
        for member in members:
            try:
                return _structure(converter, raw, member)
            except FieldError as error:
                errors.append(error)
        if inside := [error for error in errors if not isinstance(error, _WrongKind)]:
            raise max(inside, key=lambda error: len(error.keys))
        raise _WrongKind(", or ".join(e.expected for e in errors if isinstance(e, _WrongKind)), raw)

    return structure


def _is_record(kind: Any) -> bool:
    kind = _origin(kind) or kind
    marks = ("__attrs_attrs__", "__dataclass_fields__", "__total__", "__struct_fields__", "model_fields")
    return isinstance(kind, type) and any(hasattr(kind, mark) for mark in marks)


def _record(kind: Any, converter: cattrs.Converter) -> Hook:
    cls = _origin(kind) or kind
    fields = _fields(cls)

    @functools.cache  # Made late, so that a class can refer to itself.
    def hook() -> Hook:
        options: dict[str, Any] = {"_cattrs_use_linecache": False}
        if attrs.has(cls) or dataclasses.is_dataclass(cls):
            return make_dict_structure_fn(kind, converter, _cattrs_use_alias=True, **options)
        hints = {key: NotRequired[hint] for key, (hint, _) in fields.items()}
        shape = TypedDict("Shape", hints)  # type: ignore[misc]
        structure = typeddicts.make_dict_structure_fn(shape, converter, **options)
        return lambda raw, _: _build(cls, structure(dict(raw), shape))

    def structure(raw: Any, _: Any) -> Any:
        if cls in type(raw).__mro__:
            return raw
        if not isinstance(raw, Mapping):
            raise _WrongKind(_KINDS[Mapping], raw)
        if hasattr(cls, "from_snaffle_config"):  # It reads its own keys, and may `convert` its parts.
            return cls.from_snaffle_config(raw)
        if getattr(cls, "model_config", {}).get("extra") != "allow":
            for key in raw:
                if key not in fields:
                    raise FieldError(f'unknown key "{key}".{suggest(key, fields)}', (key,))
        for key, (_hint, required) in fields.items():
            if required and key not in raw:
                raise FieldError(f'"{key}" is missing, and has no default.')
        return hook()(raw, kind)

    return structure


def _fields(cls: Any) -> dict[str, tuple[Any, bool]]:
    """Return each key's type, where cattrs cannot find that itself, and whether it must be given."""
    if attrs.has(cls):
        return {f.alias: (None, f.default is attrs.NOTHING) for f in attrs.fields(cls) if f.init}
    if dataclasses.is_dataclass(cls):
        return {f.name: (None, f.default is f.default_factory) for f in dataclasses.fields(cls) if f.init}
    if hasattr(cls, "model_fields"):
        return {f.alias or name: (f.annotation, f.is_required()) for name, f in cls.model_fields.items()}
    if hasattr(cls, "__struct_fields__"):
        return {f.encode_name: (f.type, f.required) for f in sys.modules["msgspec"].structs.fields(cls)}
    # With postponed annotations, a TypedDict's own list of required keys overlooks the markers.
    marked = typing.get_type_hints(cls, include_extras=True)
    markers: dict[Any, bool] = {typing.Required: True, NotRequired: False}
    return {
        key: (hint, markers.get(_origin(marked[key]), key in cls.__required_keys__))
        for key, hint in typing.get_type_hints(cls).items()
    }


def _build(cls: Any, values: dict[str, Any]) -> Any:
    """Let the class's own library check its constraints, and make the instance."""
    if hasattr(cls, "model_fields"):
        return cls.model_validate(plain(values))
    return sys.modules["msgspec"].convert(values, cls) if hasattr(cls, "__struct_fields__") else values
