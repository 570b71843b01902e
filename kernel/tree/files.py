"""Remembers which files a tree has read, so that it can tell when one changes."""

import os
import time
from pathlib import Path

Stamp = tuple[int, int, int, int] | None
"""A file's times, size and inode. None if there is no such file."""


def stamp(path: Path | str) -> Stamp:
    """Return the state of a file now, without reading it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def is_settled(stamp: Stamp) -> bool:
    """Say whether any later write must change this stamp. One in the same tick of the clock need not."""
    if stamp is None:
        return False
    tick = 10**8 if stamp[0] % 10**9 else 2 * 10**9  # Some file systems keep only whole seconds.
    return stamp[0] + tick < time.time_ns()


class Files(dict[Path, Stamp]):
    """The stamp that each file had when it was last read."""

    def __init__(self) -> None:
        self._latest: dict[str, Stamp] = {}

    def latest(self, path: Path) -> Stamp:
        """Return the stamp that `changed` last saw, so that one change looks at each file once."""
        return self._latest.get(str(path))

    def note(self, path: Path) -> None:
        """Start to track a file. Call this before reading, so that a write during the read is a change."""
        self.setdefault(path.absolute(), stamp(path))

    def changed(self) -> dict[Path, Stamp]:
        """Return the files that differ from their stamps, each with its new stamp."""
        self._latest = {name: stamp(name) for name in map(str, self)}
        pairs = zip(self.items(), self._latest.values(), strict=True)
        return {path: now for (path, then), now in pairs if now != then}
