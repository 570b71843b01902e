"""The `credentials` service: hands out keys, and keeps secrets out of text and out of child processes."""

import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol
from urllib.parse import urlsplit

from snaffle.kernel import ConfigError, Context, Handle, StateChanged
from snaffle.kernel.tree import Tree
from snaffle.support.masking import MASK, MaskedStream, Masker
from snaffle.support.secrets import looks_secret, secrets_in_config, secrets_in_environment

__all__ = [
    "MASK",
    "Credentials",
    "ErrorMasker",
    "KeyStore",
    "MaskedStream",
    "looks_secret",
    "origin_of",
    "variable_of",
]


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
        """Return `text` with `[secret]` for each known secret, however it is quoted.

        Any thread may call it. It still works once its plugin has unloaded, for the error that says why.
        """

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


class ErrorMasker:
    """Masks errors for a host or a UI, which has to report them even while `Credentials` is down.

    It also hides what only might be a secret in any config that was tried, as an error can spare that.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._credentials = ctx.find(Credentials)
        self._configured: frozenset[str] = frozenset()
        self._rows: object = None
        ctx.on(StateChanged, self._remember_service)

    def __call__(self, text: str) -> str:
        if (tree := self._ctx.find(Tree)) and self._rows != (rows := (*tree.rows, *tree.proposed)):
            self._configured |= secrets_in_config([row.config for row in rows], suspects=True)
            self._rows = rows
        if self._credentials is None:
            return Masker(self._configured | secrets_in_environment()).mask(text)
        return Masker(self._configured).mask(self._credentials.mask(text))

    def _remember_service(self, event: StateChanged) -> None:
        self._credentials = self._ctx.find(Credentials) or self._credentials


def origin_of(url: str) -> str:
    """Return a URL's scheme, host and port in one spelling, such as `https://api.example.com`."""
    try:
        parts = urlsplit(url.strip())
        usual, host, port = {"http": 80, "https": 443}[parts.scheme], parts.hostname, parts.port
    except (KeyError, ValueError):
        host = None
    if not host:
        raise ConfigError("The base URL must start with http:// or https:// and name a host.")
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}" + ("" if port in (None, usual) else f":{port}")


def variable_of(provider: str) -> str:
    """Return the name under which a provider's key is kept, unless its `api_key_env` says otherwise."""
    return re.sub(r"[^A-Z0-9]", "_", provider.upper()) + "_API_KEY"
