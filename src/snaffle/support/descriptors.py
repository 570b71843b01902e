"""Opens this machine's paths one name at a time, so that no link swapped in on the way is followed."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_HANDLE = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW


@contextlib.contextmanager
def opened(path: Path, *, make_folders: bool = False) -> Iterator[int]:
    """Give a descriptor that stands for a resolved path. Raises `ELOOP` if it is no longer resolved."""
    if not path.is_absolute() or ".." in path.parts:
        raise OSError(errno.EINVAL, "The path is not resolved")
    descriptor = os.open("/", _HANDLE)
    try:
        for name in path.parts[1:]:
            if make_folders:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            parent, descriptor = descriptor, os.open(name, _HANDLE, dir_fd=descriptor)
            os.close(parent)
            if stat.S_ISLNK(os.fstat(descriptor).st_mode):
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        yield descriptor
    finally:
        os.close(descriptor)
