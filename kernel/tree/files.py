"""Remembers which files a tree has read, so that it can tell when one changes."""

from pathlib import Path

Stamp = tuple[int, int, int, int] | None
"""Differs after any write. None if there is no such file."""


def stamp(path: Path) -> Stamp:
    """Return the state of a file now, without reading it."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


class Files(dict[Path, Stamp]):
    """The stamp that each file had when it was last read."""

    def note(self, path: Path) -> None:
        """Start to track a file. Call this before reading, so that a write during the read is a change."""
        self.setdefault(path.absolute(), stamp(path))

    def changed(self) -> dict[Path, Stamp]:
        """Return the files that differ from their stamps, each with its new stamp."""
        return {path: now for path, then in self.items() if (now := stamp(path)) != then}
