"""Who may read and write each file and folder of a snapshot. Git stores only whether a file is a program."""

import contextlib
import json
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

_SECOND = 10**9


def permissions_of(path: str, unusual: Mapping[str, int], usual: int, *, program: bool) -> int:
    """Return a path's permissions, given those of a plain new file. A folder counts as a program."""
    return unusual.get(path, usual | (usual & 0o444) >> 2 if program else usual)


def find_unusual(
    record: Path, workspace: Path, usual: int, paths: Iterable[str], started: int
) -> dict[str, int]:
    """Look at `paths` again, update the `record`, and return all the permissions that are not the usual.

    Git's index has the dates of files in whole seconds, so it would miss a `chmod` of one that changed
    just before the snapshot `started`. The record names those, to be looked at next time.
    """
    unusual: dict[str, int] = {}
    recent, earlier = [], []
    with contextlib.suppress(FileNotFoundError, ValueError):
        unusual, earlier = json.loads(record.read_bytes())
    for path in {*paths, *earlier}:
        unusual.pop(path, None)
        try:
            info = os.lstat(f"{workspace}/{path}")
        except OSError:
            continue
        is_folder, now = stat.S_ISDIR(info.st_mode), info.st_mode & 0o777
        expected = permissions_of(path, {}, usual, program=is_folder or bool(now & stat.S_IXUSR))
        if now != expected and not stat.S_ISLNK(info.st_mode):
            unusual[path] = now
        if not is_folder and info.st_ctime_ns > started - 2 * _SECOND:
            recent.append(path)
    record.write_text(json.dumps([unusual, recent]))
    return unusual
