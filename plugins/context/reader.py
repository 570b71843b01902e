"""Reads files that go to the model unasked, and so must not lead it to what the user would be asked about."""

import io
import json
import weakref
from pathlib import Path

import attrs

from snaffle.kernel import Context, SnaffleError
from snaffle.services.agents import Agent
from snaffle.services.credentials import Credentials
from snaffle.services.fs import Fs
from snaffle.services.host import Notice
from snaffle.services.modes import lineage
from snaffle.services.sandbox import Sandbox, covering

MAX_BYTES = 128 * 1024


class Unreadable(SnaffleError):
    """The message names the file, and says what is wrong with it."""


@attrs.frozen
class Reader:
    """Reads instructions and skills, and tells the user of those that it has to leave out."""

    _ctx: Context
    _fs: Fs
    _sandbox: Sandbox | None
    _credentials: Credentials | None
    _told: weakref.WeakKeyDictionary[Agent, set[str]] = attrs.Factory(weakref.WeakKeyDictionary)

    async def read(self, path: Path, within: Path | None) -> str | None:
        """Return a file's text, or None if there is none. `within` is None for the user's own files."""
        real = self.resolve(path, within)
        if within and real.suffix.lower() != path.suffix.lower():  # Such as .env or .git/config.
            raise Unreadable(f"{path} is a link to {real}, which is not a {path.suffix} file.")
        try:
            data = await self._fs.read(real, MAX_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise Unreadable(f"{path} cannot be read: {error.strerror}.") from None
        if len(data) > MAX_BYTES:
            raise Unreadable(f"{path} is over the limit of {MAX_BYTES >> 10} KiB.")
        try:
            text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        except UnicodeError:
            text = None
        if text is None or "\0" in text:
            raise Unreadable(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
        return (self._credentials.mask(text) if self._credentials else text).strip()

    def resolve(self, path: Path, within: Path | None) -> Path:
        real = self._fs.resolve(path, path.parent)
        if within and not real.is_relative_to(within):
            raise Unreadable(f"{path} leads outside {within}.")
        if (
            within
            and self._sandbox
            and real != path
            and covering(real, self._sandbox.secrets(within), within)
        ):
            raise Unreadable(f"{path} leads to a place for credentials or Snaffle's own state.")
        return real

    def warn(self, agent: Agent, error: Unreadable) -> None:
        """Tell the user, once in a conversation."""
        *_, agent = lineage(agent)
        if str(error) not in (told := self._told.setdefault(agent, set())):
            told.add(str(error))
            self._ctx.emit(Notice(f"Left out: {error}", "warning"))
