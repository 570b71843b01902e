"""Masks a given set of secrets."""

from snaffle.support.masking import Masker


def masked(secrets: frozenset[str], text: str) -> str:
    return Masker(secrets).mask(text)
