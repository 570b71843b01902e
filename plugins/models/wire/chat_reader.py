"""Reads chat-completions replies, in the many dialects that servers speak."""

import io
from collections.abc import Iterable
from typing import Any

import msgspec

from snaffle.plugins.models.wire.draft import Draft, Part, Wire, as_json, finish_of, is_json
from snaffle.plugins.models.wire.errors import WrongUrl, cut_short, failure
from snaffle.services.llm import Completion, ModelError, OnChunk
from snaffle.services.log import Usage


class _Function(Wire):
    name: str | None = None
    arguments: Any = None


class _Fragment(Wire):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _ContentPart(Wire):
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_ContentPart | None] | None" = None


class _Delta(Wire):
    content: str | list[_ContentPart | None] | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: list[dict[str, Any] | None] | None = None
    extra_content: Any = None
    tool_calls: list[_Fragment | None] | None = None
    function_call: _Function | None = None


class _Choice(Wire):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: Any = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    stop_reason: Any = None
    error: Any = None


class _Cached(Wire):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Wire):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Chunk(Wire):
    choices: list[_Choice | None] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: Any = None
    system_fingerprint: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)
_ABANDONED = ("error", "insufficient_system_resource", "aborted", "abort")


class Reader:
    """Reads one reply in the chat-completions format."""

    def __init__(self, on_chunk: OnChunk) -> None:
        self.done = False
        self._draft = Draft(on_chunk)
        self._text: Part | None = None
        self._reasoning: Part | None = None
        self._details: list[dict[str, Any]] = []
        self._calls = _Calls(self._draft)
        self._finish: str | None = None
        self._streamed = False
        """Deltas have come, so a `message` beside or after them only repeats them."""
        self.from_ollama = False
        self._usage = _Usage()

    def feed(self, data: bytes) -> None:
        """Take the JSON of one event."""
        if data == b"[DONE]":
            self.done = True
            return
        chunk = self._draft.decode(data, _CHUNK)
        if chunk.error or chunk.object == "error":
            raise failure(chunk.error or data)
        if chunk.usage and (chunk.usage.prompt_tokens or chunk.usage.completion_tokens):
            self._usage = chunk.usage
            self.from_ollama = chunk.system_fingerprint == "fp_ollama"
        if chunk.choices and (choice := chunk.choices[0]):
            if choice.error:
                raise failure(choice.error)
            if choice.delta:
                self._take(choice.delta, len(data))
                self._streamed = bool(self._draft.parts)
            if choice.message and not self._streamed:
                self._take_whole(choice.message, len(data))
            elif type(choice.text) is str and not self._streamed:
                self._say(choice.text)
            if choice.finish_reason or choice.native_finish_reason or choice.stop_reason:
                self._take_reasons(choice)

    def end_whole(self) -> None:
        """End a body that was plain JSON, and so has no last event."""
        if not self._draft.parts and not self._finish:
            raise WrongUrl("the answer is JSON, but not a completion")
        self.done = True

    def completion(self) -> Completion:
        """Return the reply. Raises `ModelError` if it was cut short."""
        if not self._finish and not self.done:
            raise cut_short()
        if self._finish in _ABANDONED:
            raise ModelError(f"the server gave up on the reply ({self._finish}).", retryable=True)
        if self._details:
            self._thought().opaque.setdefault("fields", {})["reasoning_details"] = [
                {
                    key: value.getvalue() if type(value) is io.StringIO else value
                    for key, value in item.items()
                }
                for item in self._details
            ]
        # Text may trail the calls, and it is the last call that a token limit cuts.
        self._draft.parts.sort(key=lambda part: ("reasoning", "text", "call").index(part.kind))
        counts, cached = self._usage, self._usage.prompt_tokens_details or _Cached()
        prompt = counts.prompt_tokens or 0
        usage = Usage(
            prompt,
            max(counts.completion_tokens or 0, (counts.total_tokens or 0) - prompt),  # xAI omits reasoning.
            cached.cached_tokens or counts.prompt_cache_hit_tokens or counts.cached_tokens or 0,
            cached.cache_write_tokens or 0,
        )
        return self._draft.completion(finish_of(self._finish), usage)

    def _take(self, delta: _Delta, size: int) -> None:
        if delta.reasoning_content:
            self._think("reasoning_content", delta.reasoning_content)
        elif delta.reasoning:
            self._think("reasoning", delta.reasoning)
        if delta.reasoning_details:
            self._add_details(filter(None, delta.reasoning_details))
        if delta.extra_content:
            self._thought().opaque.setdefault("fields", {})["extra_content"] = delta.extra_content
        if type(delta.content) is str:
            self._say(delta.content)
        elif type(delta.content) is list:
            for part in filter(None, delta.content):
                for thought in part.thinking if isinstance(part.thinking, list) else [part.thinking]:
                    self._think("content", thought.text if isinstance(thought, _ContentPart) else thought)
                self._say(part.text or part.refusal or "")
                self._draft.refused |= bool(part.refusal)
        if delta.refusal:
            self._say(delta.refusal)
            self._draft.refused = True
        if delta.function_call and not delta.tool_calls:
            self._calls.add(_Fragment(function=delta.function_call), 0, size)
        if delta.tool_calls:
            for position, fragment in enumerate(filter(None, delta.tool_calls)):
                self._calls.add(fragment, position, size)

    def _take_reasons(self, choice: _Choice) -> None:
        if choice.finish_reason and finish_of(self._finish) == "stop":
            self._finish = choice.finish_reason
        for reason in (choice.finish_reason, choice.native_finish_reason, choice.stop_reason):
            if reason and finish_of(str(reason)) == "refusal":
                self._draft.refused = True

    def _take_whole(self, message: _Delta, size: int) -> None:
        """Each call of a whole message is one of its own, whatever index it has."""
        for call in filter(None, message.tool_calls or ()):
            call.index = None
        self._take(message, size)

    def _say(self, text: str) -> None:
        if text:
            self._text = self._text or self._draft.open("text")
            self._draft.write(self._text, text)

    def _thought(self) -> Part:
        if self._reasoning is None:
            self._reasoning = self._draft.open("reasoning")
            self._reasoning.opaque = {}
        return self._reasoning

    def _think(self, field: str, text: object) -> None:
        if text and isinstance(text, str):
            part = self._thought()
            part.opaque["text_in"] = field
            self._draft.write(part, text)

    def _add_details(self, details: Iterable[dict[str, Any]]) -> None:
        """Put OpenRouter's blocks together again: it streams their text in pieces, then the signature."""
        for detail in details:
            last = self._details[-1] if self._details else {}
            key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")))
            same = all(detail.get(name) == last.get(name) for name in ("type", "index"))
            if not key or not same or (last.get("signature") and detail.get(key)):
                self._draft.spend(256)
                self._details.append(last := {})
            for name, value in detail.items():
                if name == key and (value is None or isinstance(value, str)):
                    self._draft.spend(len(value or ""))
                    if type(last.get(name)) is not io.StringIO:
                        last[name] = io.StringIO()
                    last[name].write(value or "")
                elif name not in last or (value and not last[name]):
                    self._draft.spend(len(name) + len(as_json(value)))
                    last[name] = value


