"""A streaming reply as HTML. Finished blocks are rendered and sent once, so the work grows with the text."""

import re

import attrs

from snaffle.plugins.web import markup
from snaffle.plugins.web.activity import Draft
from snaffle.plugins.web.site import Site
from snaffle.services.llm import Retrying

MAX_TAIL = 4_000
"""A longer block is shown in pieces, until the whole reply takes the preview's place."""

_OPENING_LINES = {"fence": 1, "table_open": 2}


@attrs.define
class Update:
    """What a page needs to bring its preview of the reply up to date."""

    reset: bool = False
    settled: str = ""
    """HTML to keep."""
    tail: str = ""
    """HTML that the next update replaces."""
    reasoning: str = ""
    """Text to add to the reasoning."""


class Preview:
    """How much of the draft one page has."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._draft: Draft | None = None
        self._reasoning = self._text = 0
        self._tail = ""
        self._started = False

    def update(self, draft: Draft | None) -> Update | None:
        update = Update(reset=draft is not self._draft or not self._started)
        if update.reset:
            self._draft, self._reasoning, self._text, self._tail, self._started = draft, 0, 0, "", True
        if not draft or (len(draft.reasoning), len(draft.text)) == (self._reasoning, self._text):
            update.tail = self._awaited(draft, draft.retry) if draft else ""
            return update if update.reset else None
        if draft.reasoning and not self._reasoning:
            update.settled = self._site.part("chat.thinking", f"draft-{draft.after}", "")
        update.reasoning = "".join(draft.reasoning[self._reasoning :])
        settled, self._tail = split(self._tail + "".join(draft.text[self._text :]))
        self._reasoning, self._text = len(draft.reasoning), len(draft.text)
        update.settled += str(markup.markdown(settled))
        update.tail = str(markup.markdown(self._tail)) + self._awaited(draft, None)
        return update

    def _awaited(self, draft: Draft, retry: Retrying | None) -> str:
        return self._site.part("chat.awaited", retry, draft.heard, draft.patience)


def split(text: str) -> tuple[str, str]:
    """Return the Markdown that more text cannot change, and the rest."""
    if len(text) > markup.MAX_MARKDOWN:
        return text, ""
    *lines, partial = re.split(r"\r?\n|\r(?!$)", text)
    if len(partial) > MAX_TAIL:
        lines, partial = [*lines, partial], ""
    # Only whole lines: half of one can look like a new block, and turn out to be a list's next item.
    tokens = markup.parser().parse("\n".join([*lines, ""]))
    starts = [(token.map[0], token.type) for token in tokens if token.map and not token.level]
    (start, kind), opening = starts[-1] if starts else (0, ""), []
    if sum(map(len, lines[start:])) > MAX_TAIL:
        items = [t.map[0] for t in tokens if t.map and (t.type, t.level) == ("list_item_open", 1)]
        if items and items[-1] > start:
            start = items[-1]
        else:
            last = lines[-1].strip()
            closed = last.startswith(tokens[-1].markup) if kind == "fence" else not last
            opening = [] if closed else lines[start : start + _OPENING_LINES.get(kind, 0)]
            start = len(lines)
    return "\n".join([*lines[:start], ""]), "\n".join([*opening, *lines[start:], partial])
