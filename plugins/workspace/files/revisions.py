"""What `write` and `edit` do to a file's text, and when they refuse."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import attrs

from snaffle.plugins.workspace.files.diffs import changes, unified
from snaffle.plugins.workspace.files.seen import Sight, moved
from snaffle.plugins.workspace.files.text import Document, shown, split
from snaffle.services.agents import Agent
from snaffle.services.credentials import MASK
from snaffle.services.placeholders import copied_placeholder
from snaffle.services.tools import ToolError

LineEndings = Literal["lf", "crlf"]
_ENDINGS = {"lf": "\n", "crlf": "\r\n", None: None}
_CHOOSE = 'To change them, use write with line_endings="lf" or "crlf".'


@attrs.frozen
class Write:
    """Replaces the whole text, which the model must therefore have seen."""

    new: str
    line_endings: LineEndings | None = None

    def applied(self, document: Document, unseen: int, has_secret: bool) -> tuple[str, str]:
        """Return the new text, and what to tell the model."""
        path = document.path
        if has_secret:
            raise ToolError(f"{path} holds a secret that you were not shown, which would be lost. Use edit.")
        if unseen:
            first = (unseen & -unseen).bit_length()
            raise ToolError(
                f"{path} has lines that you have not seen whole ({unseen.bit_count():,}, from line {first}),"
                f" which would be lost. Use edit, or first read on with offset={first}. A long line is shown"
                " whole with limit=1."
            )
        text = document.rewritten(self.new, _ENDINGS[self.line_endings])
        if self.line_endings or text.count("\r") == self.new.count("\r"):
            return text, f"Wrote {path}."
        if text == document.text:
            raise ToolError(f"Nothing would change, as {path} keeps its line endings. {_CHOOSE}")
        return text, f"Wrote {path}, with the CR in its line endings kept. {_CHOOSE}"


@attrs.frozen
class Edit:
    """Replaces one piece of text, and leaves the rest as it is."""

    old: str
    new: str
    everywhere: bool = False

    def applied(self, document: Document, unseen: int, has_secret: bool) -> tuple[str, str]:
        """Return the new text, and what to tell the model."""
        if not self.old:
            raise ToolError("old_string is empty. To replace a whole file, use write.")
        text, count = document.edited(self.old, self.new, self.everywhere)
        if text == document.text:
            why = "new_string is the same as old_string" if self.new == self.old else "Line endings are kept"
            raise ToolError(f"{why}, so nothing would change.{f' {_CHOOSE}' * (self.new != self.old)}")
        return text, f"Edited {document.path}{f' in {count} places' if count > 1 else ''}."


@attrs.frozen
class Revised:
    """A file as a revision leaves it."""

    data: bytes
    summary: str
    diff: str
    unseen: int


def revise(
    path: Path,
    old: bytes,
    sight: Sight | None,
    revision: Write | Edit,
    agent: Agent | None,
    mask: Callable[[str], str],
) -> Revised:
    """Work out a file's new bytes. Raises `ToolError` if text that the model has not seen would be lost."""
    document = Document.of(path, old, sight.encoding if sight else None)
    if document.encoded() != old:
        raise ToolError(f"{path} would not keep its other bytes if it were saved as {document.encoding}.")
    has_secret, unseen = mask(document.text) != document.text, sight.unseen if sight else 0
    # Beside a secret, the model cannot tell a mask from the same letters in the file.
    mark = MASK if has_secret and MASK in revision.new else None
    if mark := mark or copied_placeholder(revision.new, agent, document.text):
        raise ToolError(
            f"{mark} stands for text that you were not shown, which would be lost. Edit around that text,"
            " or copy it with a command."
        )
    text, summary = revision.applied(document, unseen, has_secret)
    before, after = document.lines(), split(text)
    unseen = unseen and moved(unseen, changes(before, after))
    return Revised(document.encoded(text), summary, shown(unified(before, after)), unseen)
