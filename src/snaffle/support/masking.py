"""Finds secrets in text, however they are quoted, and puts `[secret]` in their place."""

import base64
import functools
import re
from collections.abc import Callable, Iterable, Iterator

MASK = "[secret]"

SHORTEST = 8
"""A shorter secret is not masked, as it would also be found in text that has nothing to do with it."""

_PLAIN = re.compile(r"[A-Za-z0-9]*")
_PARTS = re.compile(r"\\+|.", re.DOTALL)
_LONG_LINE = re.compile(r"^[\w+/=]{32,}(?=\r?$)", re.MULTILINE)
_HALF_AN_ESCAPE = r"""[\\%&'"][\w\\%&#'"]{0,24}\Z"""
_LONGEST_ESCAPE = 24
_MAX_HELD = 1 << 16
_OTHER_SPELLINGS = {
    " ": r"\+",
    "\n": r"\\{1,4}n",
    "\r": r"\\{1,4}r",
    "\t": r"\\{1,4}t",
    "&": "&amp;",
    "<": "&lt;",
    ">": "&gt;",
    '"': '&quot;|""',
    "'": r"""&apos;|'"'"'|'\\''|''""",
}


class Masker:
    """Masks some secrets as they are, in Base64, and as JSON, Python, URLs, HTML or shells quote them.

    >>> Masker(["open/sesame"]).mask("GET /?key=open%2fsesame")
    'GET /?key=[secret]'
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        forms = {form for secret in secrets if len(secret) >= SHORTEST for form in _forms(secret)}
        self._secrets = [_Secret(form) for form in forms]

    def mask(self, text: str) -> str:
        """Return `text` with `MASK` for each secret, or for each of its lines, so that line numbers hold."""
        if not (spans := self._spans(text)):
            return text
        kept: list[str] = []
        position = 0
        for start, end in spans:
            kept += text[position:start], f"{MASK}\n" * text.count("\n", start, end), MASK
            position = end
        return "".join([*kept, text[position:]])

    def settled(self, text: str) -> int:
        """Return how much of `text` is masked in the same way whatever comes after it."""
        length = min((secret.unfinished(text) for secret in self._secrets), default=len(text))
        if length == len(text):
            return length
        return next((start for start, end in self._spans(text) if start < length < end), length)

    def _spans(self, text: str) -> list[tuple[int, int]]:
        spans: list[tuple[int, int]] = []
        if not (suspects := [secret for secret in self._secrets if secret.clue in text]):
            return spans
        for start, end in sorted(hit.span() for secret in suspects for hit in secret.whole.finditer(text)):
            if spans and start < spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return spans


class MaskedStream:
    """Masks text that comes in pieces, holding back only an end that could be the start of a secret.

    `masker` is asked for each piece, so that a secret that becomes known in mid-stream is masked too.

    >>> stream = MaskedStream(lambda: Masker(["open/sesame"]))
    >>> stream.feed("say open/"), stream.feed("sesame now"), stream.flush()
    ('say ', '[secret] now', '')
    """

    def __init__(self, masker: Callable[[], Masker] = Masker) -> None:
        self._masker = masker
        self._held = ""

    def feed(self, piece: str) -> str:
        """Take the next piece, and return the text that is now safe to show, which may be none."""
        masker, text = self._masker(), self._held + piece
        length = masker.settled(text)
        if len(text) - length > _MAX_HELD:  # Only secrets that overlap without end get this far.
            length = len(text)
        self._held = text[length:]
        return masker.mask(text[:length])

    def flush(self) -> str:
        """Return what was held back, once the text has ended."""
        text, self._held = self._held, ""
        return text and self._masker().mask(text)


class _Secret:
    """No quoting changes letters and digits, so a search for those rules out most text without a pattern."""

    def __init__(self, text: str) -> None:
        self._text = text
        runs: list[str] = _PLAIN.findall(text)
        self._head = runs[0]
        self.clue = max(runs, key=len)
        self._reach = len(text) + _LONGEST_ESCAPE * (len(text) - sum(map(len, runs)))

    @functools.cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile("".join(f"(?:{_spellings(part)})" for part in _PARTS.findall(self._text)))

    @functools.cached_property
    def _beginning(self) -> re.Pattern[str]:
        steps = (
            rf"(?:{_spellings(part)}|\Z{'' if _PLAIN.fullmatch(part) else '|' + _HALF_AN_ESCAPE})"
            for part in _PARTS.findall(self._text)
        )
        return re.compile("".join(steps) + r"\Z")

    def unfinished(self, text: str) -> int:
        """Return where the end of `text` starts to spell this secret, or else the length of `text`."""
        head, earliest = self._head, max(len(text) - self._reach, 0)
        if text.find(head, earliest) >= 0 and (found := self._beginning.search(text, earliest)):
            return found.start()
        start = text.find(head[0], max(len(text) - len(head), 0))
        while start >= 0 and not head.startswith(text[start:]):
            start = text.find(head[0], start + 1)
        return len(text) if start < 0 else start


def _forms(secret: str) -> Iterator[str]:
    """Yield a secret, each line of one such as a private key, and its Base64 at each of three offsets."""
    yield secret
    yield from _LONG_LINE.findall(secret)
    data = secret.encode(errors="replace")
    for skipped in range(3):
        whole_groups = data[skipped : len(data) - (len(data) - skipped) % 3]
        if len(encoded := base64.b64encode(whole_groups).decode()) >= SHORTEST:
            yield encoded


def _spellings(part: str) -> str:
    """Return a pattern for one character, or a run of backslashes, quoted up to twice in any way."""
    if _PLAIN.fullmatch(part):
        return part
    if part[0] == "\\":
        return rf"(?:\\|(?i:%(?:25)?5c)){{{len(part)},{4 * len(part)}}}"
    code, data = ord(part), part.encode(errors="replace")
    units = part.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(rf"\\{{1,4}}x{byte:02x}" for byte in data),
        "".join(rf"\\{{1,4}}u{unit}" for unit in units),
        rf"\\{{1,4}}(?:x{code:02x}|U{code:08x})",
        f"&#(?:0?{code}|x{code:x});",
    ]
    if 0xD800 <= code <= 0xDFFF:  # A byte that is not UTF-8, which is replaced on its way to the log.
        escapes.append("[\ufffd?]")
    other = [_OTHER_SPELLINGS[part]] if part in _OTHER_SPELLINGS else []
    return "|".join([*other, f"(?i:{'|'.join(escapes)})", rf"\\{{0,3}}{re.escape(part)}"])
