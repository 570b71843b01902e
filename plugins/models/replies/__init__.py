"""Mends what models really send, or asks again: thinking and calls left in the text, and empty replies.

It wraps each request, so it serves every provider, and the note that it adds to a request is logged.
"""

import re

import attrs
import msgspec

from snaffle.kernel import Context, Next
from snaffle.plugins.models.replies.thinking import LiveText, with_thinking_apart
from snaffle.plugins.models.wire.markup import OPENERS, holds_call, read_calls, spelled_out, starts_with_call
from snaffle.services.content import Image, Reasoning, Text, ToolCall, text_of
from snaffle.services.llm import Completion, ModelError, Request, Retrying, Stream, Wrapping
from snaffle.services.log import AssistantMessage, UserMessage

_ANSWER = "Your last reply had no answer that the user could see. Go on with the task, or give your answer."
_CALL_OR_QUOTE = (
    "Your last reply has a tool call written in its text, so nothing ran. To run it, make it a real tool"
    " call, or send the whole, valid call with no other text. To only show it, put it in a code block."
)
_CALL_OR_SHOW = (
    "Nothing ran, as you only wrote a call in your text. If it was just an example, give the same answer"
    " again. Otherwise make the first function call now, in the required format, with no code block and no"
    " other text."
)


@attrs.frozen
class Config:
    """How often to ask again before the request fails."""

    retries: int = attrs.field(default=2, validator=attrs.validators.ge(0))


class _Fault(msgspec.Struct, frozen=True):
    """Why a reply cannot stand, in words for the user, and the note that tells the model."""

    reason: str
    note: str


def apply(ctx: Context, config: Config) -> None:
    """Check every reply before the log takes it."""

    async def check(event: Stream, next: Next[Stream, Completion]) -> Completion:
        request, attempt, text = event.request, 0, ""
        while True:
            live = LiveText(event.on_chunk)
            reply = await next(attrs.evolve(event, request=request, on_chunk=live.add))
            reply = with_thinking_apart(reply, event.request)
            verdict = _judge(reply, event.request, warned=attempt > 0)
            if verdict is reply and config.retries and _only_describes(reply, event.request):
                verdict = _judge_description(reply, event.request, text)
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

    ctx.on(Wrapping, lambda event: event.middleware.append(check))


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
            return _with_calls(reply, calls)
        if calls and warned:
            return reply  # The model insists on the quotation, so that is its answer.
    elif not holds_call(text, request.tools):
        return reply
    return _Fault("left a tool call in its text, which the server did not parse", _CALL_OR_QUOTE)


def _with_calls(reply: Completion, calls: list[tuple[ToolCall, str]]) -> Completion:
    kept = [block for block in reply.content if type(block) is not Text]
    return attrs.evolve(reply, content=(*kept, *(call for call, _ in calls)))


def _judge_description(reply: Completion, request: Request, earlier: str) -> Completion | _Fault:
    """Ask once for the call itself. A model that then cuts its `earlier` text down to the call means it."""
    if not earlier:
        return _Fault("described a tool call, and did not make it", _CALL_OR_SHOW)
    calls = read_calls(text_of(reply.content), request.tools)
    meant = calls and reply.finish == "stop" and not read_calls(earlier, request.tools)
    return _with_calls(reply, calls) if meant else reply


def _only_describes(reply: Completion, request: Request) -> bool:
    """Small models often write a call out as JSON in place of making it. A copied one is only a quote."""
    if not (names := spelled_out(text_of(reply.content)) & {tool.name for tool in request.tools}):
        return False
    if reply.finish == "refusal" or request.output_schema or request.settings.tool_choice == "none":
        return False
    shown = [text_of(each.content) for each in request.messages if type(each) is not AssistantMessage]
    copied = re.search(
        f"name({'|'.join(map(_letters, names))})(arguments|parameters)", _letters("".join(shown))
    )
    return not copied and ToolCall not in map(type, reply.content)


def _is_copied(markups: list[str], request: Request) -> bool:
    """Say whether the model was shown one of these calls, by the user or a tool, and may only repeat it."""
    shown = [text_of(each.content) for each in request.messages if type(each) is not AssistantMessage]
    marked = [text for text in (request.system, *shown) if any(opener in text for opener in OPENERS)]
    everything = _letters("".join(marked))
    return any(_letters(markup) in everything for markup in markups)


def _letters(text: str) -> str:
    """Drop what a copy may differ in: spaces, JSON's escapes, and the numbers before a file's lines."""
    return "".join(filter(str.isalpha, text.replace("\\n", "").replace("\\t", "")))
