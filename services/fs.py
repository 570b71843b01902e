"""The contract for the `fs` service: the files that tools work on, wherever those are.

The async methods take a resolved path, and follow no symbolic link in any part of it. So the path
that a policy has judged is the path that is used. Failures are `OSError`s: a link gives `ELOOP`.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, Protocol

import attrs

Kind = Literal["file", "folder", "link", "special"]


@attrs.frozen
class Entry:
    """One name in a folder."""

    name: str
    kind: Kind


class Fs(Protocol):
    """The files that tools work on. Provide another, with a `Shell`, to work in a container or remotely."""

    def resolve(self, path: str | Path, folder: Path) -> Path:
        """Return where `path` leads from `folder`, with `~`, `..` and links resolved. It need not exist.

        This is not async, as cards and permission rules use it. It should be quick.
        """

    def links(self, path: str | Path, folder: Path) -> Sequence[Path]:
        """Return the symbolic links that `resolve` follows, each in its resolved folder."""

    async def find(self, folder: Path, names: Collection[str]) -> Sequence[Path]:
        """Return what has one of these names, at any depth on the folder's file system.

        `FOLDER/*` stands for whatever is in a folder that can be entered but not listed.
        This is asked before and after each command, so it should be quick when little has changed.
        """

    async def kind(self, path: Path) -> Kind | None:
        """Return None if nothing is there."""

    async def list(self, folder: Path) -> Sequence[Entry]:
        """Return the entries, sorted by name."""

    async def read(self, path: Path, limit: int) -> bytes:
        """Return at most the first `limit` bytes of a regular file. Any other kind is refused unopened."""

    async def write(self, path: Path, data: bytes, *, replacing: bytes | None) -> int | None:
        """Replace or create a file in one step, keeping its mode and making the folders that it needs.

        Raises `FileExistsError` unless the file holds `replacing` or, if that is None, does not exist.
        Returns how many other hard links are left with the old content, if there can be any.
        """
