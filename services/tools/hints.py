"""Schemas and checks, from a function's type hints and docstring."""

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import msgspec

from snaffle.services.tools.arguments import (
    adds_to_schema,
    arguments_shape,
    checked,
    parse_within,
    with_other_keys,
)
from snaffle.services.tools.constraints import parts_of, pydantic_type
from snaffle.services.tools.names import resolve
from snaffle.services.tools.schemas import ANYTHING, Shape, json_shape, nodes, read_json
from snaffle.services.tools.stand_ins import UNSTATED, Field, StandIns, decoder, fields_of
from snaffle.services.tools.values import has_loose_form

_TITLE = "(?:Args|Arguments|Parameters|Params|Returns|Raises|Yields)"
_SECTIONS = (
    rf"(?m)^{_TITLE}: *\n(?:[ \t].*\n|\n)*"  # Google
    rf"|^{_TITLE}\n---+\n(?:(?!.+\n---+\n).*\n)*"  # NumPy
    r"|^:\w[^:\n]*:(?!`).*\n(?:[ \t].*\n)*"  # Sphinx
)
"""What a description leaves out. The parser's own would also lose the notes and warnings that follow."""


class Signature(msgspec.Struct, frozen=True):
    """What a function says about itself as a tool."""

    description: str
    input: Shape
    """Parses to a dict by the parameters' names."""
    output: Shape
    call: Callable[[dict[str, Any], Any], Any]
    """Calls the function, given what `input` has parsed and the object to inject."""


def read_signature(fn: Callable[..., Any], inject: type) -> Signature:
    """Raises `TypeError`, `ValueError` or `NameError` for what cannot be described to a model."""
    signature, inner = _unbound_signature(fn)
    code = inner if inspect.isroutine(inner) or inspect.isclass(inner) else inspect.unwrap(inner.__call__)
    if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
        raise TypeError("it is a generator. Return the result, and report with call.progress()")
    fields, injected, rest = [], [], None
    for each in signature.parameters.values():
        if _is(hint := _hint(each, code, inject), inject):
            injected.append(each.name)
        elif each.kind is Parameter.VAR_POSITIONAL:
            fields.append(Field(each.name, types.GenericAlias(list, hint), UNSTATED))
        elif each.kind is not Parameter.VAR_KEYWORD:
            fields.append(Field(each.name, hint, each.default))
        elif getattr(typing.get_origin(hint), "_name", None) == "Unpack":
            fields += fields_of(typing.get_args(hint)[0])
        else:
            fields.append(Field(rest := each.name, types.GenericAlias(dict, (str, hint)), UNSTATED))
    documented = named(fn, "__doc__")
    own = code.__doc__ if documented is inner and code is not inner else None
    description, about = _read_docstring(inspect.cleandoc(own or inspect.getdoc(documented) or ""))
    arguments = arguments_shape(fields, about)
    if rest:
        arguments = with_other_keys(arguments, rest, set(inspect.signature(inner).parameters) - {rest})
    try:
        returns = Any if inspect.isclass(code) else signature.return_annotation
        hint = resolve(returns, code, {})
        output = _returns_text() if hint is str else _returns(hint)
    except NameError:
        output = ANYTHING  # The model is not shown it, so the tool is of use all the same.
    except TypeError as error:
        raise TypeError(f"its return type cannot be described: {error}") from None
    return Signature(description, arguments, output, _caller(fn, signature, injected, rest))


def _hint(parameter: Parameter, code: Any, inject: type) -> Any:
    hint = parameter.annotation
    if hint is Parameter.empty:
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            raise TypeError(
                f'a model cannot tell what "{parameter}" takes. Give it a type, or, if this is a decorator\'s'
                " wrapper, use functools.wraps"
            )
        if parameter.name in ("self", "cls"):
            raise TypeError("it is a method. Take @tool off it, and register tool(instance.method)")
        return Any
    if _is(hint, inject):
        return inject
    if isinstance(hint, str):  # The type of the deps is for the checker alone, and need not exist.
        hint = re.sub(rf"\b({inject.__name__})\[(?:[^][]|\[[^][]*\])*\]", r"\1", hint)
    try:
        return resolve(hint, code, {inject.__name__: inject})
    except (NameError, SyntaxError) as error:
        raise TypeError(f'the type of "{parameter.name}" cannot be found: {error}') from None


