"""Keys from the environment or an owner-only file, and the masking of secrets."""

import os
import re
import threading

from snaffle.kernel import Context, Handle, Service
from snaffle.kernel.tree import Tree
from snaffle.plugins.core.credentials.keys import Key, KeyFile, origins_of, value_of
from snaffle.services.credentials import Credentials, KeyStore, origin_of
from snaffle.services.host import Host
from snaffle.support.masking import MASK, SHORTEST, MaskedStream, Masker
from snaffle.support.secrets import (
    is_ordinary,
    looks_secret,
    secrets_in_config,
    secrets_in_environment,
    url_password,
)

_NEEDED_TO_INSTALL = re.compile(r"(?i)(proxy|index|index_url|registry)$")
_NAMES_A_FIELD = re.compile(r"(?i)(partition|sort|primary|foreign|range|hash|shard|cache|routing|id)_key$")
_REMEMBERED = 256
"""How many secrets stay masked once out of use. An error often quotes one as its plugin unloads."""


class LocalCredentials(Service):
    """The default `Credentials`. It finds secrets in the environment, the key file and rows' configs."""

    gate_methods = ()

    def __init__(self, ctx: Context, keys: KeyFile, tree: Tree | None) -> None:
        super().__init__(ctx)
        self._keys, self._tree = keys, tree
        self._variables: list[str] = []
        self._values: list[str] = []
        self._watched: list[bytes] = []
        """The variables that may hold a secret. Reading all the others for each result would be slow."""
        self._last_sources: object = None
        self._known: frozenset[str] = frozenset()
        self._retired: list[str] = []
        self._masker = Masker()
        self._lock = threading.Lock()

    def get(self, variable: str) -> str | None:
        return _exported(variable) or value_of(self._keys.find(variable)) or None

    def key_for(self, variable: str, url: str) -> str | None:
        exported = _exported(variable)
        stored = "" if exported else self._keys.find(variable)
        if not (exported or stored):
            return None
        if isinstance(stored, Key) and not stored.origins:
            self._keys.bind(variable, [url])
        self._current()  # Learn the key now: an answer may quote it after it has been replaced.
        return None if self.withheld(variable, url) else self.get(variable)

    def withheld(self, variable: str, url: str) -> str | None:
        origins = () if _exported(variable) else origins_of(self._keys.find(variable))
        if not origins or (origin := origin_of(url)) in origins:
            return None
        return (
            f"give a key for {origin}, as the stored one is for {' and '.join(origins)}."
            f" Run: snaffle auth set {variable} --base-url {origin}"
        )

    def mask(self, text: str) -> str:
        return self._current().mask(text) if len(text) >= SHORTEST else text

    def mask_stream(self) -> MaskedStream:
        return MaskedStream(self._current)

    def known(self) -> frozenset[str]:
        self._current()
        return self._known

    def environment(self, *, network: bool = True) -> dict[str, str]:
        masker = self._current()

        def is_secret(name: str, value: str) -> bool:
            if name in self._variables:
                return True
            if looks_secret(name):
                return not (_NAMES_A_FIELD.search(name) and is_ordinary(name, value))
            # Without its proxy or its private index, an installer fails or fetches the wrong package.
            if _NEEDED_TO_INSTALL.search(name):
                return not network and ("@" in value or masker.mask(value) != value)
            return bool(url_password(value)) or masker.mask(value) != value

        return {name: value for name, value in os.environ.items() if not is_secret(name, value)}

    def declare(self, variable: str) -> Handle:
        handle = self.owner.register(lambda: self._variables.remove(variable), "credential", variable)
        self._variables.append(variable)
        return handle

    def protect(self, value: str) -> Handle:
        def release() -> None:
            self._values.remove(value)
            with self._lock:
                self._retire({value.strip()})

        handle = self.owner.register(release, "credential", MASK)
        self._values.append(value)
        return handle

    def _current(self) -> Masker:
        """Return the masker for the secrets as they are now. As a rule, this only compares their sources."""
        with self._lock:
            if self._sources() != self._last_sources:
                self._collect()
            return self._masker

    def _collect(self) -> None:
        self._watched = [
            os.fsencode(name)
            for name, value in os.environ.items()
            if looks_secret(name) or name in self._variables or "://" in value or not value
        ]
        self._last_sources = self._sources()
        rows = (*self._tree.rows, *self._tree.proposed) if self._tree else ()
        found = [
            *map(_exported, self._variables),
            *map(value_of, self._keys.read(strict=False).values()),
            *self._values,
            self._keys.tried,
            *secrets_in_environment(),
            *secrets_in_config([row.config for row in rows]),
        ]
        before = self._known
        self._known = frozenset(secret for secret in map(str.strip, found) if len(secret) >= SHORTEST)
        self._retire(before - self._known)

    def _sources(self) -> object:
        return (
            list(os.environb),
            [os.environb.get(name) for name in self._watched],
            (*self._variables, *self._values, self._keys.tried),
            self._keys.read(strict=False),
            self._tree and (self._tree.rows, self._tree.proposed),
        )

    def _retire(self, secrets: set[str] | frozenset[str]) -> None:
        self._retired = list(dict.fromkeys([*secrets, *self._retired]))[:_REMEMBERED]
        self._masker = Masker([*self._known, *self._retired])


def _exported(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def apply(ctx: Context, host: Host, tree: Tree | None) -> None:
    """Provide `Credentials`, and the `KeyStore` that holds its stored keys."""
    keys = KeyFile(host.home)
    ctx.provide(Credentials, LocalCredentials(ctx, keys, tree))
    ctx.provide(KeyStore, keys)
