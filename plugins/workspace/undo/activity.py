"""Tells a turn's changes from other people's, by whether one of its tools was running at the time."""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from snaffle.plugins.workspace.undo.permissions import folders_of

SLACK = 0.1
"""Seconds by which the date of a file may differ from the clock."""
_COARSE_SLACK = 2
"""The same, on a file system that keeps no fractions of a second."""


class Activity:
    """When a turn's calls that may write were running, with those of its subagents and its jobs."""

    def __init__(self, workspace: Path) -> None:
        self._workspace, self._since = workspace, time.time()
        self._spans: list[list[float]] = []
        self._overwritten: set[str] = set()
        """The files that someone changed, and that a tool then changed again."""

    @contextlib.contextmanager
    def running(self, target: str | None) -> Iterator[None]:
        """Count the block as a call. `target` is the file that it will change, if that is known."""
        if target and self._between_calls([file := self._workspace / target]):
            self._overwritten.add(os.path.relpath(file, self._workspace))
        self._spans.append(span := [time.time(), math.inf])
        try:
            yield
        finally:
            span[1] = time.time()

    def changed_by_others(self, changed: Iterable[str]) -> Iterator[str]:
        """Yield those of the changed files that hold a change which is not the turn's."""
        for path in changed:
            # A file that came with its folder keeps its own date, so the folder's counts.
            places = (self._workspace / each for each in (path, *reversed(folders_of(path))))
            if path in self._overwritten or self._between_calls(places):
                yield path

    def _between_calls(self, places: Iterable[Path]) -> bool:
        """Say whether the first of the places to have changed in this turn did so while no call ran."""
        with contextlib.suppress(OSError):  # To bring a deleted file back destroys nothing.
            for place in places:
                if (when := place.lstat().st_ctime) >= self._since:
                    slack = _COARSE_SLACK if when.is_integer() else SLACK
                    return not any(start - slack <= when <= end + slack for start, end in self._spans)
        return False
