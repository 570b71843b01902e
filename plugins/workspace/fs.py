"""Provides `fs` with this machine's files."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from snaffle.kernel import Context
from snaffle.kernel.atomic import write_atomically
from snaffle.services.fs import Entry, Fs, Kind
from snaffle.support.descriptors import opened
from snaffle.support.threads import in_thread

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_MAX_LINKS = 40
"""As in Linux, which gives up after that."""
_SETTLED = 2 * 10**9
"""Nanoseconds. A folder that changed more lately could change again with no change in its date."""


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    found: list[str]
    folders: list[str]


class LocalFs:
    """The `Fs` of the machine that Snaffle runs on."""

    def __init__(self) -> None:
        self._writing = threading.Lock()
        """Of two agents that replace the same content, one must lose."""
        self._listings: dict[tuple[Path, frozenset[str]], dict[str, _Listing]] = {}

    def resolve(self, path: str | Path, folder: Path) -> Path:
        return Path(os.path.realpath(os.path.join(folder, os.path.expanduser(path))))

    def links(self, path: str | Path, folder: Path) -> Sequence[Path]:
        here, ahead = "/", [*(folder / os.path.expanduser(path)).parts]
        links: Sequence[Path] = ()
        while ahead and len(links) < _MAX_LINKS:
            step = os.path.normpath(os.path.join(here, ahead.pop(0)))
            try:
                ahead[:0] = Path(os.readlink(step)).parts
                links = (*links, Path(step))
            except OSError:
                here = step
        return links

    async def find(self, folder: Path, names: Collection[str]) -> Sequence[Path]:
        key = folder, frozenset(names)
        self._listings[key] = listings = await in_thread(
            _survey, *key, self._listings.get(key, {}), abandon_on_cancel=True
        )
        return [Path(path) for listing in listings.values() for path in listing.found]

    async def kind(self, path: Path) -> Kind | None:
        return await in_thread(_kind, path, abandon_on_cancel=True)

    async def list(self, folder: Path) -> Sequence[Entry]:
        return await in_thread(_list, folder, abandon_on_cancel=True)

    async def read(self, path: Path, limit: int) -> bytes:
        return await in_thread(_read, path, limit, abandon_on_cancel=True)

    async def write(self, path: Path, data: bytes, *, replacing: bytes | None) -> int:
        return await in_thread(self._write, path, data, replacing)

    def _write(self, path: Path, data: bytes, replacing: bytes | None) -> int:
        name, detached = path.name or ".", 0

        def check(draft: int) -> None:
            nonlocal detached
            if replacing is not None:
                detached = _take_over(draft, folder, name, replacing).st_nlink - 1
            elif _kind_in(folder, name):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))

        with self._writing, opened(path.parent, make_folders=replacing is None) as folder:
            mode = 0o666 if replacing is None else 0o600
            write_atomically(name, data, mode=mode, dir_fd=folder, before_replace=check)
        return detached


def _take_over(new: int, folder: int, name: str, expected: bytes) -> os.stat_result:
    """Check that the old file may be replaced, and give the new one its owner, mode and attributes."""
    with _regular(folder, name) as old:
        status = os.fstat(old.fileno())
        # A rename would get round a read-only file, and so would being root.
        if not (status.st_mode & 0o222 and os.access(name, os.W_OK, dir_fd=folder)):
            raise PermissionError(errno.EACCES, "It is read-only")
        if old.read(len(expected) + 1) != expected:
            raise FileExistsError(errno.EEXIST, "It has changed")
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(new, *owner)
        with contextlib.suppress(OSError, AttributeError):  # macOS has no such calls.
            for attribute in os.listxattr(old.fileno()):
                os.setxattr(new, attribute, os.getxattr(old.fileno(), attribute))
        os.fchmod(new, stat.S_IMODE(status.st_mode))
    return status


def _kind(path: Path) -> Kind | None:
    try:
        with opened(path.parent) as folder:
            return _kind_in(folder, path.name or ".")
    except (FileNotFoundError, NotADirectoryError):
        return None


def _kind_in(folder: int, name: str) -> Kind | None:
    try:
        return _KINDS.get(stat.S_IFMT(os.lstat(name, dir_fd=folder).st_mode), "special")
    except FileNotFoundError:
        return None


def _list(path: Path) -> Sequence[Entry]:
    with opened(path) as handle:
        folder = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle)
    try:
        with os.scandir(folder) as entries:
            return [Entry(each.name, _kind_of(each)) for each in sorted(entries, key=lambda each: each.name)]
    finally:
        os.close(folder)


def _kind_of(entry: os.DirEntry[str]) -> Kind:
    """A listing has the kinds in it, so this asks the system nothing more."""
    if entry.is_symlink():
        return "link"
    return "file" if entry.is_file() else "folder" if entry.is_dir() else "special"


def _survey(top: Path, names: frozenset[str], earlier: dict[str, _Listing]) -> dict[str, _Listing]:
    """List only the folders that have changed since the `earlier` survey."""
    listings, ahead = {}, [str(top)]
    device, settled = os.lstat(top).st_dev, time.time_ns() - _SETTLED
    while ahead:
        try:
            status = os.lstat(folder := ahead.pop())
        except OSError:
            continue
        if status.st_dev == device and stat.S_ISDIR(status.st_mode):
            stamp, listing = (status.st_ino, status.st_ctime_ns), earlier.get(folder)
            if not listing or listing.stamp != stamp:
                listing = _Listing(stamp if status.st_ctime_ns < settled else None, *_scan(folder, names))
            listings[folder] = listing
            ahead += listing.folders
    return listings


def _scan(folder: str, names: frozenset[str]) -> tuple[list[str], list[str]]:
    found, folders = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name in names:
                    found.append(entry.path)
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
    except OSError:
        return [f"{folder}/*"] * os.access(folder, os.X_OK), []
    return found, folders


def _read(path: Path, limit: int) -> bytes:
    with opened(path.parent) as folder, _regular(folder, path.name or ".") as file:
        return file.read(limit)


@contextlib.contextmanager
def _regular(folder: int, name: str) -> Iterator[BinaryIO]:
    """Opening a pipe would block, and opening a device can act on it."""
    irregular = OSError(errno.EINVAL, "It is not a regular file")
    if _kind_in(folder, name) in ("folder", "special"):
        raise irregular
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise irregular
        yield file


def apply(ctx: Context) -> None:
    ctx.provide(Fs, LocalFs())