class _Calls:
    """Decides which call a fragment belongs to. Servers get `index`, `id` and `name` wrong in every way."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._by_index: dict[int | None, Part] = {}
        """None stands for the call that was written to last."""
        self._by_id: dict[str, Part] = {}
        self._named = False
        """A name has come since the last piece of arguments."""

    def add(self, fragment: _Fragment, position: int, size: int) -> None:
        function = fragment.function or _Function()
        call_id, name = "" if fragment.id is None else str(fragment.id), function.name or ""
        piece = function.arguments
        if type(piece) is not str:
            piece = "" if piece is None else as_json(piece)
        self._named = self._named or bool(name)

        part = self._by_index.get(fragment.index)
        if part is None and not name and (piece or not call_id):
            part = self._by_index.get(None)
            if part is None and not piece:
                return
        if part is not None and call_id and call_id != part.call_id:
            part = self._by_id.get(call_id, part)
        listed_apart = bool(name and position and fragment.index is None)
        if part is None or listed_apart or self._starts_another(part, call_id, name, piece):
            name = name or (part.name if part else "")
            part = self._draft.open("call")

        if call_id and not part.call_id:
            self._draft.spend(len(call_id))
            part.call_id = call_id
            self._by_id[call_id] = part
        if name and not part.name:
            self._draft.spend(len(name))
            part.name = name
        if fragment.extra_content and not part.opaque:
            self._draft.spend(size)
            part.opaque = {"extra_content": fragment.extra_content}
        if fragment.index not in self._by_index:
            self._draft.spend(64)
        self._by_index[fragment.index] = self._by_index[None] = part
        if piece:
            self._named = False
            self._draft.write(part, piece)

    def _starts_another(self, part: Part, call_id: str, name: str, piece: str) -> bool:
        if name and part.name:
            if call_id and part.call_id and call_id != part.call_id:
                return True
            if name != part.name and (not part.last or is_json(part.text)):
                return True
        # With no id to go by, a name and a new object after a complete one can only be another call.
        return self._named and piece[:1] == "{" and part.last.rstrip()[-1:] == "}" and is_json(part.text)
