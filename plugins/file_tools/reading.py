"""What `read` shows of a file: a bounded page of numbered lines, or an image."""

import re
from typing import TypedDict

from snaffle.plugins.file_tools.text import NAME_IT, Document, shown
from snaffle.services.content import Image
from snaffle.services.tools import ToolError

MAX_LINES = 2000
MAX_LINE = 2000
"""Characters."""
MAX_PAGE = 28_000
"""Characters. A page is under the default limit for results, which would cut out its middle."""

_IMAGES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{,20}\0",
    "image/webp": rb"RIFF....WEBP",
}


class Page(TypedDict):
    path: str
    first_line: int
    lines: list[str]
    notes: list[str]


def image(data: bytes) -> Image | None:
    return next((Image(kind, data) for kind, start in _IMAGES.items() if re.match(start, data, re.S)), None)


def page(document: Document, offset: int, limit: int | None) -> Page:
    lines, first = document.lines(), max(offset, 1)
    if lines and first > len(lines):
        raise ToolError(f"The offset is past the end of {document.path}, which has {len(lines)} lines.")
    taken: list[str] = []
    room = MAX_PAGE
    # A line that is asked for alone may fill the page.
    widest = MAX_PAGE if limit == 1 or len(lines) == 1 else MAX_LINE
    for line in lines[first - 1 : first - 1 + (limit or MAX_LINES)]:
        whole = shown(line.removesuffix("\n").removesuffix("\r"))
        line = (
            whole if len(whole) <= widest else f"{whole[:widest]}[… {len(whole) - widest:,} more characters]"
        )
        if (room := room - len(line) - 9) < 0 and taken:
            break
        taken.append(line)
    notes = [] if lines else ["The file is empty."]
    if (last := first + len(taken) - 1) < len(lines):
        notes.append(f"Lines {first} to {last} of {len(lines)}. Go on with offset={last + 1}.")
    if document.doubtful:
        notes.append(f"The file is not UTF-8, so some bytes are shown as \\xNN. {NAME_IT}")
    return Page(path=str(document.path), first_line=first, lines=taken, notes=notes)


def render(page: Page) -> str:
    numbered = (f"{number}\t{line}" for number, line in enumerate(page["lines"], page["first_line"]))
    return "\n".join([*numbered, *(f"[{note}]" for note in page["notes"])])
