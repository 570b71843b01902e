"""Shows a download: as a bar on a terminal, and elsewhere as a notice at each quarter."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class DownloadProgress:
    """Shows one download. Where there is no terminal, it speaks through `tell`."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._quarters = 0
        self._bar: Progress | None = None

    def show(self, done: int, total: int) -> None:
        """Show that `done` of `total` bytes have come."""
        if sys.stderr.isatty():
            self._bar = self._bar or _open_bar()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=True)
        elif (quarters := 4 * done // total) > self._quarters:
            self._quarters = quarters
            self._tell(f"Downloaded {100 * done // total}%.")

    def close(self) -> None:
        """Take the bar off the terminal."""
        if self._bar:
            self._bar.stop()
            self._bar = None


def _open_bar() -> Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=None)
    bar.start()
    return bar
