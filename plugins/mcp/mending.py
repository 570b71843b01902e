"""Repairs a server's answers before the SDK checks them, as it refuses a whole answer for one bad part."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
from mcp import types

_BLOCK = pydantic.TypeAdapter[types.ContentBlock](types.ContentBlock)
_TRIMMINGS = ("annotations", "icons", "execution", "title", "_meta")
"""What a tool or a block can do without."""


async def mend(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Send a request and return its repaired result. This is a middleware for the SDK's client."""
    result = await send(message)
    match message.method, result:
        case "tools/list", {"tools": list(tools)}:
            result["tools"] = [tool for each in tools if (tool := _tool(each))]
        case "tools/list", {"tools": None}:
            result["tools"] = []
        case "tools/call", dict() if result.get("resultType", "complete") == "complete":
            content = result.get("content") or []
            result["content"] = [*map(_block, content if isinstance(content, list) else [content])]
    if result and isinstance(cursor := result.get("nextCursor"), int):
        result["nextCursor"] = str(cursor) if cursor else None
    return result


def _tool(tool: Any) -> dict[str, Any] | None:
    if not isinstance(tool, dict) or not isinstance(schema := tool.get("inputSchema") or {}, dict):
        return None
    tool["inputSchema"] = {"type": "object"} | {key: each for key, each in schema.items() if each is not None}
    if not isinstance(output := tool.get("outputSchema"), dict) or output.get("type") != "object":
        tool.pop("outputSchema", None)
    return _valid(tool, types.Tool.model_validate)


def _block(block: Any) -> dict[str, Any]:
    """The call has run, so a block that the protocol does not know is still shown, as text."""
    if isinstance(block, dict) and (valid := _valid(block, _BLOCK.validate_python)) and "type" in valid:
        return valid
    return {
        "type": "text",
        "text": block if isinstance(block, str) else json.dumps(block, ensure_ascii=False),
    }


def _valid(part: dict[str, Any], check: Callable[[Any], object]) -> dict[str, Any] | None:
    for form in (part, {key: each for key, each in part.items() if key not in _TRIMMINGS}):
        try:
            check(form)
        except pydantic.ValidationError:
            continue
        return form
    return None
