"""Translates what an editor sends: prompts, and its MCP servers."""

import base64
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema

from snaffle.kernel import SnaffleError
from snaffle.services.content import Content, Text, attachment, well_formed


def read_prompt(blocks: Sequence[object]) -> list[Content]:
    """Return a prompt's blocks as content. Raises `SnaffleError` for one that no model takes."""
    return [_content(block) for block in blocks]


def _content(block: object) -> Content:
    match block:
        case schema.TextContentBlock(text=text):
            return Text(well_formed(text))
        case schema.ImageContentBlock(data=data):
            return attachment(base64.b64decode(data))
        case schema.ResourceContentBlock(uri=uri):
            return Text(well_formed(f" {_place(uri)} "))
        case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents(uri=uri, text=text)):
            return Text(
                well_formed(f"\n\nThe user attached {_place(uri)}:\n<attached>\n{text}\n</attached>\n")
            )
        case schema.EmbeddedResourceContentBlock(resource=schema.BlobResourceContents(uri=uri, blob=blob)):
            return attachment(base64.b64decode(blob), _place(uri).rpartition("/")[2])
    raise SnaffleError("A prompt may hold text, images, PDFs and links to files, but no audio.")


def _place(uri: str) -> str:
    """The file tools take paths. A fragment says which lines were selected."""
    parts = urlsplit(uri)
    return f"{unquote(parts.path)}#{parts.fragment}".removesuffix("#") if parts.scheme == "file" else uri


def mcp_rows(servers: Sequence[object]) -> list[dict[str, Any]]:
    """Return the overrides that connect a harness to the editor's MCP servers."""
    entries: dict[str, object] = {}
    for server in servers:
        match server:
            case schema.McpServerStdio(name=name, command=command, args=args):
                env = {variable.name: variable.value for variable in server.env}
                entries[name] = {"command": command, "args": args, "env": env}
            case schema.HttpMcpServer() | schema.SseMcpServer():
                headers = {header.name: header.value for header in server.headers}
                entries[server.name] = {"type": server.type, "url": server.url, "headers": headers}
            case _:
                raise SnaffleError("An MCP server must be reached by stdio, HTTP or SSE.")
    row = {"id": "editor-mcp", "name": "snaffle.plugins.mcp", "config": {"mcpServers": entries}}
    return [{"insert": [row]}] if entries else []
