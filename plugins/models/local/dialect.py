"""Tool use as plain text: how tools and results are put to a model, and how its calls are read back.

Small models' chat templates often have no place for tools, or drop the calls from the history. So
all of it goes into ordinary messages, in the `<tool_call>` form that the SmolLM models were trained on.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import cast

from snaffle.plugins.models.local.protocol import Done, Piece
from snaffle.plugins.models.wire.draft import Draft, as_json
from snaffle.plugins.models.wire.transcript import in_call_order
from snaffle.services.content import Content, ReplyBlock, Text, ToolCall, text_of
from snaffle.services.llm import Completion, OnChunk, Request
from snaffle.services.log import AssistantMessage, Message, ToolResult, ToolSchema, Usage, UserMessage

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"

# The default model is sensitive to this wording: run the slow tests after any change. Without the
# Chinese value in the example, it writes such text as \u escapes, and gets them wrong.
_OFFER = """\
You are an expert in composing functions. Call a function only if it fits the question. \
If none of the functions can be used, answer the question in plain text.

You have access to the following tools:
<tools>{tools}</tools>

A call MUST have this format, and NO other text:
<tool_call>[{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "值"}}}}]\
</tool_call>
If no function fits, answer from your own knowledge."""
# Given a bare result, it makes the same call again.
_AFTER_RESULTS = "Answer with this result, in plain text, unless the question needs another function."

_CONTROL_TOKEN = re.compile(r"<(?=[|｜]|(?:start|end)_of_turn>)")
_BETWEEN_CALLS = re.compile(r"(?:[\s,\[\]]|</?tool_call>)*")
_NAME = re.compile(r'"name"\s*:\s*"([\w-]+)"')
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks inside strings.


def messages(request: Request) -> list[dict[str, str]]:
    """Return the conversation with its roles alternating, as some chat templates demand."""
    system = [text for text in (request.system, _offer(request.tools)) if text]
    turns = [("system", system)] if system else []
    history: list[Message] = []
    reply: Sequence[ReplyBlock] = ()
    for kind, group in itertools.groupby(request.messages, type):
        run = list(group)
        history += in_call_order(cast(list[ToolResult], run), reply) if kind is ToolResult else run
        reply = run[-1].content if kind is AssistantMessage else reply
    for message, following in zip(history, [*history[1:], None], strict=False):
        role = "assistant" if isinstance(message, AssistantMessage) else "user"
        if not (text := _text(message)):
            continue
        if not turns or turns[-1][0] != role:
            turns.append((role, []))
        turns[-1][1].append(text)
        if isinstance(message, ToolResult) and not isinstance(following, ToolResult):
            turns[-1][1].append(_AFTER_RESULTS)
    # The tokenizer would take `<|im_end|>` in a file for the end of the message. A zero-width space stops it.
    return [
        {"role": role, "content": _CONTROL_TOKEN.sub("<\u200b", "\n\n".join(texts))} for role, texts in turns
    ]


def _offer(tools: Sequence[ToolSchema]) -> str:
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
    listed = as_json([{"type": "function", "function": function} for function in functions])
    return _OFFER.format(tools=listed) if tools else ""


def _text(message: Message) -> str:
    match message:
        case UserMessage():
            return _words(message.content)
        case ToolResult():
            outcome = "failed" if message.is_error else "returned"
            return f"The {message.name} tool {outcome}:\n{_words(message.content)}"
        case AssistantMessage():
            calls = [
                {"name": block.name, "arguments": json.loads(block.arguments)}
                for block in message.content
                if isinstance(block, ToolCall)
            ]
            return text_of(message.content) + (f"{_OPEN}{as_json(calls)}{_CLOSE}" if calls else "")


def _words(blocks: Iterable[Content]) -> str:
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

    def feed(self, piece: Piece) -> None:
        if piece.thinking:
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
        self._read_calls("".join(self._calls))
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
