"""Writes tools as the typed Python functions that the model reads."""

import builtins
import keyword
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from snaffle.services.log import ToolSchema

_RESERVED = frozenset([*keyword.kwlist, *dir(builtins), "asyncio"])
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


def python_names(names: Sequence[str]) -> dict[str, str]:
    """Give each tool a distinct name that Python can call. One that has such a name keeps it."""
    kept = {name for name in names if name.isidentifier() and name not in _RESERVED}
    taken, functions = {*kept, *_RESERVED}, {}
    for name in names:
        function = _identifier(name)
        while name not in kept and function in taken:
            function += "_"
        taken.add(function)
        functions[name] = function
    return functions


def signature(function: str, schema: ToolSchema, output: dict[str, Any], *, docs: bool) -> str:
    """Return a tool's `async def`, after the named types that it uses. `docs` adds its descriptions."""
    takes, gives = _Types(schema.parameters, docs), _Types(output, False)
    required, parameters, unnameable = schema.parameters.get("required", ()), [], {}
    for name, part in schema.parameters.get("properties", {}).items():
        if not name.isidentifier() or keyword.iskeyword(name):
            unnameable[name] = part
        elif name in required:
            parameters.append(f"{name}: {takes.hint(part)}")
        else:
            default = repr(part["default"]) if isinstance(part, dict) and "default" in part else "..."
            parameters.append(f"{name}: {takes.hint(part)} = {default}")
    if unnameable:
        parameters.append(f"**{takes.hint({'properties': unnameable, 'required': required})}")
    elif schema.parameters.get("additionalProperties", "properties" not in schema.parameters):
        parameters.append("**kwargs")
    head = f"async def {function}({', '.join(parameters)}) -> {gives.returned(output)}"
    if docs and schema.description:
        head += ":\n" + textwrap.indent(f'"""{schema.description}"""', "    ")
    return "\n".join([*dict.fromkeys([*takes.definitions(), *gives.definitions()]), head])


class _Types:
    """Writes the parts of one JSON Schema as type hints. What it refers to is written once, under a name."""

    def __init__(self, root: dict[str, Any], docs: bool) -> None:
        self._docs = docs
        self._defined = {"#": root} | {
            f"#/{place}/{name}": part
            for place in ("$defs", "definitions")
            for name, part in root.get(place, {}).items()
        }
        self._used: list[str] = []

    def definitions(self) -> list[str]:
        """Return a line for each name that the hints so far have used, and for those that these use."""
        return [f"{_type_name(each)} = {self.hint(self._defined[each])}" for each in self._used]

    def hint(self, schema: Any) -> str:
        """Return the type of a part of the schema."""
        if not isinstance(schema, dict):
            return "Any"
        about = self._docs and schema.get("description")
        return f"Annotated[{self._bare(schema)}, {about!r}]" if about else self._bare(schema)

    def returned(self, schema: dict[str, Any]) -> str:
        """Return the type of a tool's value. Where the tool gives content, the code gets text."""
        parts = schema.get("anyOf", [schema])
        return " | ".join(
            dict.fromkeys("str" if self._is_content(each) else self.hint(each) for each in parts)
        )

    def _is_content(self, schema: Any, in_list: bool = False) -> bool:
        match schema:
            case {"$ref": str(reference)}:
                return _is_block(self._defined.get(reference))
            case {"items": items} if not in_list:
                return self._is_content(items, in_list=True)
            case {"anyOf": list(parts)}:
                return all(self._is_content(each, in_list) for each in parts)
        return _is_block(schema)

    def _bare(self, schema: dict[str, Any]) -> str:
        match schema:
            case {"$ref": str(reference)} if reference in self._defined:
                if reference not in self._used:
                    self._used.append(reference)
                return _type_name(reference)
            case {"const": value}:
                return f"Literal[{value!r}]"
            case {"enum": list(values)}:
                return f"Literal[{', '.join(map(repr, values))}]"
            case {"type": list(kinds)}:
                return " | ".join(self._bare(schema | {"type": kind}) for kind in kinds)
            case {"type": str(kind)} if kind in _TYPES:
                return _TYPES[kind]
            case {"type": "array", "prefixItems": list(parts)}:
                return f"tuple[{', '.join(map(self.hint, parts))}]"
            case {"type": "array"}:
                return f"list[{self.hint(schema.get('items'))}]"
            case {"properties": dict(fields)} if fields:
                required = schema.get("required", ())
                pairs = [
                    f"{name!r}: " + ("{}" if name in required else "NotRequired[{}]").format(self.hint(part))
                    for name, part in fields.items()
                ]
                return f"{{{', '.join(pairs)}}}"
            case {"anyOf": list(parts)} | {"oneOf": list(parts)}:
                return " | ".join(dict.fromkeys(map(self.hint, parts)))
            case {"allOf": list(parts)}:
                return " & ".join(map(self.hint, parts))
            case {"type": "object"}:
                return f"dict[str, {self.hint(schema.get('additionalProperties'))}]"
        return "Any"


def _is_block(schema: Any) -> bool:
    match schema:
        case {"title": "Text" | "Image" | "Document" as title, "properties": {"type": {"enum": [tag]}}}:
            return bool(tag == title.lower())
    return False


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name)


def _type_name(reference: str) -> str:
    return "Root" if reference == "#" else _identifier(reference.rpartition("/")[2])