def _caller(
    fn: Callable[..., Any], signature: inspect.Signature, injected: list[str], rest: str | None
) -> Callable[[dict[str, Any], Any], Any]:
    parameters = list(signature.parameters.values())
    only_by_place = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    count = max((at + 1 for at, each in enumerate(parameters) if each.kind in only_by_place), default=0)

    def call(parsed: dict[str, Any], injection: Any) -> Any:
        keywords, placed = parsed | dict.fromkeys(injected, injection), []
        for each in parameters[:count]:
            if each.kind is Parameter.VAR_POSITIONAL:
                placed += keywords.pop(each.name, ())
            else:
                placed.append(keywords.pop(each.name, each.default))
        others = keywords.pop(rest) if rest else {}
        return fn(*placed, **keywords, **others)

    return call


def shape_of(hint: Any) -> Shape:
    """Return the JSON Schema of any type that a parameter may have, and a parser that builds its values.

        shape = shape_of(list[Ticket])
        tickets = shape.parse('[{"id": "7"}]')  # Converts as for arguments, or raises `Invalid`.

    Raises `TypeError` for a type that JSON cannot carry.
    """
    wrapped = arguments_shape([Field("value", hint)], {})
    schema, definitions = dict(wrapped.schema["properties"]["value"]), dict(wrapped.schema.get("$defs", {}))
    if reference := schema.pop("$ref", None):  # Providers want a record's own schema at the top.
        title = reference.rpartition("/")[2]
        schema = definitions[title] | schema
        if not any(node.get("$ref") == reference for node in nodes(definitions)):
            del definitions[title]

    def convert(value: Any) -> Any:
        return wrapped.convert({"value": value})["value"]

    def parse(text: str | bytes) -> Any:
        return parse_within(wrapped, {"value": read_json(text, convert)}, "value")["value"]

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


def _unbound_signature(fn: Any) -> tuple[inspect.Signature, Any]:
    """Return the signature less what a `partial` has bound, and the function under all the wrappers."""
    fn = inspect.unwrap(fn, stop=lambda each: isinstance(each, functools.partial) or inspect.ismethod(each))
    if not isinstance(fn, functools.partial):
        return inspect.signature(fn), fn
    signature, inner = _unbound_signature(fn.func)
    bound = signature.bind_partial(*fn.args, **fn.keywords).arguments
    unbound = [each for each in signature.parameters.values() if each.name not in bound]
    return signature.replace(parameters=unbound), inner


@functools.lru_cache(maxsize=1024)  # Methods and closures are read anew for each agent.
def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if ":" not in text and "---" not in text:  # It has no sections, so the parser need not be imported.
        return text.strip(), {}
    import docstring_parser
    from docstring_parser import Style

    try:  # Trying every style takes four times as long, and only Google's has none of these marks.
        doc = docstring_parser.parse(
            text, Style.AUTO if re.search(r"(?m)---|^ *[:@]", text) else Style.GOOGLE
        )
    except docstring_parser.ParseError:
        return text.strip(), {}
    about = {param.arg_name: param.description for param in doc.params if param.description}
    return (re.sub(_SECTIONS, "", f"{text}\n") if doc.meta else text).strip(), about


@functools.cache
def _returns_text() -> Shape:
    """Most tools do, so they share one shape."""
    return _returns(str)


def _returns(hint: Any) -> Shape:
    if hint in (inspect.Signature.empty, Any, object) or any(map(has_loose_form, parts_of(hint))):
        return ANYTHING
    if not (theirs := pydantic_type(hint)):
        stand_ins = StandIns()
        schema, definitions = stand_ins.schema(replaced := stand_ins.replace(hint))
        schema |= {"$defs": definitions} if definitions else {}
        return Shape(schema, checked(decoder(replaced), schema, adds_to_schema(hint)))
    shape = json_shape(theirs.adapter.json_schema(mode="serialization"))
    if (
        theirs.judges
    ):  # A model was checked when it was made, and may not take the form that it is written in.
        return shape
    return Shape(shape.schema, lambda text: (shape.parse(text), theirs.validate(text))[0])
