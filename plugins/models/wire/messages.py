"""Anthropic's Messages API."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from snaffle.plugins.models.wire.draft import Draft, Part, Wire, as_json, finish_of
from snaffle.plugins.models.wire.errors import WrongUrl, cut_short, failure
from snaffle.plugins.models.wire.http import Endpoint
from snaffle.plugins.models.wire.schemas import strict
from snaffle.plugins.models.wire.transcript import (
    Exchange,
    Transcript,
    refuse,
    request_body,
    tool_choice,
    tool_list,
    tool_name,
)
from snaffle.services.content import Content, Document, Image, Reasoning, Text, ToolCall
from snaffle.services.llm import Completion, OnChunk, Request, Unsupported
from snaffle.services.log import ToolSchema, Usage

MAX_TOKENS = 32_000
_CACHE = {"type": "ephemeral"}


@attrs.frozen
class MessagesAdapter:
    """The adapter for the Messages API."""

    endpoint: Endpoint
    extra: Mapping[str, object] = attrs.field(factory=dict)

    def body(self, request: Request) -> bytes:
        """Return the JSON that `stream` sends."""
        return self._encode(request)[0]

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        """Ask the model once."""
        body, checksum = self._encode(request)
        return await self.endpoint.post("/v1/messages", body, Reader(on_chunk, checksum), _sign)

    def _encode(self, request: Request) -> tuple[bytes, int]:
        """Return the body, and a checksum of all that the reply's thinking will be bound to."""
        tools = tool_list(request, _tools)
        history = Transcript.of(
            request, _messages, zlib.crc32(request.system.encode(), zlib.crc32(tools or b""))
        )
        # One marker at the end of the system prompt, which other sessions share, and one that the
        # server puts at the end of the conversation.
        cache = self.extra.get("cache_control", _CACHE)
        system = {"type": "text", "text": request.system, **({"cache_control": cache} if cache else {})}
        fields = {
            "model": request.model_name,
            "stream": True,
            "max_tokens": MAX_TOKENS,
            "cache_control": cache,
            "tools": tools,
            "system": [system] if request.system.strip() else None,
            "messages": history.items,
        }
        return request_body(request, fields, self.extra, _asked(request)), history.checksum


def _asked(request: Request) -> dict[str, object]:
    """Return the fields that stand for the request's settings and its output schema."""
    refuse(request, ("seed",))
    settings, effort, answer = request.settings, request.settings.reasoning_effort, None
    if effort == "minimal":
        raise Unsupported(f'{request.model} has no reasoning_effort "minimal". Use "low" or "none".')
    if request.output_schema is not None:
        if (schema := strict(request.output_schema)) is None:
            raise Unsupported(f"{request.model} cannot be held to this output_schema. Use a tool instead.")
        answer = {"type": "json_schema", "schema": schema}
    choice = tool_choice(request, lambda name: {"type": "tool", "name": name})
    if isinstance(choice, str):
        choice = {"type": "any" if choice == "required" else choice}
    if settings.parallel_tool_calls is False and request.tools and settings.tool_choice != "none":
        choice = (choice if isinstance(choice, dict) else {"type": "auto"}) | {
            "disable_parallel_tool_use": True
        }
    return {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_tokens": settings.max_tokens,
        "stop_sequences": settings.stop or None,
        "tool_choice": choice,
        "thinking": {"type": "disabled"} if effort == "none" else None,
        "output_config": {"effort": None if effort == "none" else effort, "format": answer},
    }


def _sign(key: str | None) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}


def _tools(tools: Sequence[ToolSchema]) -> object:
    return [
        {
            "name": tool.name,
            "description": tool.description,
            "input_schema": {"type": "object", **tool.parameters},
        }
        for tool in tools
    ]


def _messages(exchange: Exchange) -> Iterator[object]:
    reply = list(_reply(exchange))
    # A message may not end in thinking, which is how a reply that ran out of tokens can end.
    while reply and reply[-1]["type"] not in ("text", "tool_use"):
        reply.pop()
    if reply:
        yield {"role": "assistant", "content": reply}
    content: list[object] = [
        {
            "type": "tool_result",
            "tool_use_id": exchange.call_id(result.call_id),
            "content": _content(result.content) or _content([Text("(no output)")]),
            "is_error": result.is_error,
        }
        for result in exchange.results
    ]
    for message in exchange.inputs:
        content += _content(message.content)
    if content:
        yield {"role": "user", "content": content}


