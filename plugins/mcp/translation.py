"""Turns a server's names, schemas and results into ones that every provider takes."""

import base64
import hashlib
import json
import re
from typing import Any

import msgspec
from mcp import types

from snaffle.services.content import Content, Image, Text, image_type, text_of
from snaffle.services.tools import ToolError


def prefix(server: str) -> str:
    """The server's part has no `__` and does not end in `_`, so no two servers' names can meet."""
    return f"mcp__{_fit(server, '_'.join(re.findall('[A-Za-z0-9-]+', server)), 28)}__"


def name(server: str, tool: str) -> str:
    """Depends on nothing else, so a permission rule means the same whatever else is loaded."""
    start = prefix(server)
    return start + _fit(tool, re.sub("[^A-Za-z0-9_-]+", "_", tool), 64 - len(start))


def _fit(original: str, legal: str, room: int) -> str:
    if legal == original and 0 < len(legal) <= room:
        return legal
    return f"{legal[: room - 9]}-{hashlib.sha256(original.encode(errors='replace')).hexdigest()[:8]}"


def without_formats(schema: Any) -> Any:
    """Return an output schema that has no opinion on how text is formatted.

    Older drafts make `format` a rule, and a call that has run must not fail for a time with no offset.
    """
    if isinstance(schema, list):
        return [*map(without_formats, schema)]
    if not isinstance(schema, dict):
        return schema
    return {
        key: each if key in ("const", "enum") else without_formats(each)
        for key, each in schema.items()
        if not (key in ("format", "contentEncoding", "contentMediaType") and isinstance(each, str))
    }


class _Structured(dict[str, Any]):
    """A result's structured content, which is the call's value, with what the model reads of it."""

    blocks: list[Content]


def value(result: types.CallToolResult) -> object:
    """Return the structured content, or else the blocks. Raises `ToolError` for an error."""
    blocks: list[Content] = []
    for block in map(content, result.content):
        after_text = isinstance(block, Text) and blocks and isinstance(blocks[-1], Text)
        blocks += [Text("\n"), block] if after_text else [block]
    structured = result.structured_content
    if structured is not None and all(block == Text("") for block in blocks):
        blocks = [Text(_as_text(structured))]
    if result.is_error:
        raise ToolError(text_of(blocks) or "The server says that the call failed, and not why.")
    blocks = [block for block in blocks if block != Text("")] or [Text("(no output)")]
    if not isinstance(structured, dict):
        return blocks
    (both := _Structured(structured)).blocks = blocks
    return both


def render(_: object, value: Any) -> Any:
    """The value may be one that a policy has put in its place."""
    if isinstance(value, _Structured):
        return value.blocks
    is_content = isinstance(value, list) and value and all(isinstance(item, Content) for item in value)
    return value if is_content or isinstance(value, str | Content) else _as_text(value)


def _as_text(data: Any) -> str:
    """Unlike msgspec, `json` does not write null for NaN."""
    return json.dumps(msgspec.to_builtins(data), ensure_ascii=False, separators=(",", ":"))


def content(block: types.ContentBlock) -> Content:
    """Return a block of a result or a prompt as the model gets it."""
    match block:
        case types.TextContent(text=text):
            return Text(text)
        case types.ImageContent() | types.AudioContent():
            return _binary(block.mime_type, block.data)
        case types.ResourceLink():
            return Text(f"[{block.name}: {block.uri}] {block.description or ''}".strip())
        case types.EmbeddedResource(resource=resource):
            if isinstance(resource, types.TextResourceContents):
                return Text(f"[{resource.uri}]\n{resource.text}")
            return _binary(resource.mime_type or "application/octet-stream", resource.blob)


def _binary(media_type: str, encoded: str) -> Content:
    """An image that a provider refuses would stay in the history, and fail every later request."""
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        return Text(f"[{media_type} is left out: it is not valid base64.]")
    if actual := image_type(data):
        return Image(actual, data)
    return Text(
        f"[{len(data):,} bytes of {media_type} are left out: only PNG, JPEG, GIF and WebP are shown.]"
    )
