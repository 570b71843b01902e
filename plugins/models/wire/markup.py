"""Finds tool calls that a server left in a reply's text, in the markup that the model was trained on."""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from snaffle.services.content import ToolCall
from snaffle.services.log import ToolSchema
from snaffle.support.nesting import too_deep

_BAR = "\uff5c"
"""The full-width bar in DeepSeek's special tokens."""
OPENERS = (
    "<tool_call>",
    "<tool_calls>",
    '<tools>\n{"name"',  # Small models mistake the tag around the offered tools for the one around a call.
    "<function=",
    "<function_calls>",
    "<invoke name=",
    "<minimax:tool_call>",
    f"<{_BAR}DSML{_BAR}",
    f"<{_BAR}{_BAR}DSML{_BAR}",
    "<|DSML|",
    f"<{_BAR}tool\u2581call",
    "<|tool_call",
    "<|python_tag|>",
    "[TOOL_CALLS]",
)
"""How calls start. Only some of these forms can be read, and the model is asked again after the others."""

_OPENER = "|".join(map(re.escape, OPENERS))
_DSML = rf"(?:[{_BAR}|]{{1,2}}DSML[{_BAR}|]{{1,2}} ?)?"
_WRAPPER = rf"\s*</?(?:{_DSML}(?:tool_|function_)?calls|(?:minimax:)?tool_call|tools)>"
_FUNCTION = rf'\s*<(?:function=([\w.-]+)|{_DSML}invoke name="([\w.-]+)")>'
_PARAMETER = (
    rf'(?s)\s*<(?:parameter=([^<>\n]+)|{_DSML}parameter name="([^"\n]+)"(?: string="(true|false)")?)>'
    rf"(.*?)</{_DSML}parameter>"
)
_FUNCTION_END = rf"\s*</(?:function|{_DSML}invoke)>"
_QUOTATION = r"(?ms)^ {0,3}(`{3,}+|~{3,}+).*?(?:^ {0,3}\1|\Z)|^(?: {4}|\t| {0,3}>)[^\n]*|`[^`\n]+`"
_BARE_CALL = r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:'


def unquoted(text: str) -> str:
    """Blank out Markdown's code and quotations, leaving all else in its place."""
    return re.sub(_QUOTATION, lambda found: "_" * len(found[0]), text)


def starts_with_call(text: str) -> bool:
    """Say whether the first thing in the text is a call's markup."""
    return re.match(rf"(?:\s*\n)? {{0,3}}(?:{_OPENER})", text) is not None


def holds_call(text: str, tools: Sequence[ToolSchema]) -> bool:
    """Say whether unquoted markup for one of these tools starts a line or ends the text."""
    if not any(opener in text for opener in OPENERS):
        return False
    bare = unquoted(text)
    found = re.search(rf"(?m)^ {{0,3}}(?:{_OPENER})", bare)
    if not found and bare.rstrip().endswith((">", "}", "}]")):
        found = re.search(_OPENER, bare)
    return found is not None and any(tool.name in text[found.start() :] for tool in tools)


def spelled_out(text: str) -> set[str]:
    """Return the names of the calls that the text shows as plain JSON, if it has no markup at all."""
    if '"name"' not in text or any(opener in text for opener in OPENERS):
        return set()
    return set(re.findall(_BARE_CALL, text))


def read_calls(text: str, tools: Sequence[ToolSchema]) -> list[tuple[ToolCall, str]]:
    """Return each call with its markup, or none unless the text is whole calls and nothing else."""
    calls, position, end = [], 0, len(text.rstrip())
    try:
        while position < end:
            if wrapper := re.compile(_WRAPPER).match(text, position):
                position = wrapper.end()
                continue
            start = position
            name, arguments, position = _xml_call(text, start, tools) or _json_call(text, start)
            encoded = msgspec.json.encode(arguments).decode()
            if not isinstance(name, str) or not isinstance(arguments, dict) or too_deep(encoded, arguments):
                return []
            calls.append((ToolCall("", name, encoded), text[start:position]))
    except (ValueError, RecursionError):
        return []
    return calls


def _json_call(text: str, position: int) -> tuple[object, object, int]:
    if not (opening := re.compile(r"\s*\{").match(text, position)):
        raise ValueError("not a call")
    call, position = json.JSONDecoder(strict=False).raw_decode(text, opening.end() - 1)
    if call.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("the arguments are out of place")
    arguments = call.get("arguments", call.get("parameters", {}))
    return call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments, position


def _xml_call(text: str, position: int, tools: Sequence[ToolSchema]) -> tuple[object, object, int] | None:
    if not (function := re.compile(_FUNCTION).match(text, position)):
        return None
    name, position, arguments = function[1] or function[2], function.end(), {}
    properties = next((tool.parameters.get("properties") for tool in tools if tool.name == name), None) or {}
    while parameter := re.compile(_PARAMETER).match(text, position):
        key, is_string, value = parameter[1] or parameter[2], parameter[3], parameter[4]
        if key in arguments or re.search(rf"<{_DSML}parameter[= ]", value):
            raise ValueError("a parameter is repeated or was never closed")
        if parameter[1]:  # This form puts the value on lines of its own.
            value = value.removeprefix("\n").removesuffix("\n")
        stays_text = is_string == "true" if is_string else _takes_text(properties.get(key))
        arguments[key], position = value if stays_text else _value(value), parameter.end()
    if not (closing := re.compile(_FUNCTION_END).match(text, position)):
        raise ValueError("the call was never closed")
    return name, arguments, closing.end()


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    options = [schema.get("type"), *map(_takes_text, schema.get("anyOf") or schema.get("oneOf") or ())]
    listed = any(isinstance(choice, str) for choice in schema.get("enum") or ())
    return listed or any(option is True or "string" in str(option) for option in options)


def _value(text: str) -> object:
    try:
        return msgspec.json.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
