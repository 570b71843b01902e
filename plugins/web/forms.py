"""Makes the controls of a tool's form from its schema. `tools.js` reads them back as JSON.

A control shows a value only if it can give the same value back. Any other is shown as JSON.
"""

import re
from typing import Any, Literal

import attrs

from snaffle.plugins.web.markup import compact

ABSENT: Any = object()
"""Stands for the value of an argument that was not given."""
MAX_DEPTH = 4
"""Deeper arguments, as of a type that contains itself, are written as JSON."""
MAX_ITEMS = 50
"""A longer list is written as JSON."""

_CHANGED_BY_A_BROWSER = re.compile("[\r\0]")
_UNKNOWN = {"description": "The tool has no such parameter. Clear it to leave it out."}


@attrs.frozen
class Control:
    """One argument in a tool's form, or one part of an argument."""

    name: str
    kind: Literal["text", "json", "choice", "object", "array"]
    type: str
    """As the label gives it."""
    required: bool
    given: bool
    """It has a value, which is sent even if it is empty."""
    description: str
    default: str
    text: str = ""
    choices: tuple[tuple[str, str], ...] = ()
    """Each as JSON and as it is shown."""
    members: tuple["Control", ...] = ()
    blank: "Control | None" = None
    """What a list adds for a new item."""


def control_of(parameters: dict[str, Any], arguments: Any = ABSENT) -> Control:
    """Return the control for all of a tool's arguments, filled in with `arguments`."""

    def make(name: str, schema: Any, value: Any, required: bool, depth: int) -> Control:
        schema = _plainest(schema, parameters)
        kinds = schema.get("type", "JSON")
        kind = " or ".join(kind for kind in kinds if kind != "null") if isinstance(kinds, list) else kinds
        given = value is not ABSENT
        default = "" if schema.get("default") is None else _shown(schema["default"])
        text = compact(value) if given else ""
        plain = Control(name, "json", kind, required, given, schema.get("description", ""), default, text)

        def holds(wanted: type) -> bool:
            return depth <= MAX_DEPTH and (not given or isinstance(value, wanted))

        if values := schema.get("enum", [True, False] if kind == "boolean" else []):
            choices = {compact(each): _shown(each) for each in values}
            other = {text: f"{text} (not one of the choices)"} if given and text not in choices else {}
            return attrs.evolve(plain, kind="choice", choices=tuple((choices | other).items()))
        if kind == "string" and holds(str) and not (given and _CHANGED_BY_A_BROWSER.search(value)):
            return attrs.evolve(plain, kind="text", text=value if given else "")
        if (properties := schema.get("properties")) and holds(dict):
            found, needed = value if given else {}, schema.get("required", ())
            unknown = _UNKNOWN if schema.get("additionalProperties") is False else {}
            members = [
                make(key, properties.get(key, unknown), found.get(key, ABSENT), key in needed, depth + 1)
                for key in {**properties, **found}
            ]
            return attrs.evolve(plain, kind="object", members=tuple(members))
        if (item := schema.get("items")) and holds(list) and not (given and len(value) > MAX_ITEMS):
            members = [make("item", item, each, True, depth + 1) for each in (value if given else ())]
            blank = make("item", item, ABSENT, True, depth + 1)
            return attrs.evolve(plain, kind="array", members=tuple(members), blank=blank)
        return (
            plain if kind in ("JSON", "integer", "number") else attrs.evolve(plain, type=f"{kind}, as JSON")
        )

    return make("Arguments", parameters, arguments, True, 0)


def unreadable(text: str) -> Control:
    """Return the control for arguments that are not yet a JSON object, as they were typed."""
    return Control("Arguments", "json", "JSON", True, True, "", "", text)


def _plainest(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Look through `X | None` and a local `$ref`, so that more fields get a control of their own."""
    if not isinstance(schema, dict):
        return {}
    some = [way for way in schema.get("anyOf", ()) if way != {"type": "null"}]
    found = schema | some[0] if len(some) == 1 and isinstance(some[0], dict) else schema
    target = root.get("$defs", {}).get(str(found.get("$ref")).removeprefix("#/$defs/"))
    return target | found if isinstance(target, dict) else found


def _shown(value: object) -> str:
    return value if isinstance(value, str) else compact(value)
