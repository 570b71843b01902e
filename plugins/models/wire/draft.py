"""A reply while it is arriving. Each API's reader fills one in, so that all end replies by the same rules."""

import io
import json
from typing import Any, Literal, TypeVar

import msgspec

from snaffle.services.content import Reasoning, ReplyBlock, Text, ToolCall, well_formed
from snaffle.services.llm import Completion, ModelError, OnChunk, ReasoningDelta, TextDelta
from snaffle.services.log import FinishReason, Usage
from snaffle.support.nesting import MAX_DEPTH, too_deep

T = TypeVar("T")
Kind = Literal["text", "reasoning", "call"]

MAX_REPLY = 16 * 2**20
"""Characters of text, reasoning and arguments in one reply."""
MAX_BLOCKS = 10_000

_FINISHES: dict[str, FinishReason] = {
    **dict.fromkeys(
        ["length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"],
        "length",
    ),
    **dict.fromkeys(
        ["refusal", "schema_enforcement_failed", "content_filter", "content_filtered"], "refusal"
    ),
    **dict.fromkeys(["safety", "recitation", "blocklist", "prohibited_content", "spii"], "refusal"),  # Gemini
    **dict.fromkeys(["guardrail_intervened", "sensitive"], "refusal"),  # Bedrock, Z.ai
}
"""Why a reply was not finished. Gateways pass one API's words through another, so all readers know all."""

_CUT = (
    "This call did not run: the reply reached its token limit before the call was complete. "
    "Make it again, with shorter arguments or as several smaller calls."
)
_REFUSED = "This call did not run: the provider refused the reply that made it."


class Wire(msgspec.Struct, gc=False):
    """A piece of a server's JSON. Fields are all optional, as servers send `null` anywhere."""


class Part(msgspec.Struct, eq=False):
    """One block of a reply, as far as it has come."""

    kind: Kind
    call_id: str = ""
    name: str = ""
    opaque: Any = None
    last: str = ""
    """The latest piece written."""
    held: str = ""
    """The first half of a surrogate pair, whose second half may come in the next piece."""
    buffer: io.StringIO = msgspec.field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        """All that was written."""
        return self.buffer.getvalue()


class Draft:
    """Gathers a reply's parts within the limits, and passes text on as it is written."""

    def __init__(self, on_chunk: OnChunk) -> None:
        self.parts: list[Part] = []
        self.refused = False
        """The model declined or the provider stepped in, whatever reason the reply then ends with."""
        self._on_chunk = on_chunk
        self._room = MAX_REPLY
        self._surrogates = False

    def decode(self, data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
        """Decode one event. Raises `ModelError`."""
        try:
            try:
                return decoder.decode(data)
            except ValueError:
                # msgspec refuses half a surrogate pair and bytes that are not UTF-8. Servers send both.
                self._surrogates = True
                value: T = msgspec.convert(json.loads(data.decode(errors="replace")), decoder.type)
                return value
        except (ValueError, RecursionError) as error:
            raise ModelError(
                f"the server sent an event that cannot be read: {error}.", retryable=True
            ) from None

    def open(self, kind: Kind) -> Part:
        """Start the next block."""
        if len(self.parts) == MAX_BLOCKS:
            raise ModelError(f"the reply went past the limit of {MAX_BLOCKS:,} blocks.")
        self.parts.append(part := Part(kind))
        return part

    def spend(self, size: int) -> None:
        """Count something that the reader keeps towards the limit."""
        self._room -= size
        if self._room < 0:
            raise ModelError(f"the reply went past the limit of {MAX_REPLY >> 20} MB.")

    def write(self, part: Part, piece: str) -> None:
        """Add to a block."""
        self.spend(len(piece))
        if self._surrogates:
            piece, part.held = part.held + piece, ""
            if "\ud800" <= piece[-1:] <= "\udbff":
                piece, part.held = piece[:-1], piece[-1]
            piece = well_formed(piece)
        if piece:
            part.last = piece
            part.buffer.write(piece)
            if part.kind == "text":
                self._on_chunk(TextDelta(piece))
            elif part.kind == "reasoning":
                self._on_chunk(ReasoningDelta(piece))

    def completion(self, finish: FinishReason, usage: Usage) -> Completion:
        """Return the reply, with a fault on each call that must not run."""
        finish = "refusal" if self.refused else finish
        blocks: list[ReplyBlock] = []
        for part in self.parts:
            if self._surrogates:
                if part.held:
                    part.held = ""
                    self.write(part, "\ufffd")
                part.call_id, part.name, part.opaque = json.loads(
                    as_json([part.call_id, part.name, part.opaque])
                )
            text = part.text
            if part.kind == "call":
                arguments, fault = _arguments(text)
                if finish == "refusal":
                    arguments, fault = "{}", _REFUSED
                # Some servers close the JSON of a call that was cut, so the last one is never trusted.
                elif finish == "length" and (fault or part is self.parts[-1]):
                    arguments, fault = "{}", _CUT
                blocks.append(ToolCall(part.call_id, part.name, arguments, fault, part.opaque or None))
            elif part.kind == "reasoning" and (text or part.opaque):
                blocks.append(Reasoning(text, part.opaque))
            elif text:
                blocks.append(Text(text))
        return Completion(tuple(blocks), finish, usage)


def finish_of(reason: str | None) -> FinishReason:
    """Translate a server's reason for ending a reply. Some add a detail, as in `content_filter: OTHER`."""
    return _FINISHES.get((reason or "").partition(":")[0].lower(), "stop")


def as_json(value: object) -> str:
    """Encode what may hold lone surrogates."""
    return well_formed(json.dumps(value, ensure_ascii=False))


def is_json(text: str | bytes) -> bool:
    """Say whether this is one whole JSON value."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _arguments(text: str) -> tuple[str, str | None]:
    """Return the text of a JSON object, and a fault if the model did not write one."""
    try:
        text, value = _parse(text)
        if isinstance(value, str) and value.lstrip()[:1] in ("{", ""):  # encoded twice
            text, value = _parse(value)
        if value is None:
            return "{}", None
        if not isinstance(value, dict):
            problem = "are not a JSON object"
        elif too_deep(text, value):
            raise RecursionError
        else:
            return text, None
    except RecursionError:
        problem = f"are nested more than {MAX_DEPTH} deep"
    except ValueError as error:
        problem = f"are not valid JSON ({error})"
    shown = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
    return "{}", f"This call did not run: its arguments {problem}. You wrote: {shown}"


def _parse(text: str) -> tuple[str, object]:
    text = text.strip() or "null"
    if text.startswith("{}{"):  # A placeholder in the first fragment, and then the real arguments.
        text = text[2:]
    try:
        return text, msgspec.json.decode(text)
    except msgspec.DecodeError:
        text = as_json(json.loads(text))  # Mends an escaped lone surrogate, and fails on anything else.
        return text, msgspec.json.decode(text)
