"""Encodes a conversation a step at a time, so that a request costs little more than its new messages."""

import re
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import msgspec

from snaffle.plugins.models.wire.schemas import strict
from snaffle.services.content import Document, Image, ReplyBlock, Text, ToolCall
from snaffle.services.llm import Request, Unsupported
from snaffle.services.log import AssistantMessage, Message, ToolResult, ToolSchema, UserMessage

_encode = msgspec.json.Encoder().encode
_PORTABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
_GO_ON = UserMessage((Text("Your reply was cut off. Go on."),))
_GROUPS = ("reasoning", "text", "output_config")
"""Fields that hold several settings, of which the config may give some and the request others."""
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


class Exchange(msgspec.Struct):
    """One reply and what followed it. The first of a conversation has no reply."""

    reply: tuple[ReplyBlock, ...]
    own: bool
    """The model being asked made this reply, so it gets its reasoning back."""
    results: list[ToolResult]
    inputs: list[UserMessage]
    checksum: int
    """Of everything that is sent before this exchange."""
    short_ids: bool = False

    def call_id(self, call_id: str) -> str:
        """Return an id that this provider takes, whichever one made the call."""
        if self.short_ids and not re.fullmatch(r"[a-zA-Z0-9]{9}", call_id):
            return sha256(call_id.encode()).hexdigest()[:9]
        if self.own or _PORTABLE_ID.fullmatch(call_id):
            return call_id
        return f"call_{sha256(call_id.encode()).hexdigest()[:24]}"


class Transcript:
    """The wire form of a history. It is a cache: what it returns depends on its arguments alone."""

    def __init__(self, model: str, encode: Callable[[Exchange], Iterable[object]], checksum: int) -> None:
        self.items: list[msgspec.Raw] = []
        self.checksum = checksum
        self._basis = model, checksum
        self._encode = encode
        self._messages: list[Message] = []
        self._marks: list[tuple[int, int, int]] = []
        """Before each exchange: the number of messages, the number of items, and the checksum."""

    @classmethod
    def of(
        cls, request: Request, encode: Callable[[Exchange], Iterable[object]], checksum: int = 0
    ) -> "Transcript":
        """Encode the request's messages. `checksum` stands for whatever precedes them."""
        self: Transcript | None = request.memo.get(cls)
        if self is None or self._basis != (request.model, checksum) or self._encode != encode:
            self = request.memo[cls] = cls(request.model, encode, checksum)
        self._update(list(request.messages))
        return self

    def _update(self, messages: list[Message]) -> None:
        seen, done = self._messages, len(self._messages)
        if messages[:done] != seen:  # Compares by identity first, so it is quick when nothing changed.
            pairs = enumerate(zip(messages, seen, strict=False))
            done = next((n for n, (new, old) in pairs if new is not old and new != old), len(messages))
        same, done = done, len(seen)
        while done > same or (0 < done < len(messages) and not _is_reply(messages[done])):
            done, size, self.checksum = self._marks.pop()
            del self.items[size:]
        del seen[done:]
        while done < len(messages):
            exchange, end = self._exchange(messages, done)
            exchange.results = in_call_order(exchange.results, exchange.reply)
            if exchange.reply and not exchange.results and not exchange.inputs and _was_cut(messages[done]):
                exchange.inputs.append(_GO_ON)  # Many servers refuse a reply that nothing follows.
            items = [_encode(item) for item in self._encode(exchange)]
            self._marks.append((done, len(self.items), self.checksum))
            for item in items:
                self.items.append(msgspec.Raw(item))
                self.checksum = zlib.crc32(item, self.checksum)
            seen += messages[done:end]
            done = end

    def _exchange(self, messages: list[Message], start: int) -> tuple[Exchange, int]:
        exchange = Exchange((), False, [], [], self.checksum)
        for end in range(start, len(messages)):
            match message := messages[end]:
                case ToolResult():
                    exchange.results.append(message)
                case UserMessage():
                    exchange.inputs.append(message)
                case _ if not _is_reply(message):
                    pass
                case AssistantMessage() if end == start:
                    exchange.reply, exchange.own = message.content, message.model == self._basis[0]
                case _:
                    return exchange, end
        return exchange, len(messages)


