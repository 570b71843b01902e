"""The schema and the parser of a list of parameters. msgspec reads each, unless it has pydantic's types."""

import contextlib
import functools
import re
import sys
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import msgspec

from snaffle.services.tools.constraints import PydanticType, is_field_info, parts_of, pydantic_type
from snaffle.services.tools.conversion import Converter, Schema, whole
from snaffle.services.tools.schemas import Invalid, Shape, checker, nodes, problem
from snaffle.services.tools.stand_ins import REQUIRED, UNSTATED, Field, StandIns, decoder, given_fields
from snaffle.services.tools.values import stated_default


class _Parameter(msgspec.Struct, frozen=True):
    """A parameter, with what any `pydantic.Field` on it says taken into account."""

    name: str
    keys: list[str]
    """The names that a model may give it by. The schema shows the first."""
    hint: Any
    default: Any
    make_default: Callable[..., Any] | None
    """Set where the function's own default is missing, or is the `Field`."""
    theirs: PydanticType | None

    @classmethod
    def of(cls, field: Field) -> "_Parameter":
        hint, default, keys, make_default = field.hint, field.default, [field.name], None
        base, *notes = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
        if is_field_info(default):
            notes, default = [*notes, default], REQUIRED
        for info in filter(is_field_info, notes):
            alias = info.validation_alias or info.alias
            keys = [each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)] or keys
            if default is REQUIRED and not info.is_required():
                default, make_default = UNSTATED if info.default_factory else info.default, info.get_default
        notes = [
            each for note in notes for each in (_about_the_type(note) if is_field_info(note) else [note])
        ]
        hint = Annotated[base, *notes] if notes else base
        return cls(field.name, keys, hint, default, make_default, pydantic_type(hint))


def _about_the_type(info: Any) -> list[Any]:
    """Leave out a `Field`'s default and aliases, of which pydantic would warn outside a model."""
    kept = ("title", "description", "examples", "json_schema_extra", "discriminator")
    given = {key: value for key in kept if (value := getattr(info, key)) is not None}
    return [*info.metadata, sys.modules["pydantic"].Field(**given)]


def arguments_shape(fields: Sequence[Field], about: dict[str, str]) -> Shape:
    """Return the shape that parses to a dict by these fields' names. Raises `TypeError` for a bad type."""
    try:
        return _shape([_Parameter.of(field) for field in fields], about)
    except TypeError as error:
        if len(fields) == 1:
            raise TypeError(f'the type of "{fields[0].name}" cannot be described: {error}') from None
        for field in fields:
            arguments_shape([field], about)  # The one at fault raises, with its name.
        raise


def _shape(parameters: Sequence[_Parameter], about: dict[str, str]) -> Shape:
    stand_ins, read = StandIns(), []
    for each in parameters:
        hint = Any if each.theirs else stand_ins.replace(each.hint)
        read.append((each.name, hint) if each.default is REQUIRED else (each.name, hint, msgspec.UNSET))
    keys = {each.name: each.keys[0] for each in parameters}
    struct = msgspec.defstruct("_Arguments", read, kw_only=True, forbid_unknown_fields=True, rename=keys)
    schema = _schema(stand_ins.schema(struct)[1], parameters, about)

    theirs = [(each.name, each.keys[0], each.theirs) for each in parameters if each.theirs]
    judged = {key: kind for _, key, kind in theirs if kind.judges}
    held = schema | {"properties": schema["properties"] | dict.fromkeys(judged, True)}
    # msgspec and pydantic drop unknown keys in nested records, which only the schema refuses.
    always = any("properties" in each for each in schema.get("$defs", {}).values())
    always = always or any(adds_to_schema(each.hint) for each in parameters)
    decode = checked(decoder(struct), held, always)
    # pydantic takes "yes" for true, and a permission rule about true would not have matched that.
    check_last = checker(held) if theirs and not always else None
    by_schema = Converter(schema)
    aliases = {alias: each.keys[0] for each in parameters for alias in each.keys[1:]}
    checks = {
        key: functools.cache(
            functools.partial(checker, schema["properties"][key] | {"$defs": schema.get("$defs", {})})
        )
        for key in judged
    }

    def convert(sent: dict[str, Any]) -> Any:
        for alias, key in aliases.items():
            if alias in sent and key not in sent:
                sent = {key if each == alias else each: value for each, value in sent.items()}
        meant = by_schema(sent)
        for key in judged.keys() & sent.keys():
            try:
                with contextlib.suppress(ValueError):  # A pattern that only Python's `re` understands.
                    checks[key]()(sent[key])
            except Invalid:
                with contextlib.suppress(Invalid):  # Its own validators get the first try at what was sent.
                    meant = meant | {key: judged[key].as_read(sent[key])}
        return meant

    def parse(text: str | bytes) -> dict[str, Any]:
        values = given_fields(decode(text))
        for name, key, kind in theirs:
            if name in values:
                values[name] = kind.validate(msgspec.json.encode(values[name]), key)
        if check_last:
            check_last(msgspec.json.decode(text))
        for each in parameters:
            if each.make_default and each.name not in values:
                values[each.name] = each.make_default(call_default_factory=True, validated_data=values)
        return values

    return Shape(schema, parse, convert)


