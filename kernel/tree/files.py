"""Remembers which files a tree has read, so that it can tell when one changes."""

from pathlib import Path

Stamp = tuple[int, int, int, int] | None
"""Differs after any write. None if there is no such file."""


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


class Files(dict[Path, Stamp]):
    def note(self, path: Path) -> None:
        """Start to track a file. Call this before reading, so that a write during the read is a change."""
        self.setdefault(path.absolute(), stamp(path))

    def changed(self) -> dict[Path, Stamp]:
        return {path: now for path, then in self.items() if (now := stamp(path)) != then}
