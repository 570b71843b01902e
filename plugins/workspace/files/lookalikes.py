"""Names the characters that keep a text from matching one that looks the same."""

import difflib
import json
import unicodedata

_INVISIBLE = "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0f\ufeff"
_ALIKE = str.maketrans(
    dict.fromkeys("‘’‚‛′ʼ", "'") | dict.fromkeys("“”„‟", '"') | dict.fromkeys("‐‒–—―−", "-")
) | dict.fromkeys(map(ord, _INVISIBLE))
_MAX_QUOTED = 2000
"""Characters."""


def folded(text: str) -> str:
    """Return the same text for all that look alike: curly quotes, odd spaces, accents in either form."""
    return unicodedata.normalize("NFKD", text).translate(_ALIKE)


def find(wanted: str, text: str) -> tuple[int, str] | None:
    """Return the line number and the exact spelling of the first part of `text` that looks like `wanted`."""
    plain, needle = folded(text), folded(wanted)
    if not needle or (start := plain.find(needle)) < 0:
        return None
    number = plain.count("\n", 0, start)
    lines = "\n".join(text.split("\n")[number : number + needle.count("\n") + 1])
    column = start - plain.rfind("\n", 0, start) - 1
    found, position = [], 0
    for character in lines:
        if position >= column + len(needle):
            break
        if position >= column:
            found.append(character)
        position += len(folded(character))
    return number + 1, "".join(found)


def difference(typed: str, real: str) -> str:
    """Say which characters differ, and how to write the real text in a call."""
    typed, shown = typed[:_MAX_QUOTED], real[:_MAX_QUOTED]
    pairs = dict.fromkeys(
        f"{_named(shown[j:stop])} where you wrote {_named(typed[i:end])}"
        for tag, i, end, j, stop in difflib.SequenceMatcher(None, typed, shown, autojunk=False).get_opcodes()
        if tag != "equal"
    )
    exactly = f" In JSON it is exactly {json.dumps(real)}." if real == shown else ""
    return f"it has {'; '.join([*pairs][:5]) or 'other characters that look the same'}.{exactly}"


def _named(characters: str) -> str:
    names = [f"U+{ord(each):04X} {unicodedata.name(each, '')}".strip() for each in characters[:4]]
    return " and ".join(names) or "nothing"
