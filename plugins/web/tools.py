"""The Tools view: try any tool from a form that is made from its schema."""

from typing import Any

import attrs
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from snaffle.kernel import SnaffleError
from snaffle.plugins.web.approvals import from_browser
from snaffle.plugins.web.markup import compact, pretty
from snaffle.plugins.web.messages import json, number, read, while_connected
from snaffle.plugins.web.site import Routes, Site
from snaffle.services.host import Host
from snaffle.services.log import ToolSchema
from snaffle.services.tools import Tools


@attrs.frozen
class Field:
    """One argument's control in a tool's form."""

    name: str
    kind: str
    """`string` is taken as typed. Any other is read as JSON."""
    required: bool
    description: str
    default: str
    choices: tuple[tuple[str, str], ...]
    """Each as JSON and as it is shown."""


def fields_of(schema: dict[str, Any]) -> list[Field]:
    """Return a control for each property of a tool's parameters."""
    schema = _plainest(schema, schema)
    required = schema.get("required", ())
    return [
        _field(name, _plainest(given, schema), name in required)
        for name, given in schema.get("properties", {}).items()
    ]


def _plainest(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Look through `X | None` and a local `$ref`, so that more fields get a control of their own."""
    if not isinstance(schema, dict):
        return {}
    some = [way for way in schema.get("anyOf", ()) if way != {"type": "null"}]
    found = schema | some[0] if len(some) == 1 and isinstance(some[0], dict) else schema
    target = root.get("$defs", {}).get(str(found.get("$ref")).removeprefix("#/$defs/"))
    return target | found if isinstance(target, dict) else found


def _field(name: str, schema: dict[str, Any], required: bool) -> Field:
    kinds = schema.get("type", "JSON")
    kind = " or ".join(kind for kind in kinds if kind != "null") if isinstance(kinds, list) else kinds
    values = schema.get("enum", [True, False] if kind == "boolean" else [])
    choices = tuple((compact(value), _shown(value)) for value in values)
    default = "" if schema.get("default") is None else _shown(schema["default"])
    kind = "choice" if "enum" in schema else kind
    return Field(name, kind, required, schema.get("description", ""), default, choices)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else compact(value)


def _arguments(schema: dict[str, Any], typed: dict[str, str]) -> Any:
    """A blank field is left out, unless it is a string that the tool requires."""
    fields = fields_of(schema)
    if not fields:
        return _decoded("The arguments", typed.get("json", "").strip() or "{}", dict[str, Any])
    arguments = {}
    for index, field in enumerate(fields):
        text = typed.get(str(index), "")
        if field.kind == "string" and (text or field.required):
            arguments[field.name] = text
        elif text.strip():
            arguments[field.name] = _decoded(field.name, text, Any)
    return arguments


def _typed(fields: list[Field], arguments: dict[str, Any]) -> dict[str, str]:
    """The reverse of `_arguments`."""
    if not fields:
        return {"json": pretty(arguments) if arguments else ""}
    return {
        str(index): _shown(value) if field.kind == "string" else compact(value)
        for index, field in enumerate(fields)
        if (value := arguments.get(field.name)) is not None
    }


def _decoded(name: str, text: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise SnaffleError(f"{name}: {error}.") from None


def _find(site: Site, name: str) -> ToolSchema:
    for schema in site.kernel.get(Tools).schemas():
        if schema.name == name:
            return schema
    raise HTTPException(404, f'There is no tool "{name}".')


async def page(site: Site, request: Request) -> Response:
    """Show the list of tools, and the form of the chosen one."""
    schemas = site.kernel.get(Tools).schemas()
    tool = _find(site, name) if (name := request.path_params.get("name")) else None
    fields = fields_of(tool.parameters) if tool else []
    values: dict[str, Any] = {
        "tools": schemas,
        "tool": tool,
        "fields": fields,
        "workspace": site.kernel.get(Host).workspace,
    }
    return site.page("tools.html", typed=_typed(fields, await _logged_arguments(site, request)), **values)


async def _logged_arguments(site: Site, request: Request) -> dict[str, Any]:
    """`?session=ID&event=SEQ` fills the form in from a call that was made."""
    if not (session := request.query_params.get("session")):
        return {}
    seq = number(request.query_params.get("event"), "The event")
    if not (use := (await site.logs.get(session)).uses.get(seq)):
        raise HTTPException(404, f"Event {seq} of that session is not a tool call.")
    return use.call.arguments


async def run(site: Site, request: Request) -> Response:
    """Call a tool with what its form holds, past all the policies, and return the result as HTML."""
    tool = _find(site, request.path_params["name"])
    arguments = _arguments(tool.parameters, await read(request, dict[str, str]))
    from_browser.set(True)
    async with while_connected(request.receive):
        result = await site.kernel.get(Tools).call(tool.name, arguments)
    return json(
        {"html": site.part("inspector.tool_call", arguments, result, site.raised("", result.call_id))}
    )


ROUTES: Routes = {"GET /tools": page, "GET /tools/{name}": page, "POST /ui/tools/{name}": run}
