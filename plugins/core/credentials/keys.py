"""Stored keys, each with the origins that it may be sent to."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

import msgspec

from snaffle.kernel import ConfigError
from snaffle.kernel.atomic import write_atomically
from snaffle.services.credentials import origin_of


class Key(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A key and its origins. With none yet, it is bound to the first that it is sent to."""

    key: str
    origins: tuple[str, ...] = ()


Entries = dict[str, Key | str]
"""By variable. A bare string is a key that goes wherever its provider is configured to be."""


class KeyFile:
    """The `KeyStore` in the home folder's `credentials.json`, which only its owner may read."""

    def __init__(self, home: Path) -> None:
        self.place = str(home / "credentials.json")
        self._version: object = None
        self._entries: Entries = {}
        self._on_trial: ContextVar[Entries | None] = ContextVar("keys on trial", default=None)
        self.tried = ""
        """The latest key that was tried, which is a secret although it may never be stored."""

    def read(self, *, strict: bool = True) -> Entries:
        """Return the keys as they are on disk now. Unless `strict`, return what can be had."""
        try:
            status = os.stat(self.place)
            if strict and status.st_mode & 0o077:
                raise ConfigError(f"Other users can read or change your keys. Run: chmod 600 {self.place}")
            if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._version:
                text = Path(self.place).read_text("utf-8-sig").strip() or "{}"
                self._entries, self._version = msgspec.json.decode(text, type=Entries), version
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError) as error:
            if strict:
                raise ConfigError(
                    f"Cannot read the keys in {self.place}: {error}. Mend or delete it."
                ) from None
        return self._entries

    def find(self, variable: str) -> Key | str:
        """Return the key that this task is trying, or else the stored one, or else an empty string."""
        return (self._on_trial.get() or {}).get(variable) or self.read().get(variable, "")

    def stored(self) -> Mapping[str, tuple[str, ...]]:
        return {variable: origins_of(entry) for variable, entry in sorted(self.read().items())}

    def set(self, variable: str, value: str, urls: Iterable[str] = ()) -> None:
        key = _checked(variable, value, urls)
        with self._editing() as entries:
            entries[variable] = key

    def bind(self, variable: str, urls: Iterable[str]) -> None:
        if self.stored().get(variable) != ():
            return
        with self._editing() as entries:
            if (entry := entries.get(variable)) and not origins_of(entry):
                entries[variable] = Key(value_of(entry), _origins(urls))

    def delete(self, variable: str) -> bool:
        if variable not in self.read():
            return False
        with self._editing() as entries:
            return entries.pop(variable, None) is not None

    @contextlib.contextmanager
    def trying(self, variable: str, value: str, url: str) -> Iterator[None]:
        key = _checked(variable, value, [url])
        self.tried, token = key.key, self._on_trial.set({variable: key})
        try:
            yield
        finally:
            self._on_trial.reset(token)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Entries]:
        import fcntl

        target = Path(self.place).resolve()
        try:
            target.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                self._version = None
                yield (entries := dict(self.read()))
                write_atomically(target, msgspec.json.format(msgspec.json.encode(entries)) + b"\n")
            finally:
                self._version = None
                os.close(folder)
        except OSError as error:
            raise ConfigError(f"Cannot write {self.place}: {error.strerror}.") from None


def value_of(entry: Key | str) -> str:
    """Return the key itself, in either form of entry."""
    return (entry if isinstance(entry, str) else entry.key).strip()


def origins_of(entry: Key | str) -> tuple[str, ...]:
    """Return the origins that an entry is bound to, if any."""
    return () if isinstance(entry, str) else entry.origins


def _origins(urls: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(origin_of, urls))))


def _checked(variable: str, value: str, urls: Iterable[str]) -> Key:
    value = value.strip()
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
        raise ConfigError("A key's name has only letters, digits and underscores, as in OPENAI_API_KEY.")
    if not value:
        raise ConfigError("The key is empty.")
    if value.startswith(f"{variable}=") or value[0] in "'\"" or not re.fullmatch(r"[!-~]+", value):
        raise ConfigError("A key is one word of ASCII characters. Copy it again, with nothing around it.")
    return Key(value, _origins(urls))
