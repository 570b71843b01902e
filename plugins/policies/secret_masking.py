"""Masks known secrets in tools' results and errors, before they reach the log or the model."""

import msgspec

from snaffle.kernel import Context
from snaffle.services.content import Image, Text, text_of
from snaffle.services.credentials import Credentials
from snaffle.services.tools import PostExecute, Rewrite, map_text


def apply(ctx: Context, credentials: Credentials) -> None:
    """Rewrite each result that holds a secret in its text, its card or its value."""
    mask = credentials.mask

    def review(event: PostExecute) -> Rewrite | None:
        outcome = event.outcome
        everything = text = text_of(outcome.content)
        if outcome.card or outcome.value is not text:
            everything += msgspec.json.encode([outcome.card, outcome.value]).decode()
        if mask(everything) == everything:
            return None
        content = map_text(outcome.content, mask)
        if text_of(content) != mask(text):  # One lies across two blocks.
            content = (Text(mask(text)), *(block for block in content if type(block) is Image))
        value = map_text(outcome.value, mask) if event.call.parent else None  # Its caller needs one.
        if mask(json := msgspec.json.encode(value).decode()) != json:  # A secret is a number, say.
            value = None
        return Rewrite(content, map_text(outcome.card, mask), "It held a credential.", value)

    ctx.on(PostExecute, review)
