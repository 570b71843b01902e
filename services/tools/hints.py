"""Schemas and checks, from a function's type hints and docstring."""

import contextlib
import functools
import inspect
import json
import math
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Annotated, Any

import attrs
import msgspec

from snaffle.services.tools.constraints import is_pydantic, parts_of, pydantic_adapter
from snaffle.services.tools.conversion import Converter, Schema
from snaffle.services.tools.schemas import (
    ANYTHING,
    MAX_ERRORS,
    Invalid,
    Shape,
    checker,
    json_shape,
    problem,
    read_json,
)

_TITLE = "(?:Args|Arguments|Parameters|Params|Returns|Raises|Yields)"
_SECTIONS = (
    rf"(?m)^{_TITLE}: *\n(?:[ \t].*\n|\n)*"  # Google
    rf"|^{_TITLE}\n---+\n(?:(?!.+\n---+\n).*\n)*"  # NumPy
    r"|^:\w[^:\n]*:(?!`).*\n(?:[ \t].*\n)*"  # Sphinx
)
"""What a description leaves out. The parser's own would also lose the notes and warnings that follow."""


@attrs.frozen
class Signature:
    """What a function says about itself as a tool."""

    description: str
    input: Shape
    """Parses to keyword arguments."""
    output: Shape
    injected: tuple[str, ...]


def read_signature(fn: Callable[..., Any], inject: type) -> Signature:
    """Raises `TypeError`, `ValueError` or `NameError` for what cannot be described to a model."""
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError("it is a generator. Return the result, and report with call.progress()")
    signature = _unbound_signature(fn)
    given = signature.parameters.values()
    injected = tuple(each.name for each in given if _is(each.annotation, inject))
    description, about = _read_docstring(inspect.getdoc(named(fn, "__doc__")) or "")
    arguments = _arguments([each for each in given if each.name not in injected], about)
    try:
        output = _returns(signature.return_annotation)
    except TypeError as error:
        raise TypeError(f"its return type cannot be described: {error}") from None
    return Signature(description, arguments, output, injected)


def shape_of(hint: Any) -> Shape:
    """Return the JSON Schema of any type that a parameter may have, and a parser that builds its values.

        shape = shape_of(list[Ticket])
        tickets = shape.parse('[{"id": "7"}]')  # Converts as for arguments, or raises `Invalid`.

    Raises `TypeError` for a type that JSON cannot carry.
    """
    wrapped = _arguments([inspect.Parameter("value", inspect.Parameter.KEYWORD_ONLY, annotation=hint)], {})
    schema, definitions = dict(wrapped.schema["properties"]["value"]), dict(wrapped.schema.get("$defs", {}))
    if reference := schema.pop("$ref", None):  # Providers want a record's own schema at the top.
        title = reference.rpartition("/")[2]
        schema = definitions[title] | schema
        if not any(node.get("$ref") == reference for node in _nodes(definitions)):
            del definitions[title]

    def convert(value: Any) -> Any:
        return wrapped.convert({"value": value})["value"]

    def parse(text: str | bytes) -> Any:
        value = read_json(text, convert)
        try:
            return wrapped.parse(msgspec.json.encode({"value": value}))["value"]
        except Invalid as error:
            raise Invalid(*(re.sub(r"^value(\.|: )?", "", each) for each in error.args)) from None

    return Shape(schema | {"$defs": definitions} if definitions else schema, parse, convert)


