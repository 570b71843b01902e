"""Files that one holder at a time may have, across processes. The system frees those of one that dies."""

import contextlib
import fcntl
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_held: set["LockedFile"] = set()


class LockedFile:
    """An open file and its lock. Raises `BlockingIOError` if someone else has it.

    The holder may delete the file before closing it. A new file is owner-only.
    """

    def __init__(self, path: Path, *, create: bool = False) -> None:
        while True:
            self.fd = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
            _held.add(self)
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(self.fd).st_nlink:
                    break
            except OSError:
                self.abandon()
                raise
            self.abandon()  # Its last holder deleted it a moment ago.
        _make_room(self.fd)

    @property
    def closed(self) -> bool:
        """True after `close`, and in a forked child."""
        return self not in _held

    def close(self) -> None:
        """Free the lock, even if a child that is about to exec still has the file open."""
        if not self.closed:
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        self.abandon()

    def abandon(self) -> None:
        """Close this process's descriptor, and leave the lock to any process that shares it."""
        if not self.closed:
            _held.remove(self)
            os.close(self.fd)


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Wait for a folder's lock, and hold it for a short job. This blocks, so call it in a thread."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)


def _make_room(fd: int) -> None:
    """Each open session holds a descriptor, and the usual soft limit on those is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * fd and soft != hard:
        with contextlib.suppress(OSError, ValueError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * soft, hard) if hard > 0 else 4 * soft, hard))


def _leave_to_parent() -> None:
    """A forked child shares our locks, and would keep them after we die."""
    for file in list(_held):
        file.abandon()


os.register_at_fork(after_in_child=_leave_to_parent)
