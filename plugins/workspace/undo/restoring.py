"""Puts files back, each only if it is still as the snapshot has it."""

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from snaffle.plugins.workspace.undo.permissions import folders_of
from snaffle.plugins.workspace.undo.snapshots import FILE, LINK, PROGRAM, Change, Version

_OTHER = Version("", "")
"""Something that no snapshot holds, such as a folder."""


def restore(workspace: Path, changes: Sequence[Change], contents: Mapping[str, bytes]) -> dict[str, str]:
    """Take each file from `after` to `before`. Returns, by path, why any was left alone."""
    left = {}
    for change in sorted(changes, key=lambda change: change.before is not None):  # Deletions make room.
        file = workspace / change.path
        try:
            if file.parent.resolve() != file.parent:
                left[change.path] = "its folder is now a link"
            elif (now := _version_of(file)) != change.after:
                if now != change.before:
                    left[change.path] = "changed since"
            elif before := change.before:
                for folder, permissions in zip(folders_of(change.path), change.folders, strict=True):
                    _make_folder(workspace / folder, permissions)
                _write(file, before.mode, _permissions(before, change.after, now), contents[before.blob])
            elif change.in_bare_folder:
                file.unlink()
            else:
                _delete(file, workspace)
        except OSError as error:
            left[change.path] = error.strerror or "cannot be written"
    return left


def _version_of(file: Path) -> Version | None:
    try:
        info = file.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    digest = hashlib.sha1(b"blob %d\0" % info.st_size, usedforsecurity=False)
    if stat.S_ISLNK(info.st_mode):
        digest.update(os.fsencode(os.readlink(file)))
        return Version(LINK, digest.hexdigest())
    if stat.S_ISDIR(info.st_mode) and all(
        each.is_dir() and not each.is_symlink() for each in file.rglob("*")
    ):
        return None  # To git, empty folders are nothing.
    if not stat.S_ISREG(info.st_mode):
        return _OTHER
    with file.open("rb") as opened:
        hashlib.file_digest(opened, lambda: digest)
    return Version(PROGRAM if info.st_mode & stat.S_IXUSR else FILE, digest.hexdigest(), info.st_mode & 0o777)


def _permissions(before: Version, after: Version | None, now: Version | None) -> int:
    """Return those that the file had, unless the user has chosen others since the turn."""
    if after and now and now.mode != LINK and now.permissions != after.permissions:
        return now.permissions
    return before.permissions


def _make_folder(folder: Path, permissions: int) -> None:
    if not folder.exists():
        folder.mkdir(0o700)
        inherited = folder.stat().st_mode & stat.S_ISGID
        folder.chmod(permissions | inherited | stat.S_IRWXU)  # Its files have yet to be written.


def _write(file: Path, mode: str, permissions: int, content: bytes) -> None:
    """Replace the file in one step. One that exists keeps its owner, as far as the user may set that."""
    draft = file.with_name(f".snaffle-{os.urandom(8).hex()}")
    try:
        if mode == LINK:
            os.symlink(content, draft)
        else:
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as opened:
                with contextlib.suppress(OSError):
                    os.fchown(opened.fileno(), (old := file.lstat()).st_uid, old.st_gid)
                os.fchmod(opened.fileno(), permissions)
                opened.write(content)
        for folder, _, _ in () if file.is_symlink() else os.walk(file, topdown=False):
            os.rmdir(folder)  # Empty ones may have taken the file's place.
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _delete(file: Path, workspace: Path) -> None:
    """Delete a file, and the folders that this leaves empty."""
    file.unlink()
    with contextlib.suppress(OSError):
        for folder in file.relative_to(workspace).parents[:-1]:
            (workspace / folder).rmdir()
