"""The reply that is streaming, kept so that a stop or an error does not erase it."""

import io

from snaffle.services.content import Reasoning, ReplyBlock, Text, well_formed
from snaffle.services.llm import Chunk, ReasoningDelta, Retrying, TextDelta


class Draft:
    """Collects one step's chunks."""

    def __init__(self) -> None:
        self._reasoning, self._text = io.StringIO(), io.StringIO()
        self._earlier: tuple[ReplyBlock, ...] = ()

    def add(self, chunk: Chunk) -> None:
        """Take the next chunk. A retry starts afresh."""
        if type(chunk) is TextDelta:
            self._text.write(chunk.text)
        elif type(chunk) is ReasoningDelta:
            self._reasoning.write(chunk.text)
        elif type(chunk) is Retrying:
            self._earlier = self.content()
            self._reasoning, self._text = io.StringIO(), io.StringIO()

    def content(self) -> tuple[ReplyBlock, ...]:
        """Return what the last attempt that said anything had said.

        The reasoning has no `opaque` part, so no adapter sends it back to a provider that would refuse it.
        """
        blocks = Reasoning(well_formed(self._reasoning.getvalue())), Text(well_formed(self._text.getvalue()))
        return tuple(block for block in blocks if block.text.strip()) or self._earlier
