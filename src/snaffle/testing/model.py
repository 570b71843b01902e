"""A model that says what a test tells it to, with no server and no network."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence

import attrs
import msgspec
import trio

from snaffle.services.content import Reasoning, ReplyBlock, Text, ToolCall
from snaffle.services.llm import (
    Completion,
    Llm,
    ModelError,
    OnChunk,
    Provider,
    ReasoningDelta,
    Request,
    TextDelta,
)

Answer = str | ReplyBlock | Sequence[str | ReplyBlock] | Completion | Exception
"""Text, a tool call, several of these, a whole completion, or an error to raise."""

Reply = Answer | Callable[[Request], Answer | Awaitable[Answer]]


def call(tool: str, /, **arguments: object) -> ToolCall:
    """Return a reply in which the model calls `tool`."""
    return ToolCall("", tool, msgspec.json.encode(arguments).decode())


class ScriptedModel:
    """A plugin that adds the provider `scripted`, which gives these replies, one to each request.

        model = ScriptedModel([call("greet", name="Ada"), "Done."])
        async with open_harness(profile="minimal", plugins=[model], model=model.name) as harness:

    A function in place of the list answers every request. The provider is never chosen unasked.
    """

    def __init__(
        self, script: Iterable[Reply] | Callable[[Request], Answer | Awaitable[Answer]] = ()
    ) -> None:
        if isinstance(script, str):
            script = [script]
        self._always = script if callable(script) else None
        self.script: list[Reply] = [] if callable(script) else list(script)
        """The replies still to give. A test may add to it at any time."""
        self.requests: list[Request] = []
        self.name = "scripted/model"

    def __call__(self, llm: Llm) -> None:
        llm.register(Provider("scripted", self))

    def body(self, request: Request) -> bytes:
        """Return the request as JSON, in the log's own terms."""
        return msgspec.json.encode(
            {
                "model": request.model_name,
                "system": request.system,
                "tools": list(request.tools),
                "messages": list(request.messages),
            }
        )

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        """Give the next reply, a word at a time."""
        await trio.lowlevel.checkpoint()
        # The conversation's list goes on growing, and a test wants it as it was sent.
        self.requests.append(attrs.evolve(request, messages=tuple(request.messages), memo={}))
        if not (self._always or self.script):
            raise ModelError(f"The script has no reply for request {len(self.requests)}.")
        reply = self._always or self.script.pop(0)
        answer = reply(request) if callable(reply) else reply
        completion = _complete(await answer if inspect.isawaitable(answer) else answer)
        for block in completion.content:
            if isinstance(block, Text | Reasoning):
                for word in re.findall(r"\S+\s*|\s+", block.text):
                    on_chunk(TextDelta(word) if isinstance(block, Text) else ReasoningDelta(word))
        return completion


def _complete(answer: Answer) -> Completion:
    if isinstance(answer, Exception):
        raise answer
    if isinstance(answer, Completion):
        return answer
    parts = [answer] if isinstance(answer, str | ReplyBlock) else answer
    return Completion(tuple(Text(part) if isinstance(part, str) else part for part in parts))
