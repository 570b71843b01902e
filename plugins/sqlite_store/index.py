"""The full-text index, which says which sessions may hold a phrase.

A gram is a hash of one, two or three characters in a row, or of the joint between two words. For each gram,
a row has one bit for each of a block of sessions. A session may hold a phrase only if it has all of the
phrase's grams.

SQLite's own FTS5 would not do. It finds no phrase under three characters, as most Chinese words are, and
before version 3.42 it keeps deleted text until the whole index is rewritten.
"""

import json
import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator

BLOCK = 63
"""Sessions in a block: as many as a positive integer has bits."""

_HASHES = 2**20
_JOINTS = re.compile(r"(?=(... ...))")
"""A space, with three characters on each side. These tell a phrase from its words in another order."""
_MOST_GRAMS = 64
"""Of a phrase. More would hardly narrow a search."""


def fold(text: str) -> str:
    """Make texts equal if a search takes them for equal: in any case, and with any spacing."""
    return " ".join(text.replace("İ", "i").upper().casefold().split())


def grams_of(texts: Iterable[str]) -> list[int]:
    """Return the grams that occur in any of the texts."""
    runs: set[str] = set()
    for text in map(fold, _distinct(texts)):
        runs.update(text[start : start + 3] for start in range(len(text)))
        runs.update(_JOINTS.findall(text))
    runs.update([run[:size] for run in runs for size in (1, 2)])
    return sorted({zlib.crc32(run.encode(errors="surrogatepass")) % _HASHES for run in runs})


def _distinct(texts: Iterable[str]) -> Iterator[str]:
    """Logs repeat themselves. Only hashes are kept, as a long log's texts would take much memory."""
    seen: set[int] = set()
    for text in texts:
        if hash(text) not in seen:
            seen.add(hash(text))
            yield text


def add(connection: sqlite3.Connection, session: int, grams: list[int]) -> None:
    """Record that a session has these grams."""
    block, bit = divmod(session, BLOCK)
    connection.execute(
        "INSERT INTO grams SELECT ?, value, ? FROM json_each(?) WHERE true"
        " ON CONFLICT (block, gram) DO UPDATE SET bits = bits | excluded.bits",
        [block, 1 << bit, json.dumps(grams)],
    )


def remove(connection: sqlite3.Connection, session: int) -> None:
    """Forget all of a session's grams."""
    block, bit = divmod(session, BLOCK)
    values = {"block": block, "mask": 1 << bit}
    connection.execute("DELETE FROM grams WHERE block = :block AND bits = :mask", values)
    connection.execute("UPDATE grams SET bits = bits - :mask WHERE block = :block AND bits & :mask", values)


def candidates(connection: sqlite3.Connection, phrase: str) -> set[int]:
    """Return the keys of the sessions that may hold the phrase, with those that are not yet indexed."""
    [(last,)] = connection.execute("SELECT coalesce(max(key), 0) FROM sessions")
    blocks = dict.fromkeys(range(last // BLOCK + 1), -1)
    for gram in grams_of([phrase])[:_MOST_GRAMS]:
        rows = connection.execute(
            "SELECT block, bits FROM json_each(?) CROSS JOIN grams ON block = value AND gram = ?",
            [json.dumps(list(blocks)), gram],
        )
        blocks = {block: left for block, bits in rows if (left := blocks[block] & bits)}
    found = {block * BLOCK + bit for block, bits in blocks.items() for bit in range(BLOCK) if bits >> bit & 1}
    return found.union(key for (key,) in connection.execute("SELECT key FROM sessions WHERE indexed < lines"))
