"""The file of what was typed in chat, for the up arrow. Deleting a session takes its entries out.

The format is prompt_toolkit's. An entry is a comment with the time, and then each line after a plus sign.
We add the session to the comment. Entries from before that was done are known only by their text.
"""

import datetime
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from snaffle.kernel.atomic import write_atomically
from snaffle.support.file_locks import locked_folder

_ENTRY = re.compile(
    rb"(?:^#[^\n]*?(?: session (?P<session>\S+))?\r?\n)?(?P<lines>(?:^\+.*\n?)+)", re.MULTILINE
)


class ChatHistory:
    """The history in a home folder. Its methods block, and raise `OSError`."""

    def __init__(self, home: Path) -> None:
        self.file = (home / "chat-history").resolve()

    def add(self, session: str, text: str) -> None:
        """Record what was typed in a session."""
        lines = "".join(f"+{line}\n" for line in text.split("\n"))
        with (
            locked_folder(self.file.parent),
            open(self.file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file,
        ):
            file.write(f"\n# {datetime.datetime.now()} session {session}\n{lines}".encode(errors="replace"))

    def forget(self, sessions: Collection[str], said: Iterable[str]) -> None:
        """Remove these sessions' entries, and those of no known session that are among what they `said`."""
        if not self.file.exists():
            return
        texts = {" ".join(text.split()) for text in said}

        def kept(entry: re.Match[bytes]) -> bytes:
            if entry["session"]:
                return b"" if entry["session"].decode(errors="replace") in sessions else entry[0]
            typed = " ".join(entry["lines"][1:].replace(b"\n+", b"\n").decode(errors="replace").split())
            return b"" if _is_among(typed, texts) else entry[0]

        with locked_folder(self.file.parent):
            before = self.file.read_bytes()
            if (after := _ENTRY.sub(kept, before)) != before:
                write_atomically(self.file, re.sub(rb"\n{3,}", b"\n\n", after))


def _is_among(typed: str, texts: Collection[str]) -> bool:
    """A command such as /title is not logged, but what follows it may be, alone or in a longer text."""
    argument = typed.partition(" ")[2] if typed.startswith("/") else ""
    return typed in texts or bool(argument and any(argument in text for text in texts))