def _is_reply(message: Message) -> bool:
    """No API takes back one that is empty or only reasoning, so the messages around that are sent as one."""
    return type(message) is AssistantMessage and any(
        type(block) is ToolCall or (type(block) is Text and block.text.strip()) for block in message.content
    )


def in_call_order(results: list[ToolResult], reply: Sequence[ReplyBlock]) -> list[ToolResult]:
    """Results are logged as their calls end, but a chat template without ids pairs them by position."""
    if len(results) < 2:
        return results
    places = {block.call_id: place for place, block in enumerate(reply) if type(block) is ToolCall}
    return sorted(results, key=lambda result: places.get(result.call_id, len(reply)))


def _was_cut(message: Message) -> bool:
    return type(message) is AssistantMessage and message.finish != "stop"


def cache_key(request: Request) -> str | None:
    """Name the conversation for OpenAI's cache, without giving the session's id away."""
    session = request.messages[0].session if request.messages else ""
    return sha256(session.encode()).hexdigest()[:32] if session else None


def tool_list(request: Request, encode: Callable[[Sequence[ToolSchema]], object]) -> msgspec.Raw | None:
    """Encode the request's tools, once for as long as they stay the same."""
    if not request.tools:
        return None
    tools, encoded = request.memo.get(encode, (None, None))
    if tools is not request.tools:
        encoded = msgspec.Raw(_encode(encode(request.tools)))
        request.memo[encode] = request.tools, encoded
    return encoded  # type: ignore[no-any-return]


def request_body(
    request: Request, fields: Mapping[str, object], configured: Mapping[str, object], asked: Mapping[str, Any]
) -> bytes:
    """Encode `fields`, with these over them in turn: the config's, the settings', and the `extra_body`.

    None leaves a field out, except in `asked`, where it means that nothing was asked.
    """
    body = {**fields, **configured}
    for name, value in asked.items():
        if name in _GROUPS and (group := {key: item for key, item in value.items() if item is not None}):
            body[name] = earlier | group if isinstance(earlier := body.get(name), dict) else group
        elif name not in _GROUPS and value is not None:
            body[name] = value
    body |= request.settings.extra_body or {}
    return _encode({name: value for name, value in body.items() if value is not None})


def refuse(request: Request, names: Iterable[str]) -> None:
    """Raise `Unsupported` if the request has one of these settings, which may include `output_schema`."""
    for name in names:
        if getattr(request if name == "output_schema" else request.settings, name) is not None:
            raise Unsupported(f"{request.model} does not take {name}. Leave it out, or use another model.")


def tool_choice(request: Request, by_name: Callable[[str], object]) -> object:
    """Return `auto`, `none`, `required` or what `by_name` makes of a tool's name. None leaves it unsaid."""
    choice = request.settings.tool_choice
    if choice in (None, "auto", "none"):
        return choice if request.tools else None  # Servers refuse a choice among no tools.
    names = [tool.name for tool in request.tools]
    if choice == "required" and names:
        return choice
    if choice in names:
        return by_name(choice)
    raise Unsupported(f'tool_choice is "{choice}", but the tools on offer are: {", ".join(names) or "none"}.')


def output_format(request: Request) -> dict[str, object] | None:
    """Describe the output schema as both of OpenAI's APIs take it."""
    if request.output_schema is None:
        return None
    schema = strict(request.output_schema)
    return {"name": "answer", "schema": schema or request.output_schema, "strict": schema is not None}


def tool_name(name: str) -> str:
    """Models make up names that no provider would take back in the history."""
    return _NOT_IN_A_NAME.sub("_", name)[:64] or "_"


def data_url(file: Image | Document) -> str:
    """Return the file as a URL that holds it."""
    return f"data:{file.media_type};base64,{b64encode(file.data).decode()}"
