"""What each session last saw of each file. It goes by the session's id, as an idle agent is closed."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from snaffle.plugins.workspace.files.diffs import Change
from snaffle.services.tools import Call

MAX_SIGHTS = 50_000
MAX_CONTENTS = 64
MAX_CONTENT = 1_000_000
"""Bytes."""


@attrs.frozen
class Sight:
    """One state of a file, and how much of it a session knows."""

    digest: bytes
    encoding: str | None
    unseen: int = 0
    """A bit for each line that has not been shown whole. The lowest stands for the first line."""


class Seen:
    """The latest sight of each file by each session."""

    def __init__(self) -> None:
        self._sights = OrderedDict[tuple[str | None, Path], Sight]()
        self._contents = OrderedDict[bytes, bytes]()

    def note(self, call: Call, path: Path, data: bytes, encoding: str | None, unseen: int) -> None:
        sight = Sight(digest(data), encoding, unseen)
        _keep(self._sights, _key(call, path), sight, MAX_SIGHTS)
        if len(data) <= MAX_CONTENT:
            _keep(self._contents, sight.digest, data, MAX_CONTENTS)

    def sight(self, call: Call, path: Path) -> Sight | None:
        return self._sights.get(_key(call, path))

    def content(self, sight: Sight) -> bytes | None:
        """Return a recent file's bytes. A card needs them before any policy lets the call touch the disk."""
        return self._contents.get(sight.digest)


def moved(unseen: int, changes: Iterable[Change]) -> int:
    """Carry the bits of unseen lines through an edit. What replaces such a line may hold the rest of it."""
    after = 0
    for tag, start, end, first, stop in changes:
        bits = unseen >> start & (1 << end - start) - 1
        if bits:
            after |= (bits if tag == "equal" else (1 << stop - first) - 1) << first
    return after


def digest(data: bytes) -> bytes:
    """Return what tells one state of a file from another."""
    return hashlib.sha256(data).digest()


def _key(call: Call, path: Path) -> tuple[str | None, Path]:
    return call.agent.id if call.agent else None, path


def _keep(table: OrderedDict[Any, Any], key: object, value: object, limit: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > limit:
        table.popitem(last=False)
