"""Carries out a command's `mkdir` and `rename` calls, which seccomp hands to the warden.

The warden has the command's own mounts and rights, so the result is the same. But it learns which folders are
the command's, and it can save a harmless change to a repository's read-only config.
"""

# ruff: noqa: TID251

import errno
import os
import stat

from .calls import AT_FDCWD, SystemCall
from .linux import syscall


class Folders:
    """Answers the intercepted calls. `configs` has a writable descriptor for each repository's config."""

    def __init__(self, renameat2: int, reports: int, configs: dict[str, int], git: str) -> None:
        self._renameat2, self._reports, self._configs, self._git = renameat2, reports, configs, git
        self.refusal = ""
        """Why a change to a config was refused, if one was."""

    def answer(self, call: SystemCall) -> None:
        """Carry out one call, and give the caller the result."""
        (first, second, third, fourth, fifth, _), place = call.arguments, call.place_at
        with call:
            if call.name == "mkdir":
                self._make(call, *place(AT_FDCWD, first), second)
            elif call.name == "mkdirat":
                self._make(call, *place(first, second), third)
            elif call.name == "rename":
                self._move(call, *place(AT_FDCWD, first), *place(AT_FDCWD, second), 0)
            else:
                flags = fifth if call.name == "renameat2" else 0
                self._move(call, *place(first, second), *place(third, fourth), flags)

    def _make(self, call: SystemCall, folder: int, name: bytes, mode: int) -> None:
        call.take_umask()
        os.mkdir(name, mode & 0o7777, dir_fd=folder)
        if name.rstrip(b"/").lower() in (b".git", b"refs"):
            self._report(folder, name)

    def _move(
        self, call: SystemCall, old_folder: int, old: bytes, folder: int, name: bytes, flags: int
    ) -> None:
        if (old, name) == (b"config.lock", b"config") and (path := _path(folder, name)) in self._configs:
            draft = call.hold(os.open(old, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=old_folder))
            self._save_config(path, draft)
            os.unlink(old, dir_fd=old_folder)
            return
        syscall(self._renameat2, old_folder, old, folder, name, flags)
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

    def _report(self, folder: int, name: bytes) -> None:
        os.write(self._reports, os.fsencode(_path(folder, name)) + b"\0")


def _path(folder: int, name: bytes) -> str:
    return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(name.rstrip(b"/")))
