"""Lets msgspec read the types that it refuses or reads too strictly, such as `Cat | Dog` and `datetime`.

Each such part of a hint is replaced by a stand-in: a class that msgspec does not know, so that it asks our
hooks for the schema and for each value. A hint with no such part is left alone, and is read at full speed.
"""

import collections
import collections.abc
import dataclasses
import datetime
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Annotated, Any

import attrs
import msgspec

from snaffle.services.tools.constraints import is_record, parts_of
from snaffle.services.tools.conversion import Schema
from snaffle.services.tools.names import field_hints, resolve
from snaffle.services.tools.schemas import Invalid, checker, nodes
from snaffle.services.tools.values import WRITTEN_AS_TEXT, stated_default

_FORMATS = {
    datetime.datetime: "date-time",
    datetime.date: "date",
    datetime.time: "time",
    datetime.timedelta: "duration",
}
_CONTAINERS: dict[Any, tuple[Any, Callable[[Any], Any]]] = {
    collections.deque: (list, collections.deque),
    collections.abc.Iterable: (list, list),
    collections.OrderedDict: (dict, collections.OrderedDict),
    collections.defaultdict: (dict, lambda items: collections.defaultdict(None, items)),
}
"""What each is read as, and what then makes it."""
_NO_SECONDS = re.compile(r"((?:^|[Tt ])\d\d:\d\d)(?=$|[Zz+-])")
_MIDNIGHT = re.compile(r"[Tt ]00:00(:00(\.0+)?)?Z?$")
_MARK = "$standIn"

REQUIRED = inspect.Parameter.empty
UNSTATED = object()
"""The default of a field that may be left out, where there is no value to tell the model of."""


class Field(msgspec.Struct, frozen=True):
    """A parameter of a function, or a field of a record."""

    name: str
    hint: Any
    default: Any = REQUIRED


class _StandIn(type):
    """The class of stand-ins. `members` are the hints of its parts, and `describe` gets their schemas."""

    members: Sequence[Any]
    describe: Callable[[list[Schema]], Schema]
    read: Callable[[Any], Any]
    schemas: list[Schema]

    def __instancecheck__(cls, _: object) -> bool:
        return True  # msgspec checks that its hook has returned the class that it asked for.


def decoder(hint: Any) -> msgspec.json.Decoder[Any]:
    """Return a decoder for a hint that `StandIns.replace` has returned."""
    return msgspec.json.Decoder(hint, dec_hook=_read)


def _read(kind: type, raw: Any) -> Any:
    if not isinstance(kind, _StandIn):
        return raw if kind is object else kind(raw)
    try:
        return kind.read(raw)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None  # msgspec adds the path to this, and not to its own errors.


