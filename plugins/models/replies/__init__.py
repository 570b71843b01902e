"""Mends what models really send, or asks again: thinking and calls left in the text, and empty replies.

It is `llm/stream` middleware, so it serves every provider, and the note that it adds to a request is logged.
"""

import attrs

from snaffle.kernel import Context, Next
from snaffle.plugins.models.replies.thinking import LiveText, with_thinking_apart
from snaffle.plugins.models.wire.markup import OPENERS, holds_call, read_calls, starts_with_call
from snaffle.services.content import Image, Reasoning, Text, ToolCall, text_of
from snaffle.services.llm import Completion, ModelError, Request, Retrying, Stream
from snaffle.services.log import AssistantMessage, UserMessage

_ANSWER = "Your last reply had no answer that the user could see. Go on with the task, or give your answer."
_CALL_OR_QUOTE = (
    "Your last reply has a tool call written in its text, so nothing ran. To run it, make it a real tool"
    " call, or send the whole, valid call with no other text. To only show it, put it in a code block."
)


@attrs.frozen
class Config:
    """How often to ask again before the request fails."""

    retries: int = attrs.field(default=2, validator=attrs.validators.ge(0))


@attrs.frozen
class _Fault:
    """Why a reply cannot stand, in words for the user, and the note that tells the model."""

    reason: str
    note: str


def apply(ctx: Context, config: Config) -> None:
    """Check every reply before the log takes it."""

    async def check(event: Stream, next: Next[Stream, Completion]) -> Completion:
        request, attempt = event.request, 0
        while True:
            live = LiveText(event.on_chunk)
            reply = await next(attrs.evolve(event, request=request, on_chunk=live.add))
            reply = with_thinking_apart(reply, event.request)
            verdict = _judge(reply, event.request, warned=attempt > 0)
            if isinstance(verdict, Completion):
                if verdict is reply:
                    live.flush()
                return verdict
            if (attempt := attempt + 1) > config.retries:
                error = ModelError(
                    f"{request.model} {verdict.reason} (attempts: {attempt}). Try another model."
                )
                error.usage = reply.usage
                raise error
            event.on_chunk(Retrying(attempt, 0, f"{request.model} {verdict.reason}.", reply.usage))
            text = text_of(reply.content)
            said = [AssistantMessage((Text(text),), request.model)] if text.strip() else []
            note = UserMessage((Text(verdict.note),), source=ctx.name)
            request = attrs.evolve(event.request, messages=(*event.request.messages, *said, note))

    ctx.on(Stream, check)


def _judge(reply: Completion, request: Request, *, warned: bool) -> Completion | _Fault:
    """Return the reply to keep, with any calls in its text made real, or else what is wrong with it."""
    if reply.finish != "stop" or any(type(block) in (ToolCall, Image) for block in reply.content):
        return reply
    if not (text := text_of(reply.content)).strip():
        thought = any(type(block) is Reasoning and block.text for block in reply.content)
        return _Fault("sent only reasoning, with no answer" if thought else "sent an empty reply", _ANSWER)
    if not request.tools or request.settings.tool_choice == "none":
        return reply
    if starts_with_call(text):
        calls = read_calls(text, request.tools)
        if calls and not _is_copied([markup for _, markup in calls], request):
            kept = [block for block in reply.content if type(block) is not Text]
            return attrs.evolve(reply, content=(*kept, *(call for call, _ in calls)))
        if calls and warned:
            return reply  # The model insists on the quotation, so that is its answer.
    elif not holds_call(text, request.tools):
        return reply
    return _Fault("left a tool call in its text, which the server did not parse", _CALL_OR_QUOTE)


def _is_copied(markups: list[str], request: Request) -> bool:
    """Say whether the model was shown one of these calls, by the user or a tool, and may only repeat it."""
    shown = [text_of(each.content) for each in request.messages if type(each) is not AssistantMessage]
    marked = [text for text in (request.system, *shown) if any(opener in text for opener in OPENERS)]
    everything = _letters("".join(marked))
    return any(_letters(markup) in everything for markup in markups)


def _letters(text: str) -> str:
    """Drop what a copy may differ in: spaces, JSON's escapes, and the numbers before a file's lines."""
    return "".join(filter(str.isalpha, text.replace("\\n", "").replace("\\t", "")))
