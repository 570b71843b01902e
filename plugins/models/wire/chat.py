"""Requests to the chat-completions API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from snaffle.plugins.models.wire.chat_reader import Reader
from snaffle.plugins.models.wire.http import Endpoint, bearer
from snaffle.plugins.models.wire.transcript import (
    Exchange,
    Transcript,
    cache_key,
    data_url,
    output_format,
    request_body,
    tool_choice,
    tool_list,
    tool_name,
)
from snaffle.plugins.models.wire.truncation import check_all_was_read
from snaffle.services.content import Content, Document, Image, Reasoning, Text, ToolCall, text_of
from snaffle.services.llm import Completion, OnChunk, Request
from snaffle.services.log import ToolSchema


class ChatAdapter(msgspec.Struct, frozen=True):
    """The adapter for chat completions."""

    endpoint: Endpoint
    extra: Mapping[str, object] = {}
    """Fields to add to every request."""
    needs_reasoning: bool = False
    """The server wants `reasoning_content` on every reply in the history, also on another model's."""
    takes_cache_key: bool = False
    """The server is OpenAI's. Others may refuse the field."""
    renames: Mapping[str, str] = {}
    """What the server calls a setting, where that is not the usual name."""
    short_ids: bool = False
    """The server takes only call ids of nine letters and digits."""

    def body(self, request: Request) -> bytes:
        """Return the JSON that `stream` sends."""
        extra = {"prompt_cache_key": cache_key(request), **self.extra} if self.takes_cache_key else self.extra
        return encode(
            request,
            extra,
            needs_reasoning=self.needs_reasoning,
            short_ids=self.short_ids,
            renames=self.renames,
        )

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        """Ask the model once."""
        reader = Reader(on_chunk)
        completion = await self.endpoint.post("/chat/completions", self.body(request), reader, bearer)
        if reader.from_ollama or request.model.startswith("ollama/"):
            check_all_was_read(request, completion.usage, on_chunk)
        return completion


def encode(
    request: Request,
    extra: Mapping[str, object] = {},
    *,
    needs_reasoning: bool = False,
    short_ids: bool = False,
    renames: Mapping[str, str] = {},
) -> bytes:
    """Return the body of a request."""
    system: list[object] = [{"role": "system", "content": request.system}] if request.system else []
    history = Transcript.of(request, _Dialect(needs_reasoning, short_ids))
    fields = {
        "model": request.model_name,
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": tool_list(request, _tools),
        "messages": [*system, *history.items],
    }
    settings, answer = request.settings, output_format(request)
    asked = {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_tokens": settings.max_tokens,
        "stop": settings.stop or None,
        "seed": settings.seed,
        "tool_choice": tool_choice(request, lambda name: {"type": "function", "function": {"name": name}}),
        "parallel_tool_calls": settings.parallel_tool_calls if request.tools else None,
        "reasoning_effort": settings.reasoning_effort,
        "response_format": answer and {"type": "json_schema", "json_schema": answer},
    }
    return request_body(request, fields, extra, {renames.get(name, name): asked[name] for name in asked})


def _tools(tools: Sequence[ToolSchema]) -> object:
    functions = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools)
    return [{"type": "function", "function": function} for function in functions]


def _messages(exchange: Exchange) -> Iterator[dict[str, Any]]:
    if reply := _reply(exchange):
        yield reply
    files: list[Content] = []
    for result in exchange.results:
        call_id = exchange.call_id(result.call_id)
        texts = [
            block.text if type(block) is Text else f"[{block.__struct_config__.tag}, shown below]"
            for block in result.content
        ]
        yield {"role": "tool", "tool_call_id": call_id, "content": "\n".join(texts)}
        # A tool's message holds only text, and nothing may come between two of them.
        if found := [block for block in result.content if type(block) is not Text]:
            files += [Text(f"From the result of {result.name} ({call_id}):"), *found]
    # As one message, since many chat templates refuse two in a row from the user.
    if content := _content([*files, *(block for message in exchange.inputs for block in message.content)]):
        yield {"role": "user", "content": content}


class _Dialect(msgspec.Struct, frozen=True):
    """Encodes an exchange for one server. It is a value, so the transcript can tell that it is unchanged."""

    needs_reasoning: bool
    short_ids: bool

    def __call__(self, exchange: Exchange) -> Iterator[dict[str, Any]]:
        exchange.short_ids = self.short_ids
        for message in _messages(exchange):
            if self.needs_reasoning and message["role"] == "assistant":
                message.setdefault("reasoning_content", "")
            yield message


def _content(blocks: Sequence[Content]) -> object:
    if all(type(block) is Text for block in blocks):
        return "\n\n".join([block.text for block in blocks if type(block) is Text and block.text])
    return [_part(block) for block in blocks if block != Text("")]


def _part(block: Content | Document) -> object:
    match block:
        case Image():
            return {"type": "image_url", "image_url": {"url": data_url(block)}}
        case Document():
            return {"type": "file", "file": {"filename": block.name, "file_data": data_url(block)}}
    return {"type": "text", "text": block.text}


def _reply(exchange: Exchange) -> dict[str, Any] | None:
    text = text_of(exchange.reply)
    message: dict[str, Any] = {"role": "assistant", "content": text if text.strip() else None}
    for block in exchange.reply:
        if type(block) is ToolCall:
            function = {"name": tool_name(block.name), "arguments": block.arguments}
            call = {"id": exchange.call_id(block.call_id), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call | ((exchange.own and block.opaque) or {}))
    if not message["content"] and "tool_calls" not in message:
        return None
    for block in exchange.reply:
        if type(block) is Reasoning and exchange.own and block.opaque:
            message |= block.opaque.get("fields", {})
            if (field := block.opaque.get("text_in")) == "content":
                thinking = {"type": "thinking", "thinking": [{"type": "text", "text": block.text}]}
                message["content"] = [thinking, *([{"type": "text", "text": text}] if text else [])]
            elif field:
                message[field] = block.text
    return message
