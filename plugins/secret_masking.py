"""Masks known credentials in results and errors, before they reach the log or the model."""

import functools

import msgspec

from snaffle.kernel import Context
from snaffle.services.content import Image, Text, text_of, well_formed
from snaffle.services.credentials import MASK, Credentials
from snaffle.services.tools import PostExecute, Rewrite, map_text


def apply(ctx: Context, credentials: Credentials) -> None:
    def review(event: PostExecute) -> Rewrite | None:
        if not (secrets := _spellings(credentials.known())):
            return None
        outcome = event.outcome
        text = text_of(outcome.content)
        rest = msgspec.json.encode([outcome.card, None if outcome.value is text else outcome.value]).decode()
        if not any(secret in text or secret in rest for secret in secrets):
            return None

        def mask(text: str) -> str:
            for secret in secrets:
                text = text.replace(secret, MASK)
            return text

        content = map_text(outcome.content, mask)
        if text_of(content) != mask(text):  # One lies across two blocks.
            content = (Text(mask(text)), *(block for block in content if type(block) is Image))
        return Rewrite(content, map_text(outcome.card, mask), "It held a credential.")

    ctx.on(PostExecute, review)


@functools.lru_cache(maxsize=1)
def _spellings(secrets: frozenset[str]) -> list[str]:
    """Return each secret as it is, and as JSON, Python and URLs quote it. The longest come first."""
    from urllib.parse import quote

    spellings = set()
    for secret in map(well_formed, secrets):
        spellings |= {
            secret,
            msgspec.json.encode(secret).decode()[1:-1],
            repr(secret)[1:-1],
            quote(secret, ""),
        }
    return sorted(spellings, key=len, reverse=True)
