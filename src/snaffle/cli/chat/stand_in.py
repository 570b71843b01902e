"""Lets the program print while the editor is on the screen. Whole lines appear above it."""

import io
import threading
from collections.abc import Callable
from typing import Any, TextIO

from prompt_toolkit.application import Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.output.vt100 import Vt100_Output


class FrameOutput(Vt100_Output):
    """Sends each redraw in one write, so that nothing flickers and a paste is marked as one throughout."""

    def __init__(self, stream: TextIO, size: Callable[[], Size], term: str | None) -> None:
        super().__init__(stream, size, term, enable_cpr=False)
        self.in_frame = False

    def flush(self) -> None:
        """Send what was written, unless a redraw is under way."""
        if not self.in_frame:
            super().flush()


class StandIn(io.TextIOBase):
    """Takes the place of stdout and stderr. Any thread may write to it.

    prompt_toolkit's own stand-in lets the terminal echo while it prints, which garbles what is being typed.
    """

    encoding = "utf-8"

    def __init__(self, app: Application[None], output: FrameOutput) -> None:
        self._app, self._output = app, output
        self._lock = threading.RLock()
        self._pieces: list[str] = []
        app.before_render += self._begin_frame
        app.after_render += self._end_frame

    def write(self, text: str) -> int:
        """Keep text for the next redraw."""
        if not isinstance(text, str):  # That is how click tells a text stream from a binary one.
            raise TypeError(f"write() takes a string, not {type(text).__name__}.")
        with self._lock:
            self._pieces.append(text)
        self._app.invalidate()
        return len(text)

    def isatty(self) -> bool:
        """Say that it is a terminal, so that colours are kept."""
        return True

    def fileno(self) -> int:
        """Return the terminal's descriptor."""
        return self._output.fileno()

    def take(self, *, whole_lines: bool) -> str:
        """Return and forget what has been written."""
        with self._lock:
            text = "".join(self._pieces)
            end = text.rfind("\n") + 1 if whole_lines else len(text)
            self._pieces = [text[end:]]
        return text[:end]

    def _begin_frame(self, app: Application[Any]) -> None:
        self._output.in_frame = True
        if text := self.take(whole_lines=True):
            app.renderer.erase()
            self._output.write_raw(text)

    def _end_frame(self, app: Application[Any]) -> None:
        self._output.in_frame = False
        self._output.flush()
