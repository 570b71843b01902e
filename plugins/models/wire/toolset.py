"""A request's tools as one server takes them, with calls translated to and from the keys that it is shown."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from snaffle.plugins.models.wire.schemas import Rewrite
from snaffle.services.content import ReplyBlock, ToolCall
from snaffle.services.llm import Completion, Request
from snaffle.services.log import AssistantMessage, Message, ToolSchema

_Renames = Mapping[str, Mapping[str, str]]
"""By a tool's name, the key that replaces each key."""


class Toolset:
    """Rewrites schemas once for as long as the tools stay the same, so that a request's start is stable."""

    def __init__(self, tools: Sequence[ToolSchema], safe_keys: bool, plain: bool) -> None:
        self._given, self._style = tools, (safe_keys, plain)
        pairs = [(tool, _rewrite(msgspec.json.encode(tool.parameters), safe_keys, plain)) for tool in tools]
        self._tools: Sequence[ToolSchema] = tools
        if any(tool.parameters != rewrite.schema for tool, rewrite in pairs):
            self._tools = tuple(replace(tool, parameters=rewrite.schema) for tool, rewrite in pairs)
        self._aliases = {tool.name: rewrite.aliases for tool, rewrite in pairs if rewrite.aliases}
        self._originals = {
            name: {alias: key for key, alias in aliases.items()} for name, aliases in self._aliases.items()
        }
        self._sent: dict[int, tuple[Message, Message]] = {}
        """By the id of a reply: the reply, which keeps that id taken, and what is sent in its place."""

    @classmethod
    def of(cls, request: Request, *, safe_keys: bool, plain: bool) -> "Toolset":
        """Return the one for this request's tools."""
        self: Toolset | None = request.memo.get(cls)
        if self is None or self._given is not request.tools or self._style != (safe_keys, plain):
            self = request.memo[cls] = cls(request.tools, safe_keys, plain)
        return self

    def outgoing(self, request: Request) -> Request:
        """Return the request with the rewritten schemas, and with earlier calls that match them."""
        if self._tools is self._given:
            return request
        messages = [*map(self._message, request.messages)] if self._aliases else request.messages
        return attrs.evolve(request, tools=self._tools, messages=messages)

    def incoming(self, reply: Completion) -> Completion:
        """Return the reply with the tools' own keys in its calls."""
        return attrs.evolve(reply, content=_calls(reply.content, self._originals)) if self._aliases else reply

    def _message(self, message: Message) -> Message:
        if type(message) is not AssistantMessage:
            return message
        if id(message) not in self._sent:
            self._sent[id(message)] = (
                message,
                replace(message, content=_calls(message.content, self._aliases)),
            )
        return self._sent[id(message)][1]


@functools.lru_cache(maxsize=1024)
def _rewrite(schema: bytes, safe_keys: bool, plain: bool) -> Rewrite:
    """Sessions mostly have the same tools, so they share the work."""
    return Rewrite(msgspec.json.decode(schema), safe_keys=safe_keys, plain=plain)


def _calls(blocks: Sequence[ReplyBlock], renames: _Renames) -> tuple[ReplyBlock, ...]:
    def translate(call: ToolCall) -> ToolCall:
        arguments = _renamed(msgspec.json.decode(call.arguments), renames[call.name])
        return replace(call, arguments=msgspec.json.encode(arguments).decode())

    return tuple(translate(b) if type(b) is ToolCall and b.name in renames else b for b in blocks)


def _renamed(value: Any, keys: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {keys.get(key, key): _renamed(item, keys) for key, item in value.items()}
    return [_renamed(item, keys) for item in value] if isinstance(value, list) else value
