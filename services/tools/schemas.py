"""Schemas, and the checks that go with them."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import attrs
import msgspec


class Invalid(Exception):
    """A value does not fit its schema. The message gives the path and what was expected."""


@attrs.frozen
class Shape:
    schema: dict[str, Any]
    parse: Callable[[str | bytes], Any]
    """Checks JSON against the schema, and returns it as the tool wants it. Raises `Invalid`."""


def json_shape(schema: dict[str, Any] | None) -> Shape:
    if schema is None:
        return Shape({}, msgspec.json.decode)
    import jsonschema_rs

    validator = jsonschema_rs.validator_for(schema, offline=True)

    def parse(text: str | bytes) -> Any:
        value = msgspec.json.decode(text)
        for error in validator.iter_errors(value):
            raise Invalid(f"{error.message} - at {'.'.join(map(str, error.instance_path))}")
        return value

    return Shape(schema, parse)


def signature_shapes(fn: Callable[..., Any]) -> tuple[str, Shape, Shape]:
    import docstring_parser

    doc = docstring_parser.parse(inspect.getdoc(fn) or "")
    about = {param.arg_name: param.description for param in doc.params}
    signature = inspect.signature(fn, eval_str=True)
    fields: list[Any] = []
    for name, parameter in signature.parameters.items():
        hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
        hint = Annotated[hint, msgspec.Meta(description=about[name])] if about.get(name) else hint
        fields.append(
            (name, hint) if parameter.default is parameter.empty else (name, hint, parameter.default)
        )
    arguments = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    (_,), definitions = msgspec.json.schema_components([arguments])
    schema = definitions.pop("Arguments")
    del schema["title"]
    returns = Any if signature.return_annotation is signature.empty else signature.return_annotation
    decode = _decoder(arguments)
    return (
        (doc.description or "").strip(),
        Shape(
            schema | ({"$defs": definitions} if definitions else {}),
            lambda text: msgspec.structs.asdict(decode(text)),
        ),
        Shape(msgspec.json.schema(returns), _decoder(returns)),
    )


def _decoder(hint: Any) -> Callable[[str | bytes], Any]:
    decoder = msgspec.json.Decoder(hint)

    def decode(text: str | bytes) -> Any:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError as error:
            raise Invalid(str(error)) from None

    return decode