def _is(hint: Any, kind: type) -> bool:
    """Say whether a hint is this class, which may be subscripted, optional or annotated."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType, Annotated):
        return any(_is(each, kind) for each in typing.get_args(hint))
    return (origin or hint) is kind


def named(fn: Any, attribute: str) -> Any:
    """Return the function inside any `partial` that was not given this attribute, such as a name, itself."""
    while isinstance(fn, functools.partial) and attribute not in vars(fn):
        fn = fn.func
    return fn


def _unbound_signature(fn: Any) -> inspect.Signature:
    """Leave out what a `partial` has bound, which `inspect` shows as a default that can be overridden."""
    fn = inspect.unwrap(fn, stop=lambda each: isinstance(each, functools.partial) or inspect.ismethod(each))
    if not isinstance(fn, functools.partial):
        return inspect.signature(fn, eval_str=True)
    signature = _unbound_signature(fn.func)
    bound = signature.bind_partial(*fn.args, **fn.keywords).arguments
    return signature.replace(
        parameters=[each for each in signature.parameters.values() if each.name not in bound]
    )


def to_json(value: Any) -> Any:
    """Convert what msgspec cannot encode by itself."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, msgspec.Raw):
        return msgspec.json.decode(value)
    if hasattr(value, "__pydantic_serializer__"):
        return _with_infinities(value.model_dump(mode="json", by_alias=True), value.model_dump(by_alias=True))
    raise TypeError(f"{type(value).__name__} has no form in JSON")


def _with_infinities(written: Any, original: Any) -> Any:
    """Put back each NaN or infinity that pydantic has written as None, as in a field of type `Any`."""
    if written is None and isinstance(original, float) and not math.isfinite(original):
        return original
    if isinstance(written, dict) and isinstance(original, dict) and len(written) == len(original):
        return dict(zip(written, map(_with_infinities, written.values(), original.values()), strict=True))
    if isinstance(written, list) and isinstance(original, list | tuple) and len(written) == len(original):
        return list(map(_with_infinities, written, original))
    return written


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if ":" not in text and "---" not in text:  # It has no sections, so the parser need not be imported.
        return text.strip(), {}
    import docstring_parser

    doc = docstring_parser.parse(text)
    about = {param.arg_name: param.description for param in doc.params if param.description}
    return (re.sub(_SECTIONS, "", f"{text}\n") if doc.meta else text).strip(), about


def _arguments(parameters: list[inspect.Parameter], about: dict[str, str]) -> Shape:
    fields, adapters, factories = [], {}, {}
    for parameter in parameters:
        name, default = parameter.name, parameter.default
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f'a model cannot pass "{parameter}". Name each parameter, or use define_tool()')
        if name in ("self", "cls") and parameter.annotation is parameter.empty:
            raise TypeError("it is a method. Take @tool off it, and register tool(instance.method)")
        hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
        notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
        if notes:
            about.setdefault(name, notes[0])
        if is_pydantic(default) and hasattr(default, "is_required"):  # x: int = Field(gt=0)
            hint, factories[name] = Annotated[hint, default], default
            default = parameter.empty if default.is_required() else default
        try:
            if adapter := pydantic_adapter(hint):
                adapters[name], hint = adapter, Any
            _decoder(hint)
            msgspec.json.schema(hint, schema_hook=_describe)
        except TypeError as error:
            raise TypeError(f'the type of "{name}" cannot be described: {error}') from None
        fields.append((name, hint) if default is parameter.empty else (name, hint, msgspec.UNSET))

    struct = msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    _, definitions = msgspec.json.schema_components([struct], schema_hook=_describe)
    schema = definitions.pop("_Arguments")
    del schema["title"]
    properties = schema["properties"]
    if adapters:
        wanted = [(name, "validation", adapter) for name, adapter in adapters.items()]
        theirs, shared = sys.modules["pydantic"].TypeAdapter.json_schemas(wanted)
        properties |= {name: each for (name, _), each in theirs.items()}
        for title, definition in shared.get("$defs", {}).items():
            if title in definitions:  # The same class, or a namesake: keep each library's own.
                for node in _nodes([theirs, shared]):
                    if node.get("$ref") == f"#/$defs/{title}":
                        node["$ref"] += "_"
                title += "_"
            definitions[title] = definition
    for parameter in parameters:
        if parameter.name in about:
            properties[parameter.name].setdefault("description", about[parameter.name])
        if parameter.default is not parameter.empty and parameter.name not in factories:
            properties[parameter.name] |= _default(parameter.default)
    if definitions:
        schema["$defs"] = definitions
    records = [each for each in definitions.values() if "properties" in each]
    for record in records:
        record.setdefault("additionalProperties", False)
    # msgspec and pydantic drop unknown keys in nested records, which only the schema refuses.
    always = bool(records) or _adds_to_schema(struct)
    decode = _checked(_decoder(struct), schema, always)
    # pydantic takes "yes" for true, and a permission rule about true would not have matched that.
    check_last = checker(schema) if adapters and not always else None

    def parse(text: str | bytes) -> dict[str, Any]:
        decoded = msgspec.structs.asdict(decode(text))
        values = {name: value for name, value in decoded.items() if value is not msgspec.UNSET}
        for name, adapter in adapters.items():
            if name in values:
                values[name] = _validate(adapter, msgspec.json.encode(values[name]), name)
            elif name in factories:
                values[name] = factories[name].get_default(call_default_factory=True)
        if check_last:
            check_last(msgspec.json.decode(text))
        return values

    return Shape(schema, parse, Converter(schema))