class StandIns:
    """The stand-ins of the hints that share one schema."""

    def __init__(self) -> None:
        self._made: list[_StandIn] = []
        self._named: list[tuple[Any, _StandIn]] = []
        """Those of records and aliases, which may refer to themselves."""
        self._definitions: Schema = {}

    def schema(self, hint: Any) -> tuple[Schema, Schema]:
        """Return the schema of a hint that `replace` has returned, and its `$defs`. Raises `TypeError`."""
        wanted = [hint, *(member for each in self._made for member in each.members)]
        schemas, self._definitions = msgspec.json.schema_components(wanted, schema_hook=self._describe)
        remaining = iter(schemas[1:])
        for each in self._made:
            each.schemas = [next(remaining) for _ in each.members]
        for node in list(nodes([*schemas, self._definitions])):
            while _MARK in node:
                stand_in = self._made[node.pop(_MARK)]
                node |= stand_in.describe(stand_in.schemas) | node
        return schemas[0], self._definitions

    def _describe(self, kind: type) -> Schema:
        if isinstance(kind, _StandIn):
            return {_MARK: self._made.index(kind)}
        if kind is object or issubclass(kind, PurePath):
            return {} if kind is object else {"type": "string"}
        raise TypeError(f"{kind.__name__} has no form in JSON. Use a dataclass, TypedDict or plain type")

    def replace(self, hint: Any) -> Any:
        """Return the hint with stand-ins where they are needed."""
        if not _needs_stand_in(hint):
            return hint
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if _is_one_of(arguments[0] if origin is Annotated else hint, _FORMATS):
            return self._moment(hint)
        if origin is Annotated:
            return Annotated[self.replace(arguments[0]), *arguments[1:]]
        if origin in (typing.Union, types.UnionType):
            return self._union(arguments)
        if origin is typing.Literal:
            return self._make(functools.partial(_choose, arguments), lambda _: {"enum": list(arguments)})
        if origin is re.Pattern or origin in WRITTEN_AS_TEXT:
            return self._through(str, re.compile if origin is re.Pattern else origin)
        if origin in _CONTAINERS:
            plain, build = _CONTAINERS[origin]
            return self._through(self.replace(plain[arguments]) if arguments else plain, build)
        if hasattr(hint, "__supertype__"):
            return self.replace(hint.__supertype__)
        if is_record(origin) or hasattr(origin, "__value__"):
            return self._by_name(hint, origin, arguments)
        if not (arguments and isinstance(origin, type)):
            return hint
        keys = arguments[:1] if issubclass(origin, collections.abc.Mapping) else ()
        return types.GenericAlias(origin, (*keys, *map(self.replace, arguments[len(keys) :])))

    def _make(
        self, read: Callable[[Any], Any], describe: Callable[[list[Schema]], Schema], *members: Any
    ) -> _StandIn:
        made = _StandIn("StandIn", (), {"read": read, "describe": describe, "members": members})
        self._made.append(made)
        return made

    def _through(self, member: Any, build: Callable[[Any], Any]) -> _StandIn:
        """Stand in for a type whose values are built from those of another."""
        inner = decoder(member)

        def read(raw: Any) -> Any:
            try:
                return build(inner.decode(msgspec.json.encode(raw)))
            except (re.error, ArithmeticError) as error:
                raise ValueError(str(error)) from None

        return self._make(read, lambda schemas: schemas[0], member)

    def _moment(self, hint: Any) -> _StandIn:
        """msgspec states no format for a time that may lack an offset, and takes none without seconds."""
        kind, *notes = typing.get_args(hint) or [hint]
        naive = any(getattr(note, "tz", None) is False for note in notes)
        stated = {"examples": ["19:30:00" if kind is datetime.time else "2030-01-31T19:30:00"]}

        def describe(schemas: list[Schema]) -> Schema:
            return schemas[0] | (stated if naive else {"format": _FORMATS[kind]})

        return self._make(lambda raw: msgspec.convert(_in_full(kind, raw), hint), describe, hint)

    def _union(self, members: Sequence[Any]) -> Any:
        """Stand in for a union. The first member that takes a value reads it."""
        if len(members) == 2 and type(None) in members:
            return typing.Optional[self.replace(members[members[0] is type(None)])]  # noqa: UP045
        # Bytes would take many a word for base64, and a datetime would take a plain date for its midnight.
        members = sorted(members, key=lambda each: (each is bytes, each is float, each is not datetime.date))
        exact = datetime.date if datetime.datetime in members else None
        members = [each if each is exact else self.replace(each) for each in members]
        decoders = list(map(decoder, members))
        check = functools.cache(lambda at: checker(made.schemas[at] | {"$defs": self._definitions}))

        def read(raw: Any) -> Any:
            problems = []
            for at, member in enumerate(decoders):
                try:
                    if isinstance(raw, dict | list):
                        check(at)(raw)  # msgspec would drop the keys that tell the members apart.
                    return member.decode(msgspec.json.encode(raw))
                except (Invalid, msgspec.ValidationError) as error:
                    problems.append(str(error))
            raise ValueError(", or ".join(problems))

        made = self._make(read, lambda schemas: {"anyOf": schemas}, *members)
        return made

    def _by_name(self, hint: Any, origin: Any, arguments: tuple[Any, ...]) -> _StandIn:
        """Stand in for an alias, or for a record through a struct that has its fields."""
        for known, made in self._named:
            if known == hint:
                return made
        given = dict(zip(getattr(origin, "__parameters__", ()), arguments, strict=False))
        title = f"{origin.__name__}_{len(self._named)}"

        def read(raw: Any) -> Any:
            value = inner.decode(msgspec.json.encode(raw))
            return origin(**given_fields(value)) if is_record(origin) else value

        def describe(schemas: list[Schema]) -> Schema:
            if is_record(origin):
                return schemas[0]
            self._definitions[title] = schemas[0]  # An alias may refer to itself, which takes a `$ref`.
            return {"$ref": f"#/$defs/{title}"}

        self._named.append((hint, made := self._make(read, describe)))
        if is_record(origin):
            made.members = [self._struct(origin, given)]
        else:
            aliased = resolve(origin.__value__, origin, {origin.__name__: origin})
            made.members = [self.replace(_filled(aliased, given))]
        inner = decoder(made.members[0])
        return made

    def _struct(self, record: Any, given: dict[Any, Any]) -> type:
        fields: list[Any] = []
        for each in fields_of(record):
            hint = self.replace(_filled(each.hint, given))
            if each.default is not REQUIRED and (default := stated_default(each.default)):
                hint = Annotated[hint, msgspec.Meta(extra_json_schema=default)]
            fields.append((each.name, hint) if each.default is REQUIRED else (each.name, hint, msgspec.UNSET))
        options: dict[str, Any] = {"array_like": issubclass(record, tuple)}
        if issubclass(record, msgspec.Struct):
            options = {
                key: getattr(record.__struct_config__, key) for key in ("tag", "tag_field", "array_like")
            }
            options["rename"] = dict(
                zip(record.__struct_fields__, record.__struct_encode_fields__, strict=True)
            )
        # A dataclass with no docstring is given its signature for one.
        doc = None if (record.__doc__ or "").startswith(f"{record.__name__}(") else record.__doc__
        name = "_".join([record.__name__, *(re.sub(r"\W", "", str(each)) for each in given.values())])
        namespace = {"__doc__": doc, "__qualname__": record.__qualname__ + name}
        module = record.__module__
        return msgspec.defstruct(name, fields, module=module, namespace=namespace, kw_only=True, **options)


