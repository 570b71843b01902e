"""Reads what a model plainly meant where it sent the wrong kind of JSON, such as `"2"` for a number.

A value is changed only if the schema cannot take it as it is, and only if nothing is lost. Whatever else is
wrong is left as it was sent, for the check that follows to refuse.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]

MAX_FORMS = 256
"""How many forms one value may take before it is left as it is. `allOf` multiplies them."""

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Converter(msgspec.Struct, frozen=True):
    """Converts plain data towards one JSON Schema. What needs no change comes back as the same object.

    Converter({"type": "array", "items": {"type": "integer"}})('[1, "2"]')  # [1, 2]
    """

    _root: Schema
    _known: dict[int, list[Schema]] = {}
    """The forms of each part of the schema, by that part's `id`."""

    def __call__(self, value: Any) -> Any:
        return self._convert(value, self._forms(self._root))

    def _convert(self, value: Any, forms: list[Schema]) -> Any:
        if not (fitting := _fitting(forms, value)):
            meant = _meant(value)
            meant = meant if _fitting(forms, meant) else whole(meant)
            if not (fitting := _fitting(forms, meant)):
                return value
            value = meant
        if not isinstance(value, dict | list) or {} in fitting:
            return value
        return self._record(value, fitting) if isinstance(value, dict) else self._list(value, fitting)

    def _list(self, items: list[Any], forms: list[Schema]) -> list[Any]:
        fixed = max(len(_leading(form)) for form in forms)
        places = [
            [each for form in forms for each in self._forms(_item(form, at))] for at in range(fixed + 1)
        ]
        if not fixed and self._all_fit(items, places[0]):
            return items
        converted = [self._convert(item, places[min(at, fixed)]) for at, item in enumerate(items)]
        return items if all(new is old for new, old in zip(converted, items, strict=True)) else converted

    def _all_fit(self, values: list[Any], forms: list[Schema]) -> bool:
        """Say quickly that values need no change, by looking at records in columns. False proves nothing."""
        kinds = set(map(type, values))
        if any("enum" in form or "const" in form for form in forms):
            distinct = () if kinds & {dict, list} else set(zip(map(type, values), values, strict=True))
            return bool(distinct) and all(_fitting(forms, value) for _, value in distinct)
        for kind in kinds:
            if not (fitting := _fitting(forms, kind())):
                return False
            if kind not in (dict, list) or {} in fitting:
                continue
            if len(fitting) > 1 or _leading(form := fitting[0]):
                return False
            columns: defaultdict[str | None, list[Any]] = defaultdict(list)
            for value in (each for each in values if type(each) is kind):
                if isinstance(value, list):
                    columns[None] += value
                else:
                    for key, item in value.items():
                        columns[key].append(item)
            for key, column in columns.items():
                if not self._all_fit(
                    column, self._forms(_item(form, 0) if key is None else _property(form, key))
                ):
                    return False
        return True

    def _record(self, record: dict[str, Any], forms: list[Schema]) -> dict[str, Any]:
        if len(forms) > 1:
            forms = [form for form in forms if self._may_be(record, form)] or forms
        converted, changed = {}, False
        for key, item in record.items():
            allowed = [each for form in forms for each in self._forms(_property(form, key))]
            if item is None and not _fitting(allowed, None) and _optional(forms, key):
                changed = True
            else:
                converted[key] = self._convert(item, allowed)
                changed |= converted[key] is not item
        return converted if changed else record

    def _may_be(self, record: dict[str, Any], form: Schema) -> bool:
        """Say whether a record has the keys and the tag of this member of a union."""
        for key, item in record.items():
            allowed = self._forms(_property(form, key))
            is_tag = all("const" in each or "enum" in each for each in allowed)
            if is_tag and item is not None and not _fitting(allowed, item):
                return False
        return all(key in record for key in _required(form))

    def _forms(self, schema: Any) -> list[Schema]:
        """Return the alternatives that a schema allows, with no references or unions at their top."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        if id(schema) not in self._known:
            self._known[id(schema)] = [{}]  # What a reference back to this very schema stands for.
            forms = [schema]
            for choices in self._conditions(schema):
                forms = [self._both(form, choice) for form in forms for choice in choices]
                if len(forms) > MAX_FORMS:
                    return [{}]
            self._known[id(schema)] = forms
        return self._known[id(schema)]

    def _conditions(self, schema: Schema) -> Iterator[list[Schema]]:
        """Yield lists of forms. A value must have one form from each."""
        if isinstance(reference := schema.get("$ref"), str):
            yield self._forms(self._follow(reference))
        yield from map(self._forms, schema.get("allOf", ()))
        for union in ("anyOf", "oneOf"):
            if union in schema:
                yield [form for member in schema[union] for form in self._forms(member)]

    def _follow(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        found: Any = self._root if start == "#" else True
        for step in steps:
            found = dict(enumerate(found)) if isinstance(found, list) else found
            named = {str(key): each for key, each in found.items()} if isinstance(found, dict) else {}
            found = named.get(step.replace("~1", "/").replace("~0", "~"), True)
        return found

    def _both(self, first: Schema, second: Schema) -> Schema:
        """Merge two forms. It may allow more than both do, which only means that less is converted."""
        both = first | second
        if "properties" in first and "properties" in second:
            stated = {key: each for key, each in first["properties"].items() if _states_type(each)}
            vague = {key for key, each in second["properties"].items() if not _states_type(each)}
            both["properties"] = first["properties"] | second["properties"]
            both["properties"] |= {key: stated[key] for key in vague & stated.keys()}
        return both | {"required": [*_required(first), *_required(second)]}


def _states_type(schema: Any) -> bool:
    keywords = ("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")
    return isinstance(schema, dict) and any(keyword in schema for keyword in keywords)


def _fitting(forms: list[Schema], value: Any) -> list[Schema]:
    return [form for form in forms if _takes(form, value)]


def _takes(form: Schema, value: Any) -> bool:
    """Say whether a form allows this kind of value. Its limits and its parts are not looked at."""
    if (choices := [form["const"]] if "const" in form else form.get("enum")) is not None:
        return any(each == value and isinstance(each, bool) == isinstance(value, bool) for each in choices)
    if (types := form.get("type")) is None:
        return True
    kind, types = _TYPES[type(value)], [types] if isinstance(types, str) else types
    return kind in types or (kind == "integer" and "number" in types)


def _meant(value: Any) -> Any:
    """Return the value that a string spells in JSON, or else the value itself."""
    if not isinstance(value, str):
        return value
    try:
        spelled = _EXACT.decode(value.lower() if value in ("True", "False") else value)
    except (ValueError, ArithmeticError, RecursionError):
        return value
    return value if isinstance(spelled, str) else spelled


def _exact(text: str) -> float:
    if not math.isfinite(number := float(text)) or Decimal(repr(number)) != Decimal(text):
        raise ValueError("A float cannot hold all of its digits.")
    return number


_EXACT = msgspec.json.Decoder(float_hook=_exact)


def whole(value: Any) -> Any:
    """Return 2 for 2.0, which to JSON Schema, and so to a model, is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _required(form: Schema) -> list[str]:
    return required if isinstance(required := form.get("required"), list) else []


def _optional(forms: list[Schema], key: str) -> bool:
    declared = any(key in form.get("properties", ()) for form in forms)
    return declared and not any(key in _required(form) for form in forms)


def _property(form: Schema, key: str) -> Any:
    if key in (properties := form.get("properties", {})):
        return properties[key]
    for pattern, schema in form.get("patternProperties", {}).items():
        # A server's pattern could take any time to match, so only a plain prefix is read.
        if not (plain := re.fullmatch(r"\^([\w-]*)(?:\.\*\$?)?", pattern)):
            return True
        if key.startswith(plain[1]):
            return schema
    return form.get("additionalProperties", True)


def _leading(form: Schema) -> list[Any]:
    """Return the schemas of a tuple's items. Drafts before 2020 list them under `items`."""
    items = form.get("prefixItems", form.get("items"))
    return items if isinstance(items, list) else []


def _item(form: Schema, at: int) -> Any:
    return leading[at] if at < len(leading := _leading(form)) else form.get("items", True)
