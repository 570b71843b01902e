"""Rewrites a JSON Schema into one that servers take, since one bad tool gets the whole request refused.

The result may allow more than the original, which is still what arguments are checked against.
"""

import re
import zlib
from typing import Any
from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_UNIONS = ("anyOf", "oneOf", "allOf")
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_VALUES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_NUMBERS, (int, float)),
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(("description", "title", "format", "pattern", "contentEncoding"), (str,)),
    **dict.fromkeys(("uniqueItems", "deprecated"), (bool,)),
    "examples": (list,),
    "default": tuple(_TYPES),
}
"""The keywords that hold no schema, with the types that their values may have."""
_RULES = ("not", "if", "then", "else", "contains", "patternProperties", "propertyNames", "dependentRequired")
"""Keywords that many servers refuse, which the model is told of in words."""
_PLAIN = ("description", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")
_ANY_VALUE = {"anyOf": [{"type": kind} for kind in ("string", "number", "boolean", "object")]}
_RARE_REGEX = re.compile(r"\(\?[^:]|\\[pPAZz1-9]")
_SAFE_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_PLAIN_KEY = re.compile(r"(?!(anyOf|required|additionalProperties)$)[a-zA-Z_][a-zA-Z0-9_]{0,63}")
_DEEPEST = 24
_MOST_NODES = 2500
"""In a plain or a strict schema, where references are written out and so can multiply."""


class Rewrite:
    """One tool's schema, rewritten as `schema`. `aliases` has the key that stands for each renamed one.

    `safe_keys` renames the properties that Claude refuses. `plain` also leaves only the few keywords
    that Gemini and Moonshot take, with no references.
    """

    def __init__(self, original: Schema, *, safe_keys: bool = False, plain: bool = False) -> None:
        self.aliases: dict[str, str] = {}
        self._original, self._plain = original, plain
        self._key = _PLAIN_KEY if plain else _SAFE_KEY if safe_keys else None
        self._names: dict[str, str] = {}
        self._pending: list[str] = []
        self._most_choices, self._room = (500, _MOST_NODES) if plain else (50_000, 50_000)
        root = self._as_object(original, ())
        self._room = max(self._room, _MOST_NODES)
        self.schema = self._node(root, ("#",))
        definitions = {}
        for reference in self._pending:  # It grows as the definitions are read.
            definitions[self._names[reference]] = self._node(self._follow(reference), ())
        if definitions:
            self.schema["$defs"] = definitions

    def _as_object(self, node: object, path: tuple[str, ...]) -> Schema:
        """Merge a top-level union or reference into one object, as no server takes anything else there."""
        self._room -= 1
        if not isinstance(node, dict) or len(path) > _DEEPEST or self._room < 0:
            node = {}
        merged = {k: v for k, v in node.items() if k not in (*_UNIONS, "$ref", "enum", "const", "nullable")}
        properties, required = dict(_dict(node.get("properties"))), _texts(node.get("required"))
        groups = [(word, _list(node.get(word)), "") for word in _UNIONS]
        if isinstance(reference := node.get("$ref"), str) and reference not in path:
            groups.append(("allOf", [self._follow(reference)], reference))
        for word, branches, step in groups:
            parts = [self._as_object(branch, (*path, step)) for branch in branches]
            needed = [part.get("required", []) for part in parts]
            for part, names in zip(parts, needed, strict=True):
                required += [n for n in names if word == "allOf" or all(n in each for each in needed)]
                for name, child in part["properties"].items():
                    if properties.setdefault(name, child) != child and word != "allOf":
                        properties[name] = _either(properties[name], child)
        merged |= {"type": "object", "properties": properties}
        return merged | ({"required": required} if required else {})

    def _node(self, node: object, path: tuple[str, ...]) -> Schema:
        """Rewrite one subschema. `path` has an entry for each level: the reference followed, if any."""
        self._room -= 1
        if not isinstance(node, dict) or len(path) > _DEEPEST or self._room < 0:
            return _ANY_VALUE if self._plain else {}
        if len(parts := _list(node.get("allOf"))) == 1:
            rest = {word: value for word, value in node.items() if word != "allOf"}
            return self._node(_dict(parts[0]) | rest, (*path, ""))
        if self._plain and parts:
            objects = self._as_object(node, path)
            return self._node(objects if objects["properties"] else _dict(parts[0]), (*path, ""))
        if self._plain and isinstance(reference := node.get("$ref"), str):
            target = _dict(self._follow(reference))
            if reference in path:
                target = {"type": target.get("type"), "description": "Shaped like the one that holds it."}
            rest = {word: value for word, value in node.items() if word != "$ref"}
            return self._node(target | rest, (*path, reference))
        out = self._choices(node) | self._children(node, (*path, "")) | self._values(node)
        if node.get("nullable") is True and isinstance(out.get("type"), str) and "enum" not in out:
            out["type"] = list(dict.fromkeys([out["type"], "null"]))
        out = {word: out[word] for word in (*node, *out) if word in out}  # The author's order.
        if self._plain and not out.keys() & {"type", "anyOf"}:  # These servers want a type everywhere.
            return out | _ANY_VALUE
        return _one_type_each(out) if self._plain else out

    def _choices(self, node: Schema) -> Schema:
        """Return the node's type and enum. Some servers refuse an enum with no type, or of mixed types."""
        stated = [kind.lower() for kind in _texts(node.get("type"))]
        kinds = list(dict.fromkeys(kind for kind in stated if kind in _TYPES.values()))
        values = [node["const"]] if "const" in node else _list(node.get("enum"))
        if not values:
            kinds = kinds or [k for w, k in (("properties", "object"), ("items", "array")) if w in node][:1]
            return {"type": kinds[0] if len(kinds) == 1 else kinds} if kinds else {}
        groups: dict[str, list[object]] = {}
        for value in values:
            kind = _TYPES.get(type(value), "string")
            groups.setdefault("number" if kind == "integer" and "number" in kinds else kind, []).append(value)
        branches: list[Schema] = [
            {"type": kind, "enum": group} if self._lists(kind, values) else {"type": kind}
            for kind, group in groups.items()
        ]
        branches = [
            branch | {"items": self._node({}, ())} if branch["type"] == "array" else branch
            for branch in branches
        ]
        return branches[0] if len(branches) == 1 else {"anyOf": branches}

    def _lists(self, kind: str, values: list[object]) -> bool:
        """Say whether values of this type may be listed as an enum."""
        allowed = ("string",) if self._plain else ("string", "integer", "number", "boolean")
        return kind in allowed and len(values) <= self._most_choices

    def _children(self, node: Schema, path: tuple[str, ...]) -> Schema:
        out: Schema = {}
        if isinstance(reference := node.get("$ref"), str) and isinstance(self._follow(reference), dict):
            out["$ref"] = f"#/$defs/{self._define(reference)}"
        for word in _UNIONS:
            if branches := _list(node.get(word))[: self._most_choices]:
                out["allOf" if word == "allOf" else "anyOf"] = [self._node(each, path) for each in branches]
        if isinstance(properties := node.get("properties"), dict):
            out["properties"] = {}
            for name, child in properties.items():
                key, child = self._alias(name), self._node(child, path)
                out["properties"][key] = child if key == name else _noted(child, {"name": name})
            names = [self._alias(name) for name in _texts(node.get("required")) if name in properties]
            if names or node.get("required") == []:
                out["required"] = list(dict.fromkeys(names))
        more = node.get("additionalProperties")
        if isinstance(more, bool | dict) and not self._plain and "patternProperties" not in node:
            out["additionalProperties"] = more if isinstance(more, bool) else self._node(more, path)
        if "items" in node or "array" in map(str.lower, _texts(node.get("type"))):
            items = node.get("items")
            places = [*_list(node.get("prefixItems")), *(items if isinstance(items, list) else [items])]
            kinds = [self._node(each, path) for each in places if isinstance(each, dict)]
            kinds = list({msgspec.json.encode(kind): kind for kind in kinds}.values())
            out["items"] = {"anyOf": kinds} if len(kinds) > 1 else kinds[0] if kinds else self._node({}, path)
        return out

    def _values(self, node: Schema) -> Schema:
        """Return the keywords that hold no schema. Those that cannot be sent go into the description."""
        out, notes = {}, {word: node[word] for word in _RULES if word in node}
        for word, value in node.items():
            if type(value) not in _VALUES.get(word, ()) or (word in _COUNTS and value < 0):
                continue
            if (self._plain and word not in _PLAIN) or (word == "pattern" and _RARE_REGEX.search(value)):
                notes |= {} if word == "title" else {word: value}
            else:
                out[word] = value
        if places := _list(node.get("prefixItems")) or _list(node.get("items")):
            notes["items in order"] = [_dict(place).get("type", "any") for place in places]
        values = [node["const"]] if "const" in node else _list(node.get("enum"))
        if not all(each is None or self._lists(_TYPES.get(type(each), ""), values) for each in values):
            notes["one of"] = values
        return _noted(out, notes)

    def _follow(self, reference: str) -> object:
        """Return what a reference within the schema points to, or None."""
        start, *steps = reference.split("/")
        found: object = self._original if start == "#" else None
        for step in steps:
            children = {str(n): each for n, each in enumerate(_list(found))} or _dict(found)
            found = children.get(unquote(step).replace("~1", "/").replace("~0", "~"))
        return found

    def _define(self, reference: str) -> str:
        if reference not in self._names:
            name = reference.removeprefix("#/$defs/")
            self._names[reference] = name if _SAFE_KEY.fullmatch(name) else _stand_in(reference)
            self._pending.append(reference)
        return self._names[reference]

    def _alias(self, name: str) -> str:
        if self._key is None or self._key.fullmatch(name):
            return name
        return self.aliases.setdefault(name, _stand_in(name))


class _Unfit(Exception):
    """The schema allows something that a strict one cannot."""


def strict(original: Schema) -> Schema | None:
    """Return the schema as structured output takes it, or None if that would rule out a kind of answer.

    Every property becomes required, no others are allowed, and constraints are only described.
    """
    unions = 0

    def close(node: Schema, depth: int) -> Schema:
        nonlocal unions
        if name := node.get("$ref", "").removeprefix("#/$defs/"):
            node = schema["$defs"][name] | {word: value for word, value in node.items() if word != "$ref"}
        kinds = _texts(node.get("type"))
        unions += "anyOf" in node or len(kinds) > 1
        if depth > 9 or unions > 16 or next(budget, None) is None or node.keys() & {"allOf", "$ref"}:
            raise _Unfit  # These are Anthropic's and OpenAI's limits. Recursion meets them too.
        if len(node.get("enum", ())) > 250:
            raise _Unfit
        out: Schema = {word: node[word] for word in ("type", "enum", "description") if word in node}
        if "anyOf" in node and "properties" not in node:
            out["anyOf"] = [close(branch, depth + 1) for branch in node["anyOf"]]
        elif "anyOf" in node or not kinds:
            raise _Unfit
        elif "object" in kinds:
            properties, more = node.get("properties", {}), node.get("additionalProperties")
            if more not in (None, False) or (more is None and not properties):
                raise _Unfit
            if any(n not in node.get("required", ()) and "default" not in properties[n] for n in properties):
                raise _Unfit
            out["properties"] = {name: close(child, depth + 1) for name, child in properties.items()}
            out |= {"required": list(properties), "additionalProperties": False}
        if "items" in node:
            out["items"] = close(node["items"], depth + 1)
        return _noted(out, {w: node[w] for w in node if w in _VALUES and w not in ("description", "title")})

    if original.get("type") != "object" or original.keys() & set(_UNIONS):
        return None
    schema, budget = Rewrite(original).schema, iter(range(_MOST_NODES))
    try:
        return close(schema, 0)
    except _Unfit:
        return None


def _one_type_each(node: Schema) -> Schema:
    """Turn a list of types into a union, and move a type beside a union into its branches."""
    kinds = _texts(node.get("type"))
    if not kinds or (len(kinds) == 1 and "anyOf" not in node):
        return node
    about = {"description": node["description"]} if "description" in node else {}
    rest = {word: value for word, value in node.items() if word not in ("anyOf", "description")}
    if len(kinds) == 1:
        typed = all("type" in branch for branch in node["anyOf"]) and "properties" not in node
        return about | ({"anyOf": node["anyOf"]} if typed else rest)
    fitting = {"object": ("properties", "required"), "array": ("items", "minItems", "maxItems")}
    fitting |= {"string": ("minLength", "maxLength"), "number": _NUMBERS, "integer": _NUMBERS}
    branches = [{"type": k, **{w: rest[w] for w in fitting.get(k, ()) if w in rest}} for k in kinds]
    return about | {"anyOf": branches}


def _either(first: object, second: object) -> Schema:
    return {"anyOf": [*(_list(_dict(first).get("anyOf")) or [first]), second]}


def _noted(node: Schema, notes: Schema) -> Schema:
    if not notes:
        return node
    words = "; ".join(f"{word}: {msgspec.json.encode(value).decode()}" for word, value in notes.items())
    return node | {"description": f"{node.get('description', '')} ({words[:2000]})".strip()}


def _stand_in(name: str) -> str:
    """Make a name that depends on the original alone, so that it is the same in every request."""
    stem = "_".join(re.findall(r"[a-zA-Z0-9]+", name))[:50].lstrip("0123456789") or "key"
    return f"{stem}_{zlib.crc32(name.encode(errors='replace')):08x}"


def _dict(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _texts(value: object) -> list[str]:
    return [value] if isinstance(value, str) else [each for each in _list(value) if isinstance(each, str)]
