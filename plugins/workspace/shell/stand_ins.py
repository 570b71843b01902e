"""Keeps the place of a protected path that does not exist, as only what exists can be mounted over.

A stand-in is known by its date. Removing it would undo the mounts of every sandbox, in other Snaffles too, so
each holds a shared lock on it and the last removes it. One that a crash left goes after the next command.
The folder is locked while a stand-in is made, taken up or removed, so that nobody meets half of one.
"""

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from snaffle.support.descriptors import opened

_DATE = 315_619_200 * 10**9
"""The start of 2 January 1980, in nanoseconds."""
_PATIENCE = 1
"""Seconds to wait for a folder's lock. Snaffles hold it for an instant, but another program may keep it."""


@contextlib.contextmanager
def held(path: Path, content: bytes | None) -> Iterator[int | None]:
    """Give a descriptor of `path`, or of a stand-in. None means that no command could create it either."""
    with opened(path.parent) as folder, contextlib.ExitStack() as stack:
        descriptor = None
        with _locked(folder):
            if _ensure(folder, path.name, content):
                is_stand_in = os.lstat(path.name, dir_fd=folder).st_mtime_ns == _DATE
                flags = os.O_RDONLY | os.O_NONBLOCK if is_stand_in else os.O_PATH
                descriptor = os.open(path.name, flags | os.O_NOFOLLOW, dir_fd=folder)
                stack.callback(os.close, descriptor)
                if stat.S_ISLNK(os.fstat(descriptor).st_mode):
                    raise OSError(errno.ESTALE, f"{path} changed while the sandbox was set up")
                if is_stand_in:
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    stack.callback(_release, folder, path.name, descriptor, content)
        yield descriptor


@contextlib.contextmanager
def _locked(folder: int) -> Iterator[None]:
    """Go on without the lock if it cannot be had. At worst, the warden then ends a command."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, lock := os.open(".", os.O_RDONLY, dir_fd=folder))
            deadline = time.monotonic() + _PATIENCE
            while not _try_lock(lock) and time.monotonic() < deadline:
                time.sleep(0.001)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(folder: int, name: str, descriptor: int, content: bytes | None) -> None:
    with _locked(folder), contextlib.suppress(OSError):
        if _try_lock(descriptor):
            _remove(folder, name, descriptor, content)
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _ensure(folder: int, name: str, content: bytes | None) -> bool:
    try:
        if content is None:
            os.mkdir(name, 0o700, dir_fd=folder)
        else:
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as new:
                new.write(content)
    except FileExistsError:
        return True
    except OSError as error:
        # A command could change the mode of a folder that the user owns.
        foreign = isinstance(error, PermissionError) and os.fstat(folder).st_uid != os.getuid()
        if foreign or error.errno == errno.EROFS:
            return False
        raise
    os.utime(name, ns=(_DATE, _DATE), dir_fd=folder, follow_symlinks=False)
    return True


def _remove(folder: int, name: str, descriptor: int, content: bytes | None) -> None:
    status = os.lstat(name, dir_fd=folder)
    if status.st_mtime_ns != _DATE or not os.path.samestat(status, os.fstat(descriptor)):
        return
    if stat.S_ISDIR(status.st_mode):
        os.rmdir(name, dir_fd=folder)
    elif os.pread(descriptor, 100, 0) == content:
        os.unlink(name, dir_fd=folder)
