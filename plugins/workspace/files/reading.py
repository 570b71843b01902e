"""What `read` shows of a file: a bounded page of numbered lines, or an image."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypedDict

import attrs

from snaffle.plugins.workspace.files.text import NAME_IT, Document, shown
from snaffle.services.content import Image, image_type
from snaffle.services.fs import Entry
from snaffle.services.tools import ToolError

MAX_FILE = 16 * 2**20
"""Bytes."""
MAX_LINES = 2000
MAX_LINE = 2000
"""Characters."""
MAX_PAGE = 28_000
"""Characters. A page is under the default limit for results, which would cut out its middle."""


class Page(TypedDict):
    """The value of a `read`: some lines of a file or entries of a folder."""

    path: str
    first_line: int
    lines: list[str]
    notes: list[str]


def file(
    path: Path, data: bytes, encoding: str | None, offset: int, limit: int | None, mask: Callable[[str], str]
) -> tuple[Page | Image, int]:
    """Return what to show, and a bit for each line that it does not show whole."""
    whole = len(data) <= MAX_FILE
    if kind := image_type(data):
        if not whole:
            raise ToolError(f"{path} is an image of over {MAX_FILE >> 20} MiB, which is too large to show.")
        return Image(kind, data), 0
    document = Document.of(path, data, encoding, whole=whole)
    notes = [] if document.text else ["The file is empty."]
    if document.doubtful:
        notes.append(f"The file is not UTF-8, so some bytes are shown as \\xNN. {NAME_IT}")
    if not whole:
        notes.append(f"Only its first {MAX_FILE >> 20} MiB can be read. For the rest, use grep, tail or sed.")
    # A secret is masked before its line is cut, or a part of it would be left that no mask knows.
    lines, total = attrs.evolve(document, text=mask(document.text)).head(offset + (limit or MAX_LINES))
    page = _page(path, lines, total, offset, limit, notes)
    start = page["first_line"] - 1
    seen = sum(1 << n for n, line in enumerate(page["lines"]) if line == shown(lines[start + n]))
    return page, (1 << total) - 1 & ~(seen << start)


def folder(path: Path, entries: Sequence[Entry], offset: int, limit: int | None) -> Page:
    """Return a page of a folder's entries."""
    names = [entry.name + "/" * (entry.kind == "folder") for entry in entries]
    return _page(path, names, len(names), offset, limit, [f"It is a folder, with {len(names)} entries."])


def _page(
    path: Path, lines: Sequence[str], total: int, offset: int, limit: int | None, notes: list[str]
) -> Page:
    first = max(offset, 1)
    if total and first > total:
        raise ToolError(" ".join([f"The offset is past the last line of {path}, which is {total}.", *notes]))
    taken: list[str] = []
    room = MAX_PAGE
    # A line that is asked for alone may fill the page.
    widest = MAX_PAGE if limit == 1 or total == 1 else MAX_LINE
    for line in lines[first - 1 : first - 1 + (limit or MAX_LINES)]:
        whole = shown(line)
        line = (
            whole if len(whole) <= widest else f"{whole[:widest]}[… {len(whole) - widest:,} more characters]"
        )
        if (room := room - len(line) - 9) < 0 and taken:
            break
        taken.append(line)
    if (last := first + len(taken) - 1) < total:
        notes = [f"Lines {first} to {last} of {total}. Go on with offset={last + 1}.", *notes]
    return Page(path=str(path), first_line=first, lines=taken, notes=notes)


def render(page: Page) -> str:
    """Return a page as the model reads it."""
    numbered = (f"{number}\t{line}" for number, line in enumerate(page["lines"], page["first_line"]))
    return "\n".join([*numbered, *(f"[{note}]" for note in page["notes"])])
