"""Gives a command Unix sockets of its own where Landlock cannot tell them from the host's.

The warden carries out each `bind` and `connect`, and never gives the kernel a path. A socket's file is only a
token for an abstract name, and those do not reach beyond the sandbox's network namespace.
"""

# ruff: noqa: TID251

import errno
import os
import stat
import struct

from .calls import AT_FDCWD, SystemCall
from .linux import check, libc, syscall

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_UNIX = struct.pack("H", 1)
"""The start of an address of the family AF_UNIX."""
_MAX_ADDRESS = 128


def possible() -> bool:
    """Say whether this kernel lets the warden borrow a command's socket, as Linux 5.6 does."""
    try:
        syscall(_PIDFD_GETFD, -1, 0, 0)
    except OSError as error:
        return error.errno == errno.EBADF
    return True


class Sockets:
    """Answers `bind` and `connect`, for sockets of every family."""

    def __init__(self) -> None:
        self._addresses: dict[tuple[int, int], bytes] = {}
        """By the device and inode of a socket's file."""

    def bind(self, call: SystemCall) -> None:
        """Bind a socket. For a path, make the file and bind an abstract name."""
        with call:
            socket, address, path = _arguments(call)
            if not path:
                check(libc.bind(socket, address, len(address)))
                return
            folder, name = call.place(AT_FDCWD, path)
            call.take_umask()
            try:
                os.mknod(name, stat.S_IFSOCK | stat.S_IMODE(os.fstat(socket).st_mode), dir_fd=folder)
            except FileExistsError:
                raise OSError(errno.EADDRINUSE, "") from None
            address = _UNIX + b"\0" + os.urandom(8).hex().encode()
            try:
                check(libc.bind(socket, address, len(address)))
            except OSError:
                os.unlink(name, dir_fd=folder)
                raise
            file = os.lstat(name, dir_fd=folder)
            self._addresses[file.st_dev, file.st_ino] = address

    def connect(self, call: SystemCall) -> None:
        """Connect a socket, which may block. A path must lead to a file that `bind` has made."""
        with call:
            socket, address, path = _arguments(call)
            if path:
                folder, name = call.place(AT_FDCWD, path)
                file = os.stat(name, dir_fd=folder)
                if not (address := self._addresses.get((file.st_dev, file.st_ino), b"")):
                    raise OSError(errno.ECONNREFUSED, "")
            check(libc.connect(socket, address, len(address)))


def _arguments(call: SystemCall) -> tuple[int, bytes, bytes]:
    """Return the caller's socket, the address that it gave, and the path in that if there is one."""
    descriptor, pointer, size = call.arguments[:3]
    if (size := size & 0xFFFFFFFF) > _MAX_ADDRESS:
        raise OSError(errno.EINVAL, "")
    process = call.hold(syscall(_PIDFD_OPEN, int(call.status(b"Tgid")), 0))
    socket, address = call.hold(syscall(_PIDFD_GETFD, process, descriptor, 0)), call.read(pointer, size)
    return socket, address, address[2:].partition(b"\0")[0] if address.startswith(_UNIX) else b""
