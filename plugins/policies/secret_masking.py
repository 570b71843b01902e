"""Masks known credentials in results and errors, before they reach the log or the model."""

import functools

import msgspec

from snaffle.kernel import Context
from snaffle.services.content import Image, Text, text_of
from snaffle.services.credentials import Credentials
from snaffle.services.tools import PostExecute, Rewrite, map_text
from snaffle.services.tools.masking import masked, spellings


def apply(ctx: Context, credentials: Credentials) -> None:
    def review(event: PostExecute) -> Rewrite | None:
        if not (secrets := credentials.known()):
            return None
        outcome = event.outcome
        text = text_of(outcome.content)
        rest = msgspec.json.encode([outcome.card, None if outcome.value is text else outcome.value]).decode()
        if not any(secret in text or secret in rest for secret in spellings(secrets)):
            return None
        mask = functools.partial(masked, secrets)
        content = map_text(outcome.content, mask)
        if text_of(content) != mask(text):  # One lies across two blocks.
            content = (Text(mask(text)), *(block for block in content if type(block) is Image))
        return Rewrite(content, map_text(outcome.card, mask), "It held a credential.")

    ctx.on(PostExecute, review)
