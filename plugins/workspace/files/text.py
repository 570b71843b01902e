"""A file's bytes as text that can be edited and turned back, with every other byte as it was."""

import codecs
import re
from pathlib import Path

import attrs

from snaffle.plugins.workspace.files import lookalikes
from snaffle.plugins.workspace.files.diffs import changes
from snaffle.services.tools import ToolError

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_STRAY = re.compile("[\udc80-\udcff]")
_ENDING = re.compile(r"\r\n|\n")

NAME_IT = 'Read it again with its encoding, such as encoding="gbk" or "cp1252".'


@attrs.frozen
class Document:
    """A text file, with all that it takes to save it in the form that it had."""

    path: Path
    text: str = ""
    """A byte that is not valid in the encoding is a lone surrogate here."""
    encoding: str = "utf-8"
    mark: bytes = b""
    doubtful: bool = False
    """It is not valid UTF-8, and nobody has said what it is."""

    @classmethod
    def of(cls, path: Path, data: bytes, encoding: str | None, *, whole: bool = True) -> "Document":
        """The byte order mark names the encoding, or else the caller does. It is never guessed."""
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        codec = _MARKS.get(mark) or encoding or "utf-8"
        try:
            codec = codecs.lookup(codec).name
            codec = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(codec, codec)
            "".encode(codec)  # This refuses the codecs that are not for text.
            text = codecs.getincrementaldecoder(codec)("surrogateescape").decode(data[len(mark) :], whole)
        except (LookupError, ValueError) as error:
            raise ToolError(f"Cannot read {path} as {codec}: {error}.") from None
        if "\0" in text[:8192]:
            raise ToolError(
                f'{path} is a binary file. If it is UTF-16 text, read it with encoding="utf-16-le".'
                " Otherwise, look into it with bash."
            )
        return cls(
            path, text, codec, mark, not (mark or encoding or text.isascii()) and bool(_STRAY.search(text))
        )

    def lines(self) -> list[str]:
        return split(self.text)

    def head(self, count: int) -> tuple[list[str], int]:
        """Return the first lines without their endings, and how many there are in all."""
        text, ending = self.text, "\r" if _is_classic_mac(self.text) else "\n"
        total = text.count(ending) + (text[-1:] not in ("", ending))
        count = min(count, total)
        return [line.removesuffix("\r") for line in text.split(ending, count)[:count]], total

    def encoded(self, text: str | None = None) -> bytes:
        try:
            return self.mark + (self.text if text is None else text).encode(self.encoding, "surrogateescape")
        except UnicodeEncodeError as error:
            wanted = error.object[error.start]
            raise ToolError(f"{self.path} is in {self.encoding}, which cannot hold {wanted!r}.") from None

    def rewritten(self, content: str, ending: str | None = None) -> str:
        """Return `content` with lines that end in `ending` or, by default, as the file's lines do."""
        if self.doubtful:
            raise ToolError(f"{self.path} is not UTF-8, so writing it would garble it. {NAME_IT}")
        content = content.removeprefix("\ufeff") if self.mark else content
        if ending:
            return _ENDING.sub(ending, content)
        return _with_endings(
            content, self.text, _sole_ending(self.text) or self._ending_after(len(self.text))
        )

    def edited(self, old: str, new: str, everywhere: bool) -> tuple[str, int]:
        """Return the new text, and how many places have changed."""
        ending = "\r" if _is_classic_mac(self.text) else r"(?:\r\n|(?<!\r)\n)"
        pattern = re.compile(ending.join(map(re.escape, _ENDING.split(old))))
        if not (found := list(pattern.finditer(self.text))):
            raise ToolError(f"old_string is not in {self.path}. {self._hint(old)}")
        if not everywhere and (len(found) > 1 or pattern.search(self.text, found[0].start() + 1)):
            starts = [str(self._line_at(each.start())) for each in found[:10]]
            where = f"{'the first ' if len(found) > 10 else ''}at lines {', '.join(starts)}"
            raise ToolError(
                f"old_string matches {max(len(found), 2)} places in {self.path} ({where})."
                " Add the lines around the one you mean, or set replace_all."
            )
        # In GBK and Shift JIS, what looks like ASCII may be the second half of a character.
        inside = old[0] >= "0" and any(
            not self.text[each.start() - 1 : each.start()].isascii() for each in found
        )
        if self.doubtful and (inside or not (old + new).isascii()):
            raise ToolError(f"{self.path} is not UTF-8, so this edit could garble it. {NAME_IT}")
        usual = _sole_ending(self.text)

        def replace(match: re.Match[str]) -> str:
            if "\n" not in new:
                return new
            return _with_endings(new, match[0], usual or self._ending_after(match.end()))

        return pattern.subn(replace, self.text)

    def _ending_after(self, position: int) -> str:
        end = self.text.find("\n", position)
        end = self.text.rfind("\n") if end < 0 else end
        return "\r\n" if self.text[end - 1 : end] == "\r" else "\n"

    def _line_at(self, position: int) -> int:
        return self.text.count("\r" if _is_classic_mac(self.text) else "\n", 0, position) + 1

    def _hint(self, old: str) -> str:
        if self.doubtful:
            return f"The file is not UTF-8. {NAME_IT}"
        if alike := lookalikes.find(old := old.replace("\r\n", "\n"), self.text.replace("\r\n", "\n")):
            return f"Line {alike[0]} only looks the same: {lookalikes.difference(old, alike[1])}"
        if old.split() and " ".join(old.split()) in " ".join(self.text.split()):
            return "It is there with other whitespace. Copy the spaces and tabs exactly."
        return "Copy it exactly from the file, without the line numbers."


def _sole_ending(text: str) -> str | None:
    """Return None if they are mixed."""
    if _is_classic_mac(text):
        return "\r"
    windows = text.count("\r\n")
    return "\n" if not windows else "\r\n" if windows == text.count("\n") else None


def _with_endings(new: str, old: str, otherwise: str) -> str:
    """End the lines of `new` as those that they replace end, unless it has carriage returns of its own."""
    if "\r\n" in new:
        return new
    endings = _ENDING.findall(old)
    if set(endings) <= {otherwise}:
        return new.replace("\n", otherwise)
    endings.append(otherwise)
    lines = new.split("\n")
    for _, start, end, first, stop in changes(_ENDING.split(old), lines):
        last = min(max(end - 1, start), len(endings) - 1)
        for number in range(first, min(stop, len(lines) - 1)):
            lines[number] += endings[min(start + number - first, last)]
    return "".join(lines)


def split(text: str) -> list[str]:
    """Return the lines with their endings. Unlike `splitlines`, it counts them as editors and grep do."""
    ending = "\r" if _is_classic_mac(text) else "\n"
    *whole, last = text.split(ending)
    return [line + ending for line in whole] + ([last] if last else [])


def shown(text: str) -> str:
    """Write each stray byte as `\\xNN`."""
    return text if text.isascii() else _STRAY.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", text)


def _is_classic_mac(text: str) -> bool:
    return "\n" not in text and "\r" in text