def _returns(hint: Any) -> Shape:
    if hint in (inspect.Signature.empty, Any, object):
        return ANYTHING
    if not (adapter := pydantic_adapter(hint)):
        schema = msgspec.json.schema(hint, schema_hook=_describe)
        return Shape(schema, _checked(_decoder(hint), schema, _adds_to_schema(hint)))
    shape = json_shape(adapter.json_schema(mode="serialization"))
    if any(hasattr(part, "__pydantic_validator__") for part in parts_of(hint)):
        return (
            shape  # A model was checked when it was made, and may not accept the form that it is written in.
        )
    return Shape(shape.schema, lambda text: (shape.parse(text), _validate(adapter, text))[0])


def _adds_to_schema(hint: Any) -> bool:
    """msgspec shows `extra_json_schema` to the model, and does not enforce it."""
    return any(isinstance(part, msgspec.Meta) and part.extra_json_schema for part in parts_of(hint))


def _checked(decoder: msgspec.json.Decoder[Any], schema: Schema, always: bool) -> Callable[[Any], Any]:
    """msgspec is quick to say yes. The schema is better at saying what was expected."""
    check = functools.cache(lambda: checker(schema))
    if always:
        check()

    def decode(text: str | bytes) -> Any:
        try:
            value = decoder.decode(text)
        except msgspec.ValidationError:
            with contextlib.suppress(ValueError):  # A pattern that only Python's `re` understands.
                check()(msgspec.json.decode(text))
            try:
                plain = msgspec.json.Decoder(float_hook=_whole).decode(text)
                return decoder.decode(msgspec.json.encode(plain))
            except msgspec.ValidationError as error:
                message, _, path = str(error).partition(" - at `$")
                raise Invalid(problem([path.strip(".`")], message)) from None
        if always:
            check()(msgspec.json.decode(text))
        return value

    return decode


def _whole(text: str) -> float:
    """To JSON Schema, and so to a model, 2.0 is an integer. To msgspec it is not."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _decoder(hint: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(hint, dec_hook=lambda kind, raw: raw if kind is object else kind(raw))


def _describe(kind: type) -> Schema:
    if kind is object or issubclass(kind, PurePath):
        return {} if kind is object else {"type": "string"}
    raise TypeError(f"{kind.__name__} has no form in JSON. Use a dataclass, TypedDict or plain type")


def _default(value: Any) -> Schema:
    """The function still gets a default that JSON cannot show, such as a sentinel or infinity."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=to_json, str_keys=True)
        return {"default": json.loads(json.dumps(plain, allow_nan=False))}
    except (TypeError, ValueError):
        return {}


def _nodes(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _nodes(child)


def _validate(adapter: Any, text: str | bytes, *path: str) -> Any:
    try:
        return adapter.validate_json(text)
    except sys.modules["pydantic"].ValidationError as error:
        errors = error.errors()[:MAX_ERRORS]
        raise Invalid(*(problem([*path, *each["loc"]], each["msg"]) for each in errors)) from None
