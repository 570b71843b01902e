"""Notices when a path loses its mount, as it does when a program outside the sandbox replaces the file."""

# ruff: noqa: TID251

import errno
import os
import struct

from .linux import check, libc, parents

_CHANGED_NAMES = 0x40 | 0x80 | 0x100 | 0x200
"""The inotify events for a name that is moved away, moved in, made or deleted."""
_EVENT = struct.Struct("iIII")


class Watch:
    """Looks after paths that must stay mounted over. Only the hidden ones may be missing."""

    def __init__(self, protected: list[str], hidden: list[str]) -> None:
        self._protected, self._hidden = protected, hidden
        paths = [*protected, *hidden]
        self._folders = sorted({folder for path in paths for folder in parents(path)})
        self._names = {name for path in paths for name in os.fsencode(path).split(b"/")}
        self._events = -1

    def dropped(self) -> str | None:
        """Return a path that is no longer guarded, if there is one."""
        with open("/proc/self/mountinfo", "rb") as file:
            # A hidden path that is made between these two steps is seen the next time.
            present = [path for path in self._hidden if os.path.lexists(path)]
            mounts = {line.split(b" ")[4] for line in file}
        return next((path for path in (*self._protected, *present) if _escaped(path) not in mounts), None)

    def wait(self) -> str:
        """Wait until a path is no longer guarded, and return it."""
        self._events = libc.inotify_init1(os.O_CLOEXEC)
        while True:
            watching = self._watch_folders()
            if path := self.dropped():
                return path
            if not watching:  # The user has run out of inotify's watches.
                libc.usleep(5000)
            while watching and self._names.isdisjoint(self._changed_names()):
                pass

    def _watch_folders(self) -> bool:
        for folder in self._folders:
            try:
                check(libc.inotify_add_watch(self._events, os.fsencode(folder), _CHANGED_NAMES))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR) and os.path.isdir(folder):
                    return False
        return True

    def _changed_names(self) -> list[bytes]:
        """An overflow of the queue has the empty name, which is always among ours."""
        data, offset, names = os.read(self._events, 65536), 0, []
        while offset < len(data):
            start = offset + _EVENT.size
            offset = start + _EVENT.unpack_from(data, offset)[3]
            names.append(data[start:offset].rstrip(b"\0"))
        return names


def _escaped(path: str) -> bytes:
    escaped = os.fsencode(path)
    for byte in b"\\ \t\n":
        escaped = escaped.replace(bytes([byte]), b"\\%03o" % byte)
    return escaped