def _reply(exchange: Exchange) -> Iterator[dict[str, Any]]:
    for block in exchange.reply:
        match block:
            case ToolCall(call_id, name, arguments):
                call = {
                    "id": exchange.call_id(call_id),
                    "name": tool_name(name),
                    "input": msgspec.Raw(arguments),
                }
                yield {"type": "tool_use", **call}
            # The server refuses thinking once anything before it has changed.
            case Reasoning(text, {"after": exchange.checksum} as opaque) if exchange.own:
                if "data" in opaque:
                    yield {"type": "redacted_thinking", "data": opaque["data"]}
                else:
                    yield {"type": "thinking", "thinking": text, "signature": opaque["signature"]}
            case Text():
                yield from _content([block])


def _content(blocks: Iterable[Content]) -> list[dict[str, Any]]:
    return [_part(block) for block in blocks if type(block) is not Text or block.text.strip()]


def _part(block: Content | Document) -> dict[str, Any]:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    source = {"type": "base64", "media_type": block.media_type, "data": block.data}
    if isinstance(block, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": block.name}


class _Usage(Wire):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Block(Wire):
    """A block's start or a piece of it, which share their fields, or what is new about the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Wire):
    """An event, or a whole message."""

    type: str | None = None
    index: int | None = None
    delta: _Block | None = None
    content_block: _Block | None = None
    message: "_Event | str | None" = None
    content: list[_Block | None] | str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class Reader:
    """Reads one reply in the Messages format. `checksum` is of all that its thinking is bound to."""

    def __init__(self, on_chunk: OnChunk, checksum: int = 0) -> None:
        self.done = False
        self._draft = Draft(on_chunk)
        self._checksum = checksum
        self._open: dict[int | None, Part] = {}
        self._stop: str | None = None
        self._usage = _Usage()

    def feed(self, data: bytes) -> None:
        """Take the JSON of one event."""
        if data == b"[DONE]":
            return
        event = self._draft.decode(data, _EVENT)
        if event.error or event.type == "error":
            raise failure(data)
        match event.type:
            case "content_block_delta" if event.delta:
                self._extend(self._open.get(event.index), event.delta)
            case "content_block_start" if event.content_block:
                self._start(event.index, event.content_block)
            case "message_start" if isinstance(event.message, _Event):
                self._take_message(event.message)
            case "message_delta":
                self._stop = (event.delta and event.delta.stop_reason) or self._stop
                self._count(event.usage)
            case "message_stop":
                self.done = True
            case "message" | None if event.content is not None or event.stop_reason:
                if not self._draft.parts:
                    self._take_message(event)
                self.done = True

    def end_whole(self) -> None:
        """End a body that was plain JSON, and so has no last event."""
        if not self.done and not self._stop:
            raise WrongUrl("the answer is JSON, but not a message")

    def completion(self) -> Completion:
        """Return the reply. Raises `ModelError` if it was cut short."""
        if not self._stop and not self.done:
            raise cut_short()
        counts = self._usage
        read, written = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens or 0
        usage = Usage((counts.input_tokens or 0) + read + written, counts.output_tokens or 0, read, written)
        return self._draft.completion(finish_of(self._stop), usage)

    def _take_message(self, message: _Event) -> None:
        blocks = [_Block("text", message.content)] if isinstance(message.content, str) else message.content
        for index, block in enumerate(filter(None, blocks or ())):
            self._start(index, block)
        self._stop = message.stop_reason
        self._count(message.usage)

    def _start(self, index: int | None, block: _Block) -> None:
        match block.type:
            case "text" | None:
                part = self._draft.open("text")
            case "thinking":
                part = self._draft.open("reasoning")
                part.opaque = {"after": self._checksum, "signature": ""}
            case "redacted_thinking":
                part = self._draft.open("reasoning")
                part.opaque = {"after": self._checksum, "data": str(block.data)}
                self._draft.spend(len(part.opaque["data"]))
            case "tool_use":
                part = self._draft.open("call")
                part.call_id, part.name = block.id or "", block.name or ""
                self._draft.spend(len(part.call_id) + len(part.name))
                if block.input:
                    self._draft.write(part, as_json(block.input))
            case _:
                self._open.pop(index, None)
                return
        self._open[index] = part
        self._extend(part, block)

    def _extend(self, part: Part | None, delta: _Block) -> None:
        if part is None:
            return
        if piece := delta.text or delta.thinking or delta.partial_json:
            self._draft.write(part, piece)
        if delta.signature and part.kind == "reasoning":
            # Each piece pays for the copy that it causes, so that a flood of them meets the limit soon.
            part.opaque["signature"] = signature = part.opaque.get("signature", "") + delta.signature
            self._draft.spend(len(signature))

    def _count(self, usage: _Usage | None) -> None:
        """Later counts are totals, and may leave fields out."""
        if usage:
            given = {name: count for name, count in msgspec.structs.asdict(usage).items() if count}
            self._usage = msgspec.structs.replace(self._usage, **given)
