"""Puts files back, each only if it is still as the snapshot has it."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from snaffle.plugins.workspace.undo.snapshots import Change, Version

_FILE, _PROGRAM, _LINK = "100644", "100755", "120000"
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
            elif (now := _version_of(file)) == change.before:
                continue
            elif now != change.after:
                left[change.path] = "changed since"
            elif change.before:
                _write(file, change.before.mode, contents[change.before.blob])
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
        return Version(_LINK, digest.hexdigest())
    if not stat.S_ISREG(info.st_mode):
        return _OTHER
    with file.open("rb") as opened:
        hashlib.file_digest(opened, lambda: digest)
    return Version(_PROGRAM if info.st_mode & stat.S_IXUSR else _FILE, digest.hexdigest())


def _write(file: Path, mode: str, content: bytes) -> None:
    """Replace the file in one step. One that exists keeps who may read and write it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".snaffle-{os.urandom(8).hex()}")
    try:
        if mode == _LINK:
            os.symlink(content, draft)
        else:
            with draft.open("xb") as opened:
                rights = (file if file.is_file() and not file.is_symlink() else draft).stat().st_mode & 0o666
                draft.chmod(rights | (rights & 0o444) >> 2 if mode == _PROGRAM else rights)
                opened.write(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _delete(file: Path, workspace: Path) -> None:
    """Delete a file, and the folders that this leaves empty."""
    file.unlink()
    with contextlib.suppress(OSError):
        for folder in file.relative_to(workspace).parents[:-1]:
            (workspace / folder).rmdir()
