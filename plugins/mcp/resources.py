"""A server's resources, as two tools that stand beside its own."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, MCPError, types


async def _list(client: Client, arguments: dict[str, Any]) -> types.CallToolResult:
    cursor = arguments.get("cursor") or None
    lines, more = [], None
    if page := await _if_offered(client.list_resources(cursor=cursor)):
        lines, more = [_line(each.uri, each) for each in page.resources], page.next_cursor
    if not cursor and (page := await _if_offered(client.list_resource_templates())):
        lines += [_line(each.uri_template, each) for each in page.resource_templates]
    if more and more != cursor:
        lines.append(f"There are more. Their cursor is: {more}")
    return types.CallToolResult(content=[types.TextContent(text="\n".join(lines))])


async def _read(client: Client, arguments: dict[str, Any]) -> types.CallToolResult:
    result = await client.read_resource(arguments["uri"])
    return types.CallToolResult(content=[types.EmbeddedResource(resource=each) for each in result.contents])


async def _if_offered(page: Awaitable[Any]) -> Any:
    """A server may have only one of the two lists."""
    try:
        return await page
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return None


def _line(uri: str, resource: types.Resource | types.ResourceTemplate) -> str:
    return f"[{resource.name}: {uri}] {resource.description or ''}".strip()


def _tool(name: str, description: str, argument: str, *, required: bool) -> types.Tool:
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return types.Tool(
        name=name,
        description=description,
        input_schema=schema | ({"required": [argument]} if required else {}),
        annotations=types.ToolAnnotations(read_only_hint=True),
    )


RESOURCE_TOOLS: list[
    tuple[types.Tool, Callable[[Client, dict[str, Any]], Awaitable[types.CallToolResult]]]
] = [
    (
        _tool("list_resources", "List this server's resources and URI templates.", "cursor", required=False),
        _list,
    ),
    (_tool("read_resource", "Read one of this server's resources.", "uri", required=True), _read),
]
"""Each tool as a server would list it, with what runs it."""
