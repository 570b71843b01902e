"""Compares lines, in a time that does not grow faster than they do."""

import difflib
from collections.abc import Sequence
from typing import Any

MAX_COMPARED = 2000
"""Lines, from the first change to the last. difflib is quadratic, so more get a coarser diff."""

Change = tuple[Any, int, int, int, int]
"""One of difflib's opcodes."""


def changes(old: Sequence[str], new: Sequence[str]) -> list[Change]:
    """Return the runs of lines that are equal, replaced, deleted or inserted."""
    shorter = min(len(old), len(new))
    head = next((i for i in range(shorter) if old[i] != new[i]), shorter)
    tail = next((i for i in range(shorter - head) if old[-1 - i] != new[-1 - i]), shorter - head)
    a, b = old[head : len(old) - tail], new[head : len(new) - tail]
    middle: list[Change]
    if max(len(a), len(b)) <= MAX_COMPARED:
        middle = list(difflib.SequenceMatcher(None, a, b).get_opcodes())
    elif len(a) == len(b):
        edges = [i for i in range(1, len(a)) if (a[i] == b[i]) != (a[i - 1] == b[i - 1])]
        runs = zip([0, *edges], [*edges, len(a)], strict=True)
        middle = [("equal" if a[i] == b[i] else "replace", i, j, i, j) for i, j in runs]
    else:
        middle = [("replace", 0, len(a), 0, len(b))]
    found = [
        ("equal", 0, head, 0, head),
        *((tag, i + head, end + head, j + head, stop + head) for tag, i, end, j, stop in middle),
        ("equal", len(old) - tail, len(old), len(new) - tail, len(new)),
    ]
    return [change for change in found if change[1] < change[2] or change[3] < change[4]]


def unified(old: Sequence[str], new: Sequence[str]) -> str:
    """Return the hunks for two lists of lines with their endings."""

    class Known(difflib.SequenceMatcher[str]):
        def get_opcodes(self) -> list[Change]:
            return changes(old, new)

    lines = []
    for hunk in Known().get_grouped_opcodes():
        lines.append(f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@\n")
        for tag, i, end, j, stop in hunk:
            lines += [(" " if tag == "equal" else "-") + line for line in old[i:end]]
            lines += [f"+{line}" for line in new[j:stop] if tag != "equal"]
    return "".join(map(_ended, lines))


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _ended(line: str) -> str:
    if line.endswith("\n"):
        return line
    return f"{line}\n" if line.endswith("\r") else f"{line}\n\\ No newline at end of file\n"
