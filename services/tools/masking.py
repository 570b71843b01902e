"""Masks credentials in what tools say, where they are often quoted or escaped."""

import functools
from urllib.parse import quote

import msgspec

from snaffle.services.content import well_formed
from snaffle.services.credentials import MASK


@functools.lru_cache(maxsize=1)
def spellings(secrets: frozenset[str]) -> tuple[str, ...]:
    """Return each secret as it is, and as JSON, Python and URLs quote it. The longest come first."""
    found = set()
    for secret in map(well_formed, secrets):
        found |= {secret, msgspec.json.encode(secret).decode()[1:-1], repr(secret)[1:-1], quote(secret, "")}
    return tuple(sorted(found, key=len, reverse=True))


def masked(secrets: frozenset[str], text: str) -> str:
    for secret in spellings(secrets):
        text = text.replace(secret, MASK)
    return text
