"""The system calls of a command that seccomp hands to the warden, which carries them out in its place.

What a call points to is read once, and the kernel never resumes the call. So it cannot change after a check.
"""

# ruff: noqa: TID251

import ctypes
import errno
import os
import struct

from .linux import libc, syscall

AT_FDCWD = -100
_RECEIVE, _SEND = ctypes.c_ulong(0xC0502100), ctypes.c_ulong(0xC0182101)
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_MAX_PATH = 4096


def intercept(program: bytes, numbers: dict[str, int]) -> int:
    """Put this thread under a seccomp filter, and return the descriptor on which its calls arrive."""
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    try:
        return syscall(numbers["seccomp"], _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, header)
    except OSError:  # Linux before 5.19 does not know the second flag.
        return syscall(numbers["seccomp"], _SET_FILTER, _NEW_LISTENER, header)


def receive(listener: int, names: dict[int, str]) -> "SystemCall | None":
    """Take the next call. There is none if its caller has been killed meanwhile."""
    buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
    if libc.ioctl(listener, _RECEIVE, buffer) < 0:
        return None
    key, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
    return SystemCall(listener, key, f"/proc/{thread}", names[number], arguments)


class SystemCall:
    """One call that waits. Leaving a `with` block on it gives the caller success, or the error raised."""

    def __init__(self, listener: int, key: int, process: str, name: str, arguments: list[int]) -> None:
        self.name, self.arguments = name, arguments
        self._listener, self._key, self._process = listener, key, process
        self._held: list[int] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        failure = (getattr(error, "errno", None) or errno.EFAULT) if error else 0
        while self._held:
            os.close(self._held.pop())
        libc.ioctl(self._listener, _SEND, struct.pack("QqiI", self._key, 0, -failure, 0))
        return True

    def hold(self, descriptor: int) -> int:
        """Close a descriptor when the call is answered."""
        self._held.append(descriptor)
        return descriptor

    def read(self, address: int, size: int) -> bytes:
        """Return a piece of the caller's memory."""
        return os.pread(self._open("mem", os.O_RDONLY), size, address)

    def status(self, field: bytes) -> bytes:
        """Return a field of the caller's status, such as its umask."""
        return os.read(self._open("status", os.O_RDONLY), 512).partition(b"\n%s:" % field)[2].split()[0]

    def take_umask(self) -> None:
        """Make new files as the caller would."""
        os.umask(int(self.status(b"Umask"), 8))

    def place_at(self, start: int, address: int) -> tuple[int, bytes]:
        """Return the folder and the last name of the path at an address."""
        path, ended, _ = self.read(address, _MAX_PATH).partition(b"\0")
        if not path or not ended:
            raise OSError(errno.ENAMETOOLONG if path else errno.ENOENT, "")
        return self.place(start, path)

    def place(self, start: int, path: bytes) -> tuple[int, bytes]:
        """Return the folder and the last name of a path that leads from the caller's descriptor `start`."""
        for own, meaning in ((b"/proc/self/", "/"), (b"/proc/thread-self/", "/"), (b"/dev/fd/", "/fd/")):
            if path.startswith(own):
                path = (self._process + meaning).encode() + path.removeprefix(own)
        start = ctypes.c_int(start).value
        base = "root" if path.startswith(b"/") else "cwd" if start == AT_FDCWD else f"fd/{start}"
        path = path.lstrip(b"/") or b"."
        split = path.rstrip(b"/").rfind(b"/") + 1
        folder = self._open(base, os.O_PATH)
        return self.hold(os.open(path[:split], os.O_PATH, dir_fd=folder)) if split else folder, path[split:]

    def _open(self, name: str, flags: int) -> int:
        return self.hold(os.open(f"{self._process}/{name}", flags))
