"""Takes a call's arguments between JSON and data, within the limits of size and depth."""

from typing import Any

import msgspec

from snaffle.plugins.core.tools.outcomes import encode, with_non_finite
from snaffle.services.content import ToolCall
from snaffle.services.tools import Tool
from snaffle.services.tools.schemas import Invalid
from snaffle.support.nesting import MAX_DEPTH, too_deep

MAX_ARGUMENTS = 16 * 2**20
"""Characters of JSON."""


def call_with(id: str, name: str, arguments: dict[str, Any]) -> ToolCall:
    """Return a program's call as a model would have made it."""
    try:
        if with_non_finite(arguments, data := encode(arguments)):
            raise ValueError("they hold NaN or an infinity")
        return ToolCall(id, name, data.decode())
    except (TypeError, ValueError, RecursionError) as error:
        return ToolCall(id, name, fault=f"The arguments have no form in JSON: {error}")


def decoded(json: str) -> dict[str, Any]:
    """Return the arguments as data. Raises `Invalid`."""
    if len(json) > MAX_ARGUMENTS:
        raise Invalid(f"they are over the limit of {MAX_ARGUMENTS >> 20} MiB.")
    try:
        arguments = msgspec.json.decode(json)
        deep = too_deep(json, arguments)
    except RecursionError:
        deep = True
    except ValueError as error:
        raise Invalid(f"they are not valid JSON ({error}).") from None
    if deep:
        raise Invalid(f"they are nested more than {MAX_DEPTH} deep.")
    if not isinstance(arguments, dict):
        raise Invalid("they must be a JSON object.")
    return arguments


def converted(tool: Tool, json: str, arguments: dict[str, Any]) -> str:
    """Return the arguments as they were meant, which is all that policies, cards and the log then see."""
    try:
        if (meant := tool.input.convert(arguments)) is not arguments:
            decoded(text := msgspec.json.encode(meant).decode())  # The limits hold for these too.
            return text
    except Exception:
        pass  # The pipeline says what is wrong with the arguments as they were sent.
    return json
