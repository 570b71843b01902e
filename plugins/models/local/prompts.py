"""Puts tools, calls and results to a model in its own format, as far as its chat template knows one.

What a template knows is found by trying it. Many have no place for tools, or drop the history's calls.
"""

import itertools
import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

import attrs

from snaffle.plugins.models.local.protocol import Ask
from snaffle.plugins.models.local.template import Template

# SmolLM2's format. It is sensitive to this wording: run the slow tests after any change. Without the
# example's mix of English and Chinese, it writes such text as \u escapes, and gets them wrong.
_OFFER = """\
You are an expert in composing functions. Call a function only if it fits the question.

You have access to the following tools:
<tools>{tools}</tools>

A call MUST have this format, and NO other text:
<tool_call>[{{"name": "func_name", "arguments": {{"argument": "value 值"}}}}]</tool_call>
If no function fits, answer from your own knowledge."""
# Given a bare result, it makes the same call again.
_AFTER_RESULTS = "Answer with this result, in plain text, unless the question needs another function."

_TAGGED_JSON = re.compile(r'<tool_call>\s*\{\s*"name"')
_TOOL = {"name": "probe", "description": "OFFERED", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "000000000", "type": "function", "function": {"name": "probe", "arguments": {"a": "CALLED"}}}
_EXCHANGE = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "ANSWERED", "name": "probe", "tool_call_id": "000000000"},
]

_json = partial(json.dumps, ensure_ascii=False)


@attrs.frozen
class Prompt:
    """The text that the model goes on from."""

    text: str
    opening: str = ""
    """The start of the reply, written for the model when it must make a call."""
    tagged: bool = True
    """Calls come as JSON in `<tool_call>` tags, which Snaffle reads. mistral.rs reads the other formats."""


class Prompts:
    """Writes the prompts for one model."""

    def __init__(self, template: Template) -> None:
        self._template = template
        shown = ""
        with suppress(ValueError):
            shown = template.render(_EXCHANGE, [{"type": "function", "function": _TOOL}])
        self._offers = "OFFERED" in shown
        self._keeps_calls = "CALLED" in shown and "ANSWERED" in shown
        self._tagged = bool(_TAGGED_JSON.search(shown))

    def write(self, ask: Ask) -> Prompt:
        """Use the most of the template that works. Raises `ValueError` if it takes not even plain text."""
        render = partial(self._template.render, thinking=ask.thinking)
        if self._offers and (self._tagged or (self._keeps_calls and ask.must_call is None)):
            with suppress(ValueError):  # Some refuse, say, two calls in one reply.
                messages = ask.messages if self._keeps_calls else [*map(_with_tags, ask.messages)]
                return Prompt(render(messages, ask.tools), _opening("<tool_call>\n", ask), self._tagged)
        return Prompt(render(_plain(ask), []), _opening("<tool_call>[", ask))


def _opening(tag: str, ask: Ask) -> str:
    if ask.must_call is None:
        return ""
    return tag + '{"name":' + (f' {_json(ask.must_call)}, "arguments":' if ask.must_call else "")


def _with_tags(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())
    ]
    return {"role": message["role"], "content": message["content"] + "\n".join(calls)}


def _plain(ask: Ask) -> list[dict[str, str]]:
    """Put everything in ordinary messages, whose roles alternate."""
    parts = [("system", message["content"]) for message in ask.messages if message["role"] == "system"]
    parts += [("system", _OFFER.format(tools=_json(ask.tools)))] if ask.tools else []
    for role, run in itertools.groupby(ask.messages, lambda message: message["role"]):
        if role == "tool":
            for result in run:
                outcome = "failed" if result["is_error"] else "returned"
                parts.append(("user", f"The {result['name']} tool {outcome}:\n{result['content']}"))
            parts.append(("user", _AFTER_RESULTS))
        elif role != "system":
            for message in run:
                calls = [call["function"] for call in message.get("tool_calls", ())]
                parts.append(
                    (role, message["content"] + f"<tool_call>{_json(calls)}</tool_call>" * bool(calls))
                )
    turns = itertools.groupby(parts, lambda part: part[0])
    return [{"role": role, "content": "\n\n".join(text for _, text in run)} for role, run in turns]