def given_fields(struct: msgspec.Struct) -> dict[str, Any]:
    """Return the fields of a struct that were in the JSON."""
    return {key: value for key, value in msgspec.structs.asdict(struct).items() if value is not msgspec.UNSET}


def fields_of(record: Any) -> list[Field]:
    """Return what a record is made from, with resolved hints."""
    hints, fields = field_hints(record), []
    if hasattr(record, "__required_keys__"):
        for name, hint in hints.items():
            marker = typing.get_origin(hint)
            required = marker is not typing.NotRequired and name in record.__required_keys__
            default = REQUIRED if required or marker is typing.Required else UNSTATED
            hint = typing.get_args(hint)[0] if marker in (typing.Required, typing.NotRequired) else hint
            fields.append(Field(name, hint, default))
        return fields
    for name, each in inspect.signature(record).parameters.items():
        hint = hints.get(name, hints.get(f"_{name}", Any))
        hint = hint.type if isinstance(hint, dataclasses.InitVar) else hint
        fields.append(Field(name, hint, UNSTATED if each.default is attrs.NOTHING else each.default))
    return fields


def _needs_stand_in(hint: Any) -> bool:
    for part in parts_of(hint):
        if _is_one_of(part, (*_FORMATS, *_CONTAINERS, *WRITTEN_AS_TEXT, re.Pattern)):
            return True
    try:
        msgspec.json.Decoder(hint)
    except (TypeError, NameError):
        return True
    return False


def _is_one_of(hint: Any, kinds: collections.abc.Iterable[Any]) -> bool:
    return any(hint is kind for kind in kinds)


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    """Put the arguments of a generic record in the place of its type variables."""
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(given.get(each, each) for each in variables)] if variables else hint


def _choose(choices: Sequence[Any], raw: Any) -> Any:
    for choice in choices:
        if getattr(choice, "value", choice) == raw and isinstance(choice, bool) == isinstance(raw, bool):
            return choice
    raise ValueError(f"Expected one of {list(choices)}")


def _in_full(kind: type, raw: Any) -> Any:
    """Write out the parts of a time that people leave out."""
    if kind is datetime.timedelta and type(raw) in (int, float):
        return msgspec.convert(raw, kind, strict=False)
    if not isinstance(raw, str):
        return raw
    if kind is datetime.date:
        return _MIDNIGHT.sub("", raw)
    if kind is datetime.datetime and len(raw) == len("2030-01-31"):
        return f"{raw}T00:00:00"
    return _NO_SECONDS.sub(r"\1:00", raw, count=1)
