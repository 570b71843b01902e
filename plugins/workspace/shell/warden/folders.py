"""Carries out a command's `mkdir` and `rename` calls, which seccomp hands to the warden.

The warden has the command's own mounts and rights, so the result is the same. But it learns which folders are
the command's, and it can save a harmless change to a repository's read-only config.
"""

# ruff: noqa: TID251

import ctypes
import errno
import os
import stat
import struct

from .linux import libc, syscall

_RECEIVE, _SEND = ctypes.c_ulong(0xC0502100), ctypes.c_ulong(0xC0182101)
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_AT_FDCWD, _MAX_PATH = -100, 4096


def intercept(program: bytes, calls: dict[str, int]) -> int:
    """Put this thread under a seccomp filter, and return the descriptor on which its calls arrive."""
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    try:
        return syscall(calls["seccomp"], _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, header)
    except OSError:  # Linux before 5.19 does not know the second flag.
        return syscall(calls["seccomp"], _SET_FILTER, _NEW_LISTENER, header)


class Folders:
    """Answers the intercepted calls. `configs` has a writable descriptor for each repository's config."""

    def __init__(self, calls: dict[str, int], reports: int, configs: dict[str, int], git: str) -> None:
        self._calls, self._names = calls, {number: name for name, number in calls.items()}
        self._reports, self._configs, self._git = reports, configs, git
        self._opened: list[int] = []
        self.refusal = ""
        """Why a change to a config was refused, if one was."""

    def answer(self, listener: int) -> None:
        """Take one call, carry it out, and give the caller the result."""
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        if libc.ioctl(listener, _RECEIVE, buffer) < 0:
            return
        key, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
        failure = 0
        try:
            self._carry_out(f"/proc/{pid}", self._names[number], arguments)
        except Exception as error:
            failure = getattr(error, "errno", None) or errno.EFAULT
        while self._opened:
            os.close(self._opened.pop())
        libc.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, -failure, 0))

    def _carry_out(self, process: str, call: str, arguments: list[int]) -> None:
        first, second, third, fourth, fifth, _ = arguments
        if call == "mkdir":
            self._make(process, *self._place(process, _AT_FDCWD, first), second)
        elif call == "mkdirat":
            self._make(process, *self._place(process, first, second), third)
        elif call == "rename":
            self._move(*self._place(process, _AT_FDCWD, first), *self._place(process, _AT_FDCWD, second), 0)
        else:
            flags = fifth if call == "renameat2" else 0
            self._move(*self._place(process, first, second), *self._place(process, third, fourth), flags)

    def _make(self, process: str, folder: int, name: bytes, mode: int) -> None:
        status = os.read(self._open(f"{process}/status", os.O_RDONLY), 256)
        os.umask(int(status.partition(b"\nUmask:")[2].split()[0], 8))
        os.mkdir(name, mode & 0o7777, dir_fd=folder)
        if name.rstrip(b"/").lower() in (b".git", b"refs"):
            self._report(folder, name)

    def _move(self, old_folder: int, old: bytes, folder: int, name: bytes, flags: int) -> None:
        if (old, name) == (b"config.lock", b"config") and (path := _path(folder, name)) in self._configs:
            self._save_config(path, self._open(old, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, old_folder))
            os.unlink(old, dir_fd=old_folder)
            return
        syscall(self._calls["renameat2"], old_folder, old, folder, name, flags)
        for place in ((folder, name), (old_folder, old)):  # The two may have been exchanged.
            try:
                if stat.S_ISDIR(os.lstat(place[1], dir_fd=place[0]).st_mode):
                    self._report(*place)
            except OSError:
                continue

    def _save_config(self, path: str, draft: int) -> None:
        """Write in place, since a rename would take the file's mount from every other sandbox."""
        from .git_config import forbidden_change

        config = self._configs[path]
        old, new = (os.pread(each, os.fstat(each).st_size, 0) for each in (config, draft))
        if setting := forbidden_change(self._git, old, new):
            self.refusal = f"The sandbox refused a change to {setting} in {path}."
            raise OSError(errno.EPERM, self.refusal)
        # Blank lines keep the file valid for a reader who comes between these two steps.
        os.pwrite(config, new.ljust(len(old), b"\n"), 0)
        os.ftruncate(config, len(new))

    def _place(self, process: str, start: int, address: int) -> tuple[int, bytes]:
        """Return the folder and the last name of a path. It is read once, so it cannot change meanwhile."""
        memory = self._open(f"{process}/mem", os.O_RDONLY)
        path, ended, _ = os.pread(memory, _MAX_PATH, address).partition(b"\0")
        if not path or not ended:
            raise OSError(errno.ENAMETOOLONG if path else errno.ENOENT, "")
        for own, meaning in ((b"/proc/self/", "/"), (b"/proc/thread-self/", "/"), (b"/dev/fd/", "/fd/")):
            if path.startswith(own):
                path = (process + meaning).encode() + path.removeprefix(own)
        start = ctypes.c_int(start).value
        base = "root" if path.startswith(b"/") else "cwd" if start == _AT_FDCWD else f"fd/{start}"
        path = path.lstrip(b"/") or b"."
        split = path.rstrip(b"/").rfind(b"/") + 1
        folder = self._open(f"{process}/{base}", os.O_PATH)
        return self._open(path[:split], os.O_PATH, folder) if split else folder, path[split:]

    def _open(self, path: str | bytes, flags: int, folder: int | None = None) -> int:
        self._opened.append(os.open(path, flags, dir_fd=folder))
        return self._opened[-1]

    def _report(self, folder: int, name: bytes) -> None:
        os.write(self._reports, os.fsencode(_path(folder, name)) + b"\0")


def _path(folder: int, name: bytes) -> str:
    return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(name.rstrip(b"/")))
