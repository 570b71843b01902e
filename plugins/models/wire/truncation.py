"""Notices that Ollama dropped part of a prompt, which it does without an error.

The one sign is its count of input tokens, which is of what it kept. Its tokenizer is not known here, so the
count is compared with the fewest tokens that any tokenizer makes of the text.
"""

import re
from collections.abc import Sequence

from snaffle.services.content import Reasoning, ToolCall, text_of
from snaffle.services.llm import ContextOverflow, OnChunk, Request, Retrying
from snaffle.services.log import Message, Usage, UserMessage

_CJK = "\u3040-\ud7af"
_TOKEN = rf"[{_CJK}]{{1,3}}|[^\W\d_{_CJK}]{{1,20}}|\d{{1,3}}"
"""Left for `re` to compile on first use, as that takes milliseconds and only Ollama needs it."""
_SMALLEST_CONTEXT = 128
"""A lower count is no context's size: the server does not really count."""


def check_all_was_read(request: Request, usage: Usage, on_chunk: OnChunk) -> None:
    """Void the reply and raise `ContextOverflow` if the server counted fewer tokens than it was sent."""
    if (counted := usage.input) < _SMALLEST_CONTEXT:
        return
    messages = tuple(request.messages)
    basis = request.model, request.system, request.tools
    last_basis, earlier, last_count = request.memo.get(__name__, (None, (), 0))
    if last_basis == basis and messages[: len(earlier)] == earlier:
        # The server's own last count is exact, so only what was added since needs an estimate.
        fewest = last_count + _fewest(messages[len(earlier) :]) - _forgettable(earlier)
    else:
        texts = [request.system, *(tool.description for tool in request.tools)]
        fewest, last_count = sum(map(_count, texts)) + _fewest(messages), 0
    # The margin is for a template that words its last turn differently, or holds today's date.
    if counted >= fewest - 32:
        request.memo[__name__] = basis, messages, counted
        return
    error = ContextOverflow(
        f"{request.model}: Ollama read only {counted:,} tokens of the conversation, and dropped the rest. "
        "To give it more room, start Ollama with a larger OLLAMA_CONTEXT_LENGTH."
    )
    error.window = max(counted, last_count)
    on_chunk(Retrying(1, 0, str(error), usage))
    raise error


def _count(text: str) -> int:
    return re.subn(_TOKEN, "", text)[1]


def _fewest(messages: Sequence[Message]) -> int:
    """Of a reply that has both text and calls, some chat templates show only one."""
    total = 0
    for message in messages:
        calls = sum(_count(block.arguments) for block in message.content if type(block) is ToolCall)
        total += min(filter(None, (_count(text_of(message.content)), calls)), default=0)
    return total


def _forgettable(messages: Sequence[Message]) -> int:
    """Return the most tokens in the latest turn's reasoning, which a chat template may later drop."""
    total = 0
    for message in reversed(messages):
        if type(message) is UserMessage:
            break
        total += sum(len(block.text) for block in message.content if type(block) is Reasoning)
    return total
