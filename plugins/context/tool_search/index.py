"""Finds tools by their names, descriptions and parameters, with SQLite's full-text index and BM25."""

import re
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Iterator, Sequence

from snaffle.services.log import ToolSchema
from snaffle.services.tools.schemas import nodes

MAX_TERMS = 200
"""Words of a query that are searched for."""

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
"""Thai, Japanese, Chinese and Korean, in which spaces do not separate the words."""
_RUNS = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_HUMPS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_FILLER = re.compile(
    "a|an|and|are|as|at|be|by|can|could|do|does|for|from|have|how|i|in|is|it|me|my|of|on|or|please|that|the"
    "|this|to|want|what|which|with|would|you|your"
)


class Index:
    """A search over some tools. It is built at the first search, which blocks, so use a thread."""

    def __init__(self, tools: Sequence[ToolSchema]) -> None:
        self.tools = tools
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def search(self, query: str, limit: int) -> list[ToolSchema]:
        """Return the best matches first. A query that is a list of tools' names returns just those."""
        by_name = {each.name: each for each in self.tools}
        words = list(dict.fromkeys(re.findall(r"[^\s,\"'`]+", query)))
        named = [by_name[word] for word in words if word in by_name]
        # A lone word such as "weather" may be a name by chance, so it is searched for as well.
        if named and len(named) == len(words) and not all(word.isalpha() for word in words):
            return named[:limit]
        terms = list(dict.fromkeys(_terms(query)))
        terms = ([term for term in terms if not _FILLER.fullmatch(term)] or terms)[:MAX_TERMS]
        if not terms:
            return []
        with self._lock:
            self._database = self._database or self._build()
            rows = self._database.execute(
                "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 4, 2, 1), rowid LIMIT ?",
                (" OR ".join(f'"{term}"' for term in terms), limit),
            ).fetchall()
        first = [each for each in named if len(words) == 1 or not each.name.isalpha()]
        return [*first, *(self.tools[row] for (row,) in rows if self.tools[row] not in first)][:limit]

    def _build(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, database.close)
        database.execute(
            "CREATE VIRTUAL TABLE tools USING fts5(name, description, parameters,"
            " content='', tokenize='porter unicode61 remove_diacritics 2')"
        )
        database.executemany(
            "INSERT INTO tools (rowid, name, description, parameters) VALUES (?, ?, ?, ?)",
            (
                (row, *(" ".join(_terms(text)) for text in _texts(each)))
                for row, each in enumerate(self.tools)
            ),
        )
        return database


def _texts(tool: ToolSchema) -> tuple[str, str, str]:
    about: list[object] = []
    for node in nodes(tool.parameters):
        for part in (node.get("properties"), node.get("enum"), [node.get("description")]):
            about += part if isinstance(part, dict | list) else ()
    return tool.name, tool.description, " ".join(each for each in about if isinstance(each, str))


def _terms(text: str) -> Iterator[str]:
    """Yield each word and the parts of one in camelCase. Unspaced text gives characters and pairs."""
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            yield from unspaced
            yield from (unspaced[at : at + 2] for at in range(len(unspaced) - 1))
        else:
            yield word.lower()
            if not word[1:].islower() and len(parts := _HUMPS.split(word)) > 1:
                yield from map(str.lower, parts)
