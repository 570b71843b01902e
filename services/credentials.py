"""The `credentials` service: keys from the environment or an owner-only file, and their masking."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from snaffle.kernel import ConfigError, Context, Handle, Service
from snaffle.services.host import Host

MASK = "[secret]"

_SECRET_NAME = re.compile(
    r"(?i)((^|[_-])(key|pass|pat|auth|cookie|credentials?)|[_-]pwd|(api|access|private|secret)key"
    r"|token|secret|passw(or)?d|passphrase|authorization)$|secret[_-]key[_-]base"
)
_WORD = re.compile(r"[a-z_]{,15}")
_URL_PASSWORD = re.compile(r"\w+://[^/@:\s]*:([^/@\s]+)@")
_NEEDED_TO_INSTALL = re.compile(r"(?i)(proxy|index|index_url|registry)$")


def variable_of(provider: str) -> str:
    """Return the name under which a provider's key is kept, unless its `api_key_env` says otherwise."""
    return re.sub(r"[^A-Z0-9]", "_", provider.upper()) + "_API_KEY"


@functools.lru_cache(maxsize=1024)
def looks_secret(name: str) -> bool:
    """Say whether a variable, header or config key of this name is likely to hold a secret."""
    return _SECRET_NAME.search(name) is not None


class KeyFile:
    """`credentials.json` in the home folder: keys by the name of their environment variable."""

    def __init__(self, home: Path) -> None:
        self.path = home / "credentials.json"
        self._version: object = None
        self._keys: dict[str, str] = {}

    def read(self, *, strict: bool = True) -> dict[str, str]:
        """Return the keys as they are on disk now. Unless `strict`, return what can be had."""
        try:
            status = os.stat(self.path)
            if strict and status.st_mode & 0o077:
                raise ConfigError(f"Other users can read or change your keys. Run: chmod 600 {self.path}")
            if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._version:
                text = self.path.read_text("utf-8-sig").strip() or "{}"
                self._keys, self._version = msgspec.json.decode(text, type=dict[str, str]), version
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError) as error:
            if strict:
                raise ConfigError(
                    f"Cannot read the keys in {self.path}: {error}. Mend or delete it."
                ) from None
        return self._keys

    def set(self, variable: str, value: str) -> None:
        value = value.strip()
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ConfigError("A key's name has only letters, digits and underscores, as in OPENAI_API_KEY.")
        if not value:
            raise ConfigError("The key is empty.")
        if value.startswith(f"{variable}=") or value[0] in "'\"" or not re.fullmatch(r"[!-~]+", value):
            raise ConfigError("A key is one word of ASCII characters. Copy it again, with nothing around it.")
        with self._editing() as keys:
            keys[variable] = value

    def delete(self, variable: str) -> bool:
        if variable not in self.read():
            return False
        with self._editing() as keys:
            return keys.pop(variable, None) is not None

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, str]]:
        import fcntl
        import tempfile

        target = self.path.resolve()
        try:
            target.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                self._version = None
                yield (keys := dict(self.read()))
                with tempfile.NamedTemporaryFile(
                    dir=target.parent, prefix=".credentials", delete=False
                ) as new:
                    try:
                        new.write(msgspec.json.format(msgspec.json.encode(keys)) + b"\n")
                        new.flush()
                        os.fsync(new.fileno())
                        os.replace(new.name, target)
                    finally:
                        Path(new.name).unlink(missing_ok=True)
            finally:
                self._version = None
                os.close(folder)
        except OSError as error:
            raise ConfigError(f"Cannot write {self.path}: {error.strerror}.") from None


class Credentials(Service):
    """Keys go by the name of their environment variable, such as `DEEPSEEK_API_KEY`."""

    def __init__(self, ctx: Context, home: Path) -> None:
        super().__init__(ctx)
        self._file = KeyFile(home)
        self._variables: list[str] = []
        self._values: list[str] = []
        self._known: tuple[object, frozenset[str]] = None, frozenset()
        """What the secrets were last read from, and they."""

    @property
    def path(self) -> Path:
        return self._file.path

    def get(self, variable: str) -> str | None:
        """Return the key from the environment, or else from the file."""
        return os.environ.get(variable, "").strip() or self._file.read().get(variable, "").strip() or None

    def source(self, variable: str) -> Literal["environment", "file"] | None:
        if os.environ.get(variable, "").strip():
            return "environment"
        return "file" if self.get(variable) else None

    def stored(self) -> list[str]:
        """Return the names of the keys in the file."""
        return sorted(self._file.read())

    def set(self, variable: str, value: str) -> None:
        self._file.set(variable, value)

    def delete(self, variable: str) -> bool:
        return self._file.delete(variable)

    def declare(self, variable: str) -> Handle:
        """Treat an environment variable as secret, whatever its name."""
        handle = self.owner.register(lambda: self._variables.remove(variable), "credential", variable)
        self._variables.append(variable)
        return handle

    def protect(self, value: str) -> Handle:
        """Treat a value as secret, such as one from a plugin's config."""
        handle = self.owner.register(lambda: self._values.remove(value), "credential", MASK)
        self._values.append(value)
        return handle

    def known(self) -> frozenset[str]:
        """Return every secret value that we know of and can tell from ordinary text."""
        # Every tool's result asks, and reading the environment takes far longer than comparing its bytes.
        raw = getattr(os.environ, "_data", os.environ)
        sources = raw, self._variables, self._values, self._file.read(strict=False)
        if sources != self._known[0]:
            certain = [os.environ.get(variable, "") for variable in self._variables]
            secrets = _maskable([*certain, *self._values, *sources[-1].values()])
            self._known = tuple(map(copy.copy, sources)), secrets
        return self._known[1]

    def mask(self, text: str) -> str:
        # Longest first, as one secret may contain another.
        for secret in sorted(self.known(), key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    def environment(self) -> dict[str, str]:
        """Return this process's environment without its credentials, for a child process."""
        known = self.known()

        def secret(name: str, value: str) -> bool:
            if name in self._variables or looks_secret(name):
                return True
            # Without its proxy or its private index, an installer fails or fetches the wrong package.
            holds_one = bool(_url_password(value)) or any(secret in value for secret in known)
            return holds_one and not _NEEDED_TO_INSTALL.search(name)

        return {name: value for name, value in os.environ.items() if not secret(name, value)}


def _url_password(value: str) -> str:
    return found[1] if "@" in value and (found := _URL_PASSWORD.search(value)) else ""


def _maskable(certain: list[str]) -> frozenset[str]:
    """Add the environment's likely secrets, but not `true`, `created_at` or a key file's path.

    Masking those would garble ordinary text.
    """
    guesses = (value if looks_secret(name) else _url_password(value) for name, value in os.environ.items())
    unusual = (value for value in guesses if not _WORD.fullmatch(value) and not _is_path(value))
    return frozenset(value for value in map(str.strip, (*certain, *unusual)) if len(value) >= 8)


def _is_path(value: str) -> bool:
    return value.startswith("/") and os.path.exists(value)


def apply(ctx: Context, host: Host) -> None:
    ctx.provide(Credentials, Credentials(ctx, host.home))
