"""Who may read and write each file and folder of a snapshot. Git stores only whether a file is a program."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from snaffle.kernel.atomic import write_atomically


def permissions_of(path: str, unusual: Mapping[str, int], usual: int, *, program: bool) -> int:
    """Return a path's permissions, given those of a plain new file. A folder counts as a program."""
    return unusual.get(path, usual | (usual & 0o444) >> 2 if program else usual)


def folders_of(path: str) -> list[str]:
    """Return the folders that lead to a relative path, from the top down."""
    return [path[:index] for index, letter in enumerate(path) if letter == "/"]


def find_unusual(record: Path, workspace: Path, usual: int, changed: Collection[str]) -> dict[str, int]:
    """Look at the `changed` files, update the `record`, and return all permissions that are not the usual.

    The record also names what to look at again, as git would miss its `chmod`: the folders, and the files
    that have only just changed, since the index has dates in whole seconds.
    """
    unusual: dict[str, int] = {}
    again, earlier, settled = [], [], time.time() - 2
    with contextlib.suppress(FileNotFoundError):
        unusual, earlier = json.loads(record.read_bytes())
    holders = {path[: path.rfind("/") + 1] for path in changed}
    for path in {*changed, *earlier, *(folder for holder in holders for folder in folders_of(holder))}:
        unusual.pop(path, None)
        try:
            info = os.lstat(f"{workspace}/{path}")
        except OSError:
            continue
        is_folder, now = stat.S_ISDIR(info.st_mode), info.st_mode & 0o777
        expected = permissions_of(path, {}, usual, program=is_folder or bool(now & stat.S_IXUSR))
        if now != expected and not stat.S_ISLNK(info.st_mode):
            unusual[path] = now
        if is_folder or info.st_ctime > settled:
            again.append(path)
    write_atomically(record, json.dumps([unusual, again]).encode())
    return unusual
