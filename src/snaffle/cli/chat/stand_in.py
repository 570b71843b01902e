"""The editor's input and output. What the program prints meanwhile appears above it, in whole lines."""

import io
import threading
from collections.abc import Callable
from typing import Any, TextIO

from prompt_toolkit.application import Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.input.posix_utils import PosixStdinReader
from prompt_toolkit.output.vt100 import Vt100_Output

_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"


class WholePastes(PosixStdinReader):
    """Holds a paste back until its end. Given each piece, prompt_toolkit would search it all again."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        super().__init__(descriptor, encoding=encoding)
        self._held: list[str] = []
        self._seam = ""
        """The end of what has been read, as a mark can come in two pieces."""

    def read(self, count: int = 4096) -> str:
        """Return what has been typed or pasted, which may be nothing yet."""
        text = self._seam + (piece := super().read(count))
        start, end = text.rfind(_PASTE_START), text.rfind(_PASTE_END)
        pasting = start > end or (bool(self._held) and end < 0)
        self._seam = text[1 - len(_PASTE_END) :]
        self._held.append(piece)
        if pasting:
            return ""
        whole, self._held = "".join(self._held), []
        return whole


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
