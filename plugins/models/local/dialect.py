"""Turns a request into what the worker is asked, and the worker's pieces into a reply."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, cast

from snaffle.plugins.models.local.protocol import Ask, Called, Done, Piece
from snaffle.plugins.models.wire.draft import Draft, as_json
from snaffle.plugins.models.wire.markup import unquoted
from snaffle.plugins.models.wire.transcript import in_call_order
from snaffle.services.content import Content, Document, ReplyBlock, Text, ToolCall, text_of
from snaffle.services.llm import Completion, OnChunk, Request, Unsupported
from snaffle.services.log import AssistantMessage, Message, ToolResult, Usage, UserMessage

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_SAMPLING = ("temperature", "top_p", "max_tokens", "stop")
_SETTINGS = (*_SAMPLING, "tool_choice", "parallel_tool_calls", "reasoning_effort")
_BETWEEN_CALLS = re.compile(r"(?:[\s,\[\]]|</?tool_call>)*")
_NAME = re.compile(r'"name"\s*:\s*"([\w-]+)"')
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks inside strings.


def ask(request: Request, max_tokens: int, temperature: float) -> Ask:
    """Return what the worker needs. The request's settings go over the two given. Raises `Unsupported`."""
    settings = request.settings
    refused = [name for name in settings.given() if name not in _SETTINGS]
    refused += ["output_schema"] if request.output_schema else []
    refused += ["parallel_tool_calls=False"] if settings.parallel_tool_calls is False else []
    if refused:
        raise Unsupported(f"{request.model} cannot take the setting {refused[0]}. Leave it out.")
    choice = (settings.tool_choice or "auto") if request.tools else "none"
    offered = [
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in request.tools
    ]
    return Ask(
        _messages(request),
        [] if choice == "none" else [{"type": "function", "function": function} for function in offered],
        settings.max_tokens or max_tokens,
        temperature if settings.temperature is None else settings.temperature,
        settings.top_p,
        settings.stop,
        thinking=settings.reasoning_effort not in (None, "none"),  # It takes minutes on a CPU.
        must_call={"auto": None, "none": None, "required": ""}.get(choice, choice),
    )


def _messages(request: Request) -> list[dict[str, Any]]:
    """Return the conversation with no empty message, and the user's in a row as one, as templates demand."""
    history: list[Message] = []
    reply: Sequence[ReplyBlock] = ()
    for kind, group in itertools.groupby(request.messages, type):
        run = list(group)
        history += in_call_order(cast(list[ToolResult], run), reply) if kind is ToolResult else run
        reply = last.content if isinstance(last := run[-1], AssistantMessage) else reply
    turns: list[dict[str, Any]] = [{"role": "system", "content": request.system}] if request.system else []
    for turn in map(_turn, history):
        if turns and turn["role"] == turns[-1]["role"] == "user":
            turns[-1]["content"] += f"\n\n{turn['content']}"
        elif turn["content"] or turn.keys() > {"role", "content"}:
            turns.append(turn)
    return turns


def _turn(message: Message) -> dict[str, Any]:
    match message:
        case UserMessage():
            return {"role": "user", "content": _words(message.content)}
        case ToolResult():
            about = {"name": message.name, "tool_call_id": _id(message.call_id), "is_error": message.is_error}
            return {"role": "tool", "content": _words(message.content), **about}
        case AssistantMessage():
            turn: dict[str, Any] = {"role": "assistant", "content": text_of(message.content)}
            for call in (block for block in message.content if isinstance(block, ToolCall)):
                function = {"name": call.name, "arguments": json.loads(call.arguments)}
                entry = {"id": _id(call.call_id), "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(entry)
            return turn


def _id(call_id: str) -> str:
    """Mistral's templates demand nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _words(blocks: Sequence[Content]) -> str:
    if document := next((block for block in blocks if isinstance(block, Document)), None):
        raise Unsupported(f"A local model cannot read a document ({document.media_type}). Send its text.")
    return "\n".join(b.text if isinstance(b, Text) else "[an image, which you cannot see]" for b in blocks)


class Reader:
    """Passes text on as it comes, up to the first call. What follows is read when the reply is whole."""

    def __init__(self, on_chunk: OnChunk, tools: Sequence[str]) -> None:
        self._draft = Draft(on_chunk)
        self._thought = self._draft.open("reasoning")
        self._said = self._draft.open("text")
        self._tools = tools
        self._untagged = [f'[{{"name": "{name}", "arguments":' for name in tools]
        """How a reply starts that is a call without its tags, as SmolLM3 often writes one."""
        self._held = ""
        """Text that may turn out to be the start of a call."""
        self._calls: list[str] = []

    def feed(self, piece: Piece | Called) -> None:
        if isinstance(piece, Called):
            part = self._draft.open("call")
            part.name = piece.name
            self._draft.write(part, piece.arguments)
        elif piece.thinking:
            self._draft.write(self._thought, piece.text)
        elif not self._tools:
            self._draft.write(self._said, piece.text)
        elif self._calls:
            self._calls.append(piece.text)
        else:
            text, self._held = self._held + piece.text, ""
            self._draft.write(self._said, self._before_calls(text))

    def completion(self, done: Done) -> Completion:
        self._draft.write(self._said, self._held)
        said, calls = self._said.text, "".join(self._calls)
        if said and not unquoted(said + calls).startswith(_OPEN, len(said)):
            self._draft.write(self._said, calls)  # The model only quotes a call.
        else:
            self._read_calls(calls)
        return self._draft.completion(
            "length" if done.cut else "stop", Usage(done.input, done.output, done.cached)
        )

    def _before_calls(self, text: str) -> str:
        if not self._said.last:
            if text.startswith(tuple(self._untagged)):
                text = _OPEN + text
            elif any(start.startswith(text) for start in self._untagged):
                self._held = text
                return ""
        text, tag, rest = text.partition(_OPEN)
        if tag:
            self._calls = [tag, rest]
        elif (cut := text.rfind("<")) >= 0 and _OPEN.startswith(text[cut:]):
            text, self._held = text[:cut], text[cut:]
        return text

    def _read_calls(self, text: str) -> None:
        """Take calls in one list or in a tag each. JSON is read first, as a string may hold a tag."""
        at, inside = 0, True
        while (gap := _BETWEEN_CALLS.match(text, at)) and (at := gap.end()) < len(text):
            if "tool_call>" in gap[0]:
                inside = gap[0].rfind(_OPEN) > gap[0].rfind(_CLOSE)
            if inside:
                at = self._read_call(text, at)
            else:
                prose = text[at:].partition(_OPEN)[0]
                self._draft.write(self._said, prose)
                at += len(prose)

    def _read_call(self, text: str, at: int) -> int:
        part = self._draft.open("call")
        try:
            call, end = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError):
            call = None
        if isinstance(call, dict):
            part.name = str(call.get("name", ""))
            self._draft.write(part, as_json(call.get("arguments", call.get("parameters"))))
            return end
        # The draft turns it into a call that does not run, with a fault that shows the model its mistake.
        broken = text[at:].partition(_CLOSE)[0]
        part.name = name[1] if (name := _NAME.search(broken)) else ""
        self._draft.write(part, broken)
        return at + len(broken)
