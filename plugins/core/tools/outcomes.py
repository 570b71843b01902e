"""Turns whatever a tool or a policy hands back into an outcome that is safe to log and to send."""

import json
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from snaffle.kernel import SnaffleError, ungroup
from snaffle.kernel.errors import USED_ASYNCIO, used_asyncio
from snaffle.services.cards import Card
from snaffle.services.content import Content, Image, Text, well_formed
from snaffle.services.tools.call import Call, Outcome
from snaffle.services.tools.schemas import Invalid, map_text
from snaffle.services.tools.values import plain_data, to_json

_ENCODER = msgspec.json.Encoder(enc_hook=to_json)
_STAND_INS = {"NaN": 0.5, "Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}
"""The numbers that a schema is asked about, in place of those that JSON lacks."""


def returned(call: Call, value: Any) -> Outcome:
    """Check a value against the tool's output schema, then render and present it."""
    tool, owner = call.tool, call.owner
    assert tool and owner
    shown, plain = value, None
    if not _is_content(value):
        try:
            plain, shown = _checked(call, value)
        except (Invalid, TypeError, ValueError, RecursionError, OverflowError) as error:
            why = error.brief(call.trace.mask) if isinstance(error, Invalid) else error
            return Outcome.error(f"{call.name} returned a value that breaks its output schema: {why}")
    try:
        content = as_content(call.within(tool.render, call.arguments, value) if tool.render else shown)
    except Exception as error:
        owner.report(error, f"render for {call.name}")
        return Outcome.error(f"{call.name} ran, but its result could not be rendered: {explain(error)}")
    card = present(call, tool.present_result, value) if tool.present_result else None
    return Outcome(content, False, plain, card)


def _checked(call: Call, value: Any) -> tuple[Any, str]:
    """Return the value as plain data, and as the text that stands for it by default."""
    assert call.tool
    output = call.tool.output
    if type(value) is str and output.schema in ({}, {"type": "string"}):
        return (text := well_formed(value)), text
    data = encode(value)
    if not (exact := with_non_finite(value, data)):
        output.parse(data)
        plain = msgspec.json.decode(data)
        return plain, plain if isinstance(plain, str) else data.decode()
    try:
        output.parse(encode(json.loads(exact, parse_constant=_STAND_INS.get)))
    except Invalid:
        output.parse(data)  # pandas has NaN for a missing value of any type, where the schema allows null.
    return json.loads(exact), exact


def with_non_finite(value: Any, data: bytes) -> str | None:
    """If `data`, the JSON of `value`, has null for NaN or an infinity, return it with those spelled out."""
    if b"null" not in data:
        return None
    plain = plain_data(value)
    try:
        json.dumps(plain, allow_nan=False)
    except ValueError:
        return well_formed(json.dumps(plain, ensure_ascii=False, separators=(",", ":")))
    return None


def encode(value: Any) -> bytes:
    """Return a value as JSON, with U+FFFD for each lone surrogate."""
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:
        return _ENCODER.encode(map_text(msgspec.to_builtins(value, enc_hook=to_json), well_formed))


def sanitized(outcome: Outcome) -> Outcome:
    """Check an outcome that a policy made by itself. Raises if it cannot be logged."""
    data = encode(outcome.value)
    exact = with_non_finite(outcome.value, data)
    value = json.loads(exact) if exact else msgspec.json.decode(data)
    content, card = as_content(outcome.content), as_card(outcome.card)
    return Outcome(content, bool(outcome.is_error), value, card, outcome.cause)


def _is_content(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, Content) for item in value)
    return isinstance(value, Content)


def as_content(shown: Any) -> tuple[Content, ...]:
    """Turn text, a block or a list of them into checked blocks. Raises `TypeError` for anything else."""
    if isinstance(shown, str):
        return (Text(well_formed(shown)),)
    return tuple(_block(item) for item in (shown if isinstance(shown, list | tuple) else [shown]))


def _block(item: Any) -> Content:
    match item:
        case str(text) | Text(str(text)):
            return Text(well_formed(text))
        case Image(str(media_type), bytes(data)) if data and media_type.isascii() and "image/" in media_type:
            return item
        case Image():
            raise TypeError('an Image takes a type such as "image/png", and the bytes of the file')
    raise TypeError(f"expected a string, Text or Image, not {type(item).__name__}")


def as_card(card: Any) -> Card | None:
    """Structs do not check their fields when they are made, and a wrong one would make the log unreadable."""
    if card is None:
        return None
    if not isinstance(card, Card):
        raise TypeError(f"expected a card, not {type(card).__name__}")
    return msgspec.json.decode(encode(card), type=type(card))


def present(call: Call, presenter: Callable[..., Any], *value: Any) -> Card | None:
    """A presenter that fails is reported, and the call is shown in the generic way."""
    assert call.owner
    try:
        return as_card(call.within(presenter, call.arguments, *value))
    except Exception as error:
        call.owner.report(error, f"presenter for {call.name}")
        return None


def explain(error: BaseException) -> str:
    """Say what went wrong, for the model: no traceback, and no type if the message was written to be read."""
    error = ungroup(error)
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(explain, error.exceptions))
    try:
        message = well_formed(str(error))
    except Exception:
        message = ""
    if used_asyncio(error):
        return USED_ASYNCIO
    if isinstance(error, SnaffleError) and message:
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