def _schema(definitions: Schema, parameters: Sequence[_Parameter], about: dict[str, str]) -> Schema:
    schema: Schema = definitions.pop("_Arguments")
    del schema["title"]
    properties = schema["properties"]
    if wanted := [(each.keys[0], "validation", each.theirs.adapter) for each in parameters if each.theirs]:
        theirs, shared = sys.modules["pydantic"].TypeAdapter.json_schemas(wanted)
        properties |= {key: each for (key, _), each in theirs.items()}
        for title, definition in shared.get("$defs", {}).items():
            if title in definitions:  # The same class, or a namesake: keep each library's own.
                for node in nodes([theirs, shared]):
                    if node.get("$ref") == f"#/$defs/{title}":
                        node["$ref"] += "_"
                title += "_"
            definitions[title] = definition
    for each in parameters:
        notes = [note for note in getattr(each.hint, "__metadata__", ()) if isinstance(note, str)]
        if description := about.get(each.name) or next(iter(notes), None):
            properties[each.keys[0]].setdefault("description", description)
        if each.default is not REQUIRED:
            properties[each.keys[0]] |= stated_default(each.default)
    for definition in definitions.values():
        if "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return schema | {"$defs": definitions} if definitions else schema


def with_other_keys(shape: Shape, rest: str, taken: Collection[str]) -> Shape:
    """Return the shape in which the keys that no parameter has fill the dict `rest`, as for `**rest`.

    `taken` are the names of the function's other parameters, which a model must not reach in that way.
    """
    named = dict(shape.schema["properties"])
    others = named.pop(rest).get("additionalProperties", True)

    def gather(flat: dict[str, Any]) -> dict[str, Any]:
        gathered = {key: value for key, value in flat.items() if key not in named}
        return {key: value for key, value in flat.items() if key in named} | {rest: gathered}

    def convert(sent: dict[str, Any]) -> Any:
        if (meant := shape.convert(gathered := gather(sent))) is gathered:
            return sent
        return {key: value for key, value in meant.items() if key != rest} | meant[rest]

    def parse(text: str | bytes) -> Any:
        gathered = gather(msgspec.json.decode(text))
        for key in gathered[rest].keys() & taken:
            raise Invalid(problem([key], "this is not an argument that can be given"))
        return parse_within(shape, gathered, rest)

    return Shape(shape.schema | {"properties": named, "additionalProperties": others}, parse, convert)


def parse_within(shape: Shape, data: dict[str, Any], key: str) -> Any:
    """Parse data in which we have put what a model sent under `key`, and keep that key out of the errors."""
    try:
        return shape.parse(msgspec.json.encode(data))
    except Invalid as error:
        raise Invalid(*(re.sub(rf"^{key}(\.|: |(?=\[))", "", each) for each in error.args)) from None


def adds_to_schema(hint: Any) -> bool:
    """Say whether a hint has `extra_json_schema`, which msgspec shows to the model and does not enforce."""
    return any(isinstance(part, msgspec.Meta) and part.extra_json_schema for part in parts_of(hint))


def checked(reader: msgspec.json.Decoder[Any], schema: Schema, always: bool) -> Callable[[Any], Any]:
    """Return a parser that raises `Invalid`. msgspec is quick to say yes, and the schema says why not."""
    check = functools.cache(lambda: checker(schema))
    if always:
        check()

    def decode(text: str | bytes) -> Any:
        try:
            value = reader.decode(text)
        except msgspec.ValidationError:
            with contextlib.suppress(ValueError):  # A pattern that only Python's `re` understands.
                check()(msgspec.json.decode(text))
            try:
                return reader.decode(msgspec.json.encode(_WHOLE_AS_INTEGER.decode(text)))
            except msgspec.ValidationError as error:
                message, *paths = str(error).split(" - at `$")
                path = "".join(each.rstrip("`") for each in reversed(paths))
                raise Invalid(problem([path.lstrip(".")], message)) from None
        if always:
            check()(msgspec.json.decode(text))
        return value

    return decode


_WHOLE_AS_INTEGER = msgspec.json.Decoder(float_hook=lambda text: whole(float(text)))
