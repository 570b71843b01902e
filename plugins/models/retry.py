"""Asks the model again after a failure that may pass, or without the part of the history that it refused.

No tool runs until a reply is whole, so asking again never runs one twice.
"""

import random
from itertools import takewhile

import attrs
import msgspec
import trio

from snaffle.kernel import Context, Next
from snaffle.plugins.models.wire.errors import HistoryRefused, Refusable
from snaffle.services.content import Document, Image, Reasoning, Text
from snaffle.services.llm import Completion, ModelError, Request, Retrying, Stream, Unsupported, Wrapping
from snaffle.services.log import Message, UserMessage

_STAND_INS: dict[Refusable, tuple[type, tuple[Text, ...]]] = {
    "reasoning": (Reasoning, ()),
    "images": (Image, (Text("[An image is left out here: the model's server refused it.]"),)),
    "documents": (Document, (Text("[A PDF is left out here: the model's server refused it.]"),)),
}


@attrs.frozen
class Config:
    """How often to ask again, and how long to wait."""

    retries: int = attrs.field(default=5, validator=attrs.validators.ge(0))
    first_delay: float = attrs.field(default=0.5, validator=attrs.validators.ge(0))
    """Seconds. Each delay is about twice the one before."""
    max_delay: float = attrs.field(default=120, validator=attrs.validators.ge(0))
    """A server that asks for a longer wait fails the request at once."""


def apply(ctx: Context, config: Config) -> None:
    """Wrap every request in retries."""

    async def retry(event: Stream, next: Next[Stream, Completion]) -> Completion:
        request = event.request
        refused = dict(request.memo.get((__name__, request.model), {}))
        attempt = 0
        while True:
            try:
                completion = await next(_without(event, refused))
            except ModelError as error:
                attempt, usage = attempt + 1, error.usage
                if (
                    isinstance(error, HistoryRefused)
                    and error.blocks == "documents"
                    and _asks_of_pdf(request)
                ):
                    raise Unsupported(f"{error} Send the PDF's text, or use another model.") from None
                if isinstance(error, HistoryRefused) and _leave_out(request, error.blocks, refused):
                    delay, reason = 0.0, f"Leaving out the {error.blocks} in the history. {error}"
                else:
                    delay, reason = _delay(error, attempt, config), str(error)
            else:
                # Only success shows that those blocks were the cause.
                if refused:
                    request.memo[__name__, request.model] = refused
                return completion
            event.on_chunk(Retrying(attempt, delay, reason, usage))
            await trio.sleep(delay)

    ctx.on(Wrapping, lambda event: event.middleware.append(retry))


def _delay(error: ModelError, attempt: int, config: Config) -> float:
    """Return how long to wait before asking again, or raise `error` if there is no point."""
    if not error.retryable or attempt > config.retries:
        raise error
    if error.retry_after is None:
        # Jitter keeps the sessions that failed together from coming back together.
        backoff = config.first_delay * 2.0 ** min(attempt - 1, 30) * random.uniform(0.75, 1)
        return round(min(backoff, config.max_delay), 3)
    if error.retry_after > config.max_delay:
        raise ModelError(f"{error} The server asks to wait {error.retry_after:.0f} s.") from None
    return error.retry_after


def _asks_of_pdf(request: Request) -> bool:
    """Say whether the user has just sent a PDF. An answer that was made without it would mislead."""
    latest = takewhile(lambda message: type(message) is UserMessage, reversed(request.messages))
    prompt = next((message.content for message in latest if message.source in ("user", "")), ())
    return any(isinstance(block, Document) for block in prompt)


_Refused = dict[int, tuple[Message, Message]]
"""By the id of a message: the message, which keeps that id taken, and what is sent in its place."""


def _leave_out(request: Request, blocks: Refusable, refused: _Refused) -> bool:
    """Note a stand-in for each message that still holds such blocks. Says whether there were any."""
    (kind, stand_in), found = _STAND_INS[blocks], False
    for message in request.messages:
        content = refused.get(id(message), (message, message))[1].content
        if any(type(block) is kind for block in content):
            kept = [new for block in content for new in (stand_in if type(block) is kind else (block,))]
            refused[id(message)] = message, msgspec.structs.replace(message, content=tuple(kept))
            found = True
    return found


def _without(event: Stream, refused: _Refused) -> Stream:
    if not refused:
        return event
    messages = [refused[id(each)][1] if id(each) in refused else each for each in event.request.messages]
    return attrs.evolve(event, request=attrs.evolve(event.request, messages=messages))
