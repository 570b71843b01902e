"""A program's output as a terminal would show it: without colour codes, and with only the last redraw.

Time is linear in the output, and memory is bounded. A terminal emulator such as pyte keeps a cell for each
character, which is too slow for megabytes, and would break long lines and expand tabs.
"""

import re

HEIGHT = 200
"""Lines that the cursor can go back over. Earlier ones have scrolled away, and no longer change."""
WIDTH = 4096
"""Characters at the end of a line that can still be redrawn."""
_MARGIN = 500
"""How far to the right the cursor can jump over blank space."""

_MOVE = r"\x1b\[([0-9;]{0,12})([A-HJKfsu])|\x1b([78Mc])|([\r\x08])"
_CODE = re.compile(
    rf"(?!{_MOVE})(?:\x07"
    r"|\x1b\[[0-?]{0,200}[ -/]{0,2}[@-~]"  # Colours, modes and queries.
    r"|\x1b[\]P^_X][^\x07\x1b\n]{0,4000}(?:\x07|\x1b\\)"  # Titles and the targets of links.
    r"|\x1b[ -/]{0,2}[0-~]|\x1b)"
)
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,200}[ -/]{0,2}|[\]P^_X][^\x07\x1b\n]{0,4000}\x1b?|[ -/]{0,2})\Z")
_MOVES = re.compile(_MOVE)


def as_shown(output: str) -> str:
    """Return what a terminal would show of this output. Mask it afterwards, as its parts may have joined."""
    screen = Screen()
    return screen.feed(CodeFilter().feed(output)) + screen.end()


class CodeFilter:
    """Takes the escape codes out of a stream, but for those that move the cursor or erase."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str) -> str:
        """Return the next piece without its codes. A code that is cut off waits for the next piece."""
        text, self._held = self._held + text, ""
        if "\x1b" not in text and "\x07" not in text:
            return text
        if unfinished := _UNFINISHED.search(text, max(len(text) - WIDTH, 0)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        return _CODE.sub("", text)


class Screen:
    """Carries out the returns, moves and erasures in text that has passed a `CodeFilter`."""

    def __init__(self) -> None:
        self._lines = [""]
        self._row = self._column = 0
        self._saved = (0, 0)
        self._redrawn = False
        """Whether the cursor's line was written over, which programs pad with spaces."""
        self._paged = False
        """Whether a program has taken over the whole screen."""
        self._settled: list[str] = []
        self._cut = ""
        """The start of a code whose rest has yet to come."""

    def feed(self, text: str) -> str:
        """Take more output, and return the text that nothing can change any more."""
        text, self._cut = self._cut + text, ""
        if "\r" in text:  # One character is found many times faster than two.
            text = text.replace("\r\n", "\n")
        start = 0
        if "\r" in text or "\x1b" in text or "\x08" in text:
            if unfinished := _UNFINISHED.search(text, max(len(text) - 16, 0)):
                text, self._cut = text[: unfinished.start()], unfinished[0]
            for move in _MOVES.finditer(text):
                self._print(text[start : move.start()])
                self._obey(move[2] or move[3] or move[4], move[1] or "")
                start = move.end()
        self._print(text[start:])
        settled, self._settled = "".join(self._settled), []
        return settled

    def end(self) -> str:
        """Return the rest, once the output has ended."""
        self._go(self._row, 0)
        while len(self._lines) > self._row + 1 and self._lines[-2:] == ["", ""]:
            self._lines.pop()
        return "\n".join(self._lines)

    def _print(self, text: str) -> None:
        start = 0
        while (end := text.find("\n", start)) >= 0:
            self._write(text[start:end])
            self._go(self._row + 1, 0)
            start = end + 1
            if self._row == len(self._lines) - 1 and not self._lines[-1]:
                # There is nothing to write over, so all the whole lines are added at once.
                self._lines[-1:] = text[start:].rsplit("\n", HEIGHT)
                text, start = self._lines[-1], 0
                self._lines[-1], self._row = "", len(self._lines) - 1
                self._settle(len(self._lines) - HEIGHT)
        self._write(text[start:])

    def _write(self, text: str) -> None:
        if not text:
            return
        line, start = self._lines[self._row], self._column
        self._redrawn |= start < len(line)
        self._column += len(text)
        self._lines[self._row] = line = line[:start].ljust(start) + text + line[self._column :]
        if self._column > 2 * WIDTH:
            self._settle(self._row)
            self._settled.append(line[: self._column - WIDTH])
            self._lines[0], self._column = line[self._column - WIDTH :], WIDTH

    def _go(self, row: int, column: int) -> None:
        if self._redrawn:
            self._lines[self._row], self._redrawn = self._lines[self._row].rstrip(" "), False
        self._row = max(row, 0)
        self._lines += [""] * (self._row + 1 - len(self._lines))
        self._column = max(min(column, max(len(self._lines[self._row]), _MARGIN)), 0)
        self._settle(min(len(self._lines) - HEIGHT, self._row))

    def _settle(self, count: int) -> None:
        """Let the first lines scroll away."""
        if count > 0:
            self._settled.append("\n".join(self._lines[:count]) + "\n")
            del self._lines[:count]
            self._row -= count
            self._saved = (self._saved[0] - count, self._saved[1])

    def _obey(self, command: str, parameters: str) -> None:
        first, second, *_ = [int(each or 0) for each in f"{parameters};".split(";")]
        row, column, count = self._row, self._column, first or 1
        match command:
            case "\r":
                self._column = 0
            case "\x08" | "D":
                self._go(row, column - count)
            case "C":
                self._go(row, column + count)
            case "G":
                self._go(row, count - 1)
            case "A" | "M" | "F":
                self._go(row - count, 0 if command == "F" else column)
            case "B" | "E":
                self._go(min(row + count, len(self._lines)), 0 if command == "E" else column)
            case "s" | "7":
                self._saved = (row, column)
            case "u" | "8":
                self._go(min(self._saved[0], len(self._lines) - 1), self._saved[1])
            case "H" | "f":
                self._start_page()
                self._go(min(count, HEIGHT) - 1, second - 1)
            case "K":
                self._erase(first)
            case "J" if first == 0:
                self._erase(0)
                del self._lines[row + 1 :]
            case "J" | "c" if first != 1:
                self._start_page()
                self._lines, self._row, self._column = [""], 0, 0

    def _erase(self, part: int) -> None:
        """Erase the cursor's line: to its right for 0, to its left for 1, and all of it for 2."""
        line, column = self._lines[self._row], self._column
        left_erased = line[column + 1 :].rjust(len(line))
        self._lines[self._row] = {0: line[:column], 1: left_erased}.get(part, "")

    def _start_page(self) -> None:
        """Keep what was printed before a program first took the whole screen, as a scrollback would."""
        if not self._paged:
            self._paged = True
            self._go(len(self._lines) - (not self._lines[-1]), 0)
            self._settle(self._row)
