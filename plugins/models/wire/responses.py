"""OpenAI's Responses API, with nothing stored on the server."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from snaffle.plugins.models.wire.draft import Draft, Kind, Part, Wire, as_json, finish_of
from snaffle.plugins.models.wire.errors import WrongUrl, cut_short, failure
from snaffle.plugins.models.wire.http import Endpoint, bearer
from snaffle.plugins.models.wire.transcript import (
    Exchange,
    Transcript,
    cache_key,
    data_url,
    output_format,
    refuse,
    request_body,
    tool_choice,
    tool_list,
    tool_name,
)
from snaffle.services.content import Content, Document, Image, Reasoning, Text, ToolCall
from snaffle.services.llm import Completion, OnChunk, Request
from snaffle.services.log import FinishReason, ToolSchema, Usage


@attrs.frozen
class ResponsesAdapter:
    """The adapter for the Responses API."""

    endpoint: Endpoint
    extra: Mapping[str, object] = attrs.field(factory=dict)

    def body(self, request: Request) -> bytes:
        """Return the JSON that `stream` sends."""
        reasons = not request.model_name.startswith(("gpt-3", "gpt-4"))  # These refuse the `include`.
        fields = {
            "model": request.model_name,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"] if reasons else None,
            "prompt_cache_key": cache_key(request),
            "tools": tool_list(request, _tools),
            "instructions": request.system or None,
            "input": Transcript.of(request, _items).items,
        }
        refuse(request, ("stop", "seed"))
        settings, answer = request.settings, output_format(request)
        asked = {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": settings.max_tokens,
            "tool_choice": tool_choice(request, lambda name: {"type": "function", "name": name}),
            "parallel_tool_calls": settings.parallel_tool_calls if request.tools else None,
            "reasoning": {"effort": settings.reasoning_effort},
            "text": {"format": answer and {"type": "json_schema", **answer}},
        }
        return request_body(request, fields, self.extra, asked)

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        """Ask the model once."""
        return await self.endpoint.post("/responses", self.body(request), Reader(on_chunk), bearer)


def _tools(tools: Sequence[ToolSchema]) -> object:
    # Strict mode, the default here, would make every optional parameter required.
    common = {"type": "function", "strict": False}
    return [
        {**common, "name": t.name, "description": t.description, "parameters": t.parameters} for t in tools
    ]


def _items(exchange: Exchange) -> Iterator[object]:
    yield from _reply(exchange)
    for result in exchange.results:
        texts = [block.text for block in result.content if type(block) is Text]
        output = "\n".join(texts) if len(texts) == len(result.content) else _content(result.content)
        yield {"type": "function_call_output", "call_id": exchange.call_id(result.call_id), "output": output}
    for message in exchange.inputs:
        if content := _content(message.content):
            yield {"role": "user", "content": content}


def _reply(exchange: Exchange) -> list[dict[str, Any]]:
    """A reasoning item and the items after it, known by their ids, are taken back together or not at all."""
    items: list[dict[str, Any]] = []
    label: dict[str, str] = {}
    reasoned = False
    for block in exchange.reply:
        match block:
            case Reasoning(_, {"type": "reasoning"} as item) if exchange.own:
                items.append(item)
                reasoned = True
            case Reasoning(_, {"next_message": next_message}) if exchange.own:
                label = next_message
            case Text(text) if text.strip():
                message: dict[str, Any] = {"type": "message", "role": "assistant", "content": text, **label}
                if message.pop("id", None) and reasoned:
                    parts = [{"type": "output_text", "text": text, "annotations": []}]
                    message |= {"status": "completed", "content": parts, **label}
                items.append(message)
                label = {}
            case ToolCall(call_id, name, arguments, _, opaque):
                call = {"call_id": exchange.call_id(call_id), "name": tool_name(name), "arguments": arguments}
                items.append({"type": "function_call", **call, **(opaque if reasoned and opaque else {})})
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items


def _content(blocks: Iterable[Content]) -> list[object]:
    return [_part(block) for block in blocks if block != Text("")]


def _part(block: Content | Document) -> object:
    match block:
        case Image():
            return {"type": "input_image", "image_url": data_url(block), "detail": "auto"}
        case Document():
            return {"type": "input_file", "filename": block.name, "file_data": data_url(block)}
    return {"type": "input_text", "text": block.text}


class _Piece(Wire, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


class _Item(Wire):
    type: str | None = None
    id: str | None = None
    phase: str | None = None
    content: list[_Piece | None] | str | None = None
    summary: list[_Piece | None] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None


class _Cached(Wire):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Wire):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Cached | None = None


class _Incomplete(Wire):
    reason: str | None = None


class _Response(Wire):
    status: Any = None
    output: list[_Item | None] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(_Response):
    """An event, or a whole response."""

    type: str | None = None
    output_index: int | None = None
    summary_index: int | None = None
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None


_EVENT = msgspec.json.Decoder(_Event)
_DELTAS: dict[str | None, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "call",
}
_KINDS: dict[str | None, Kind] = {"message": "text", "reasoning": "reasoning", "function_call": "call"}


class Reader:
    """Reads one reply in the Responses format."""

    def __init__(self, on_chunk: OnChunk) -> None:
        self.done = False
        self._draft = Draft(on_chunk)
        self._parts: dict[tuple[int | None, Kind], Part] = {}
        self._by_id: dict[str, Part] = {}
        self._finish: FinishReason = "stop"
        self._usage = _Usage()

    def feed(self, data: bytes) -> None:
        """Take the JSON of one event."""
        if data == b"[DONE]":
            return
        event = self._draft.decode(data, _EVENT)
        if (kind := _DELTAS.get(event.type)) and type(event.delta) is str:
            self._draft.write(self._part(event.output_index, kind), event.delta)
            if event.type == "response.refusal.delta" and event.delta:
                self._draft.refused = True
            return
        if event.error or event.type == "error":
            raise failure(data)
        match event.type:
            case "response.output_item.added" | "response.output_item.done" if event.item:
                self._draft.spend(len(data) if event.item.type == "reasoning" else 0)
                self._note(event.output_index, event.item, whole=event.type.endswith("done"))
            case "response.reasoning_summary_part.added" if event.summary_index:
                self._draft.write(self._part(event.output_index, "reasoning"), "\n\n")
            case "response.refusal.done":
                self._draft.refused = True
            case "response.completed" | "response.incomplete" | "response.failed" | "response.done":
                self._end(event.response or _Response(), event.type.removeprefix("response."))
            case None | "response" if event.output is not None or event.status in ("failed", "incomplete"):
                self._end(event, event.status)

    def end_whole(self) -> None:
        """End a body that was plain JSON, and so has no last event."""
        if not self.done:
            raise WrongUrl("the answer is JSON, but not a response")

    def completion(self) -> Completion:
        """Return the reply. Raises `ModelError` if it was cut short."""
        if not self.done:
            raise cut_short()
        counts, cached = self._usage, self._usage.input_tokens_details or _Cached()
        usage = Usage(
            counts.input_tokens or 0,
            counts.output_tokens or 0,
            cached.cached_tokens or 0,
            cached.cache_write_tokens or 0,
        )
        # Text has no room for its item's id and phase, so an empty thought before it keeps them.
        parts: list[Part] = []
        for part in self._draft.parts:
            label, reasoned = part.opaque, bool(parts) and parts[-1].kind == "reasoning"
            if part.kind == "text" and part.last and label and (reasoned or "phase" in label):
                parts.append(Part("reasoning", opaque={"next_message": label}))
            parts.append(part)
        self._draft.parts = parts
        return self._draft.completion(self._finish, usage)

    def _part(self, index: int | None, kind: Kind) -> Part:
        if (index, kind) not in self._parts:
            self._parts[index, kind] = self._draft.open(kind)
        return self._parts[index, kind]

    def _note(self, index: int | None, item: _Item, *, whole: bool) -> None:
        if not (kind := _KINDS.get(item.type)):
            return
        self._draft.refused |= any(piece.refusal for piece in _pieces(item.content))
        if index is None and (item_id := item.call_id or item.id):  # llama.cpp numbers nothing.
            if item_id not in self._by_id:
                if not whole or kind == "call":
                    self._parts.pop((None, kind), None)
                self._by_id[item_id] = self._part(None, kind)
            part = self._by_id[item_id]
        else:
            part = self._part(index, kind)
        if kind == "call":
            part.call_id, part.name = part.call_id or item.call_id or "", part.name or item.name or ""
        part.opaque = _opaque(item, whole) or part.opaque
        self._draft.spend(sum(len(text or "") for text in (item.id, item.phase, item.call_id, item.name)))
        if whole and not part.last:  # It came in one piece.
            pieces = _pieces(item.summary or item.content)
            text = ("\n\n" if item.summary else "").join(
                piece.text or piece.refusal or "" for piece in pieces
            )
            arguments = as_json(item.arguments) if isinstance(item.arguments, dict) else item.arguments
            self._draft.write(part, str(arguments or text))

    def _lacks_content(self, index: int, item: _Item) -> bool:
        """Say whether this item was announced, and none of it was streamed."""
        part = self._parts.get((index, _KINDS[item.type]))
        return part is not None and not part.last and part.call_id == (item.call_id or "")

    def _end(self, response: _Response, status: object) -> None:
        if response.error or {str(status), str(response.status)} & {"failed", "cancelled"}:
            raise failure(response.error or "the response failed or was cancelled")
        if status in ("queued", "in_progress"):
            raise cut_short()
        # Some servers stream the text, or nothing, and give the rest only here.
        streamed = {kind for (_, kind), part in self._parts.items() if part.last or part.name or part.opaque}
        for index, item in enumerate(filter(None, response.output or ())):
            if _KINDS.get(item.type) not in streamed or self._lacks_content(index, item):
                self._note(index, item, whole=True)
            self._draft.refused |= any(piece.refusal for piece in _pieces(item.content))
        if "incomplete" in (status, response.status):
            reason = (response.incomplete_details or _Incomplete()).reason
            self._finish = "refusal" if finish_of(reason) == "refusal" else "length"
        self._usage, self.done = response.usage or self._usage, True


def _pieces(content: list[_Piece | None] | str | None) -> list[_Piece]:
    return [_Piece(text=content)] if isinstance(content, str) else list(filter(None, content or ()))


def _opaque(item: _Item, whole: bool) -> object:
    """Return what the server wants back with this item."""
    if item.type != "reasoning":
        return {name: value for name, value in (("id", item.id), ("phase", item.phase)) if value}
    # Without its content, reasoning would be looked up by id on the server, which keeps nothing.
    if not whole or not (item.encrypted_content or item.content):
        return None
    given = {"id": item.id, "content": item.content, "encrypted_content": item.encrypted_content}
    kept = {name: value for name, value in given.items() if value}
    return msgspec.to_builtins({"type": "reasoning", "summary": item.summary or [], **kept})
