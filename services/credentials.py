"""The `credentials` service: hands out keys, and keeps secrets out of text and out of child processes."""

import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from snaffle.kernel import Handle
from snaffle.support.masking import MASK, MaskedStream
from snaffle.support.secrets import looks_secret

__all__ = ["MASK", "Credentials", "KeyStore", "MaskedStream", "looks_secret", "variable_of"]


class Credentials(Protocol):
    """Keys by the name of their environment variable, and the masking of every secret that is known.

    Mask text before you cut it, since half a secret can no longer be found:

        def apply(credentials: Credentials) -> None:
            key = credentials.key_for("WEATHER_API_KEY", "https://weather.example/v1")
            summary = credentials.mask(answer)[:200]
    """

    def get(self, variable: str) -> str | None:
        """Return a key from the environment, or else a stored one. To send it to a URL, use `key_for`."""

    def key_for(self, variable: str, url: str) -> str | None:
        """Return the key to send to `url` now, or None if there is none for its origin."""

    def withheld(self, variable: str, url: str) -> str | None:
        """If the key is stored for another origin than that of `url`, return what the user should do."""

    def mask(self, text: str) -> str:
        """Return `text` with `[secret]` for each known secret, however it is quoted. Any thread may call it."""

    def mask_stream(self) -> MaskedStream:
        """Return a masker for text that comes in pieces, where a secret may lie across two of them."""

    def known(self) -> frozenset[str]:
        """Return the secrets that are in use now."""

    def environment(self, *, network: bool = True) -> dict[str, str]:
        """Return this process's environment without its secrets, for a child process.

        A child with a `network` keeps the URLs of proxies and package indexes, passwords included.
        """

    def declare(self, variable: str) -> Handle:
        """Treat an environment variable as secret whatever its name, until the calling plugin unloads."""

    def protect(self, value: str) -> Handle:
        """Treat a value as secret until the calling plugin unloads."""


class KeyStore(Protocol):
    """Where `snaffle auth` and the web UI put keys. It comes with `Credentials`."""

    @property
    def place(self) -> str:
        """Where the keys are, in words for the user, such as a file's path."""

    def stored(self) -> Mapping[str, tuple[str, ...]]:
        """Return each stored key's variable, with the origins that it is bound to, if any."""

    def set(self, variable: str, value: str, urls: Iterable[str] = ()) -> None:
        """Store a key for the origins of `urls` alone. With none, for the first that it is sent to."""

    def bind(self, variable: str, urls: Iterable[str]) -> None:
        """Bind a stored key to the origins of `urls`, unless it is bound already."""

    def delete(self, variable: str) -> bool:
        """Delete a stored key, and say whether there was one."""

    def trying(self, variable: str, value: str, url: str) -> AbstractContextManager[None]:
        """Use a key for `url` in this task alone and without storing it, to test it."""


def variable_of(provider: str) -> str:
    """Return the name under which a provider's key is kept, unless its `api_key_env` says otherwise."""
    return re.sub(r"[^A-Z0-9]", "_", provider.upper()) + "_API_KEY"
