"""The contract for the `mentions` service, which attaches the files that a user names as `@path`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import attrs

from snaffle.services.agents import Agent
from snaffle.services.content import Content

UNFINISHED = re.compile(r'(?<![!-~])@("[^"\n]*|[^\s"]*)\Z')
"""Finds the mention that is being typed at the end of a text."""


@attrs.frozen
class Expanded:
    """A message with its files."""

    content: tuple[Content, ...]
    """The text as it was typed, and then the files."""
    attached: tuple[str, ...] = ()
    """Their names."""


class Mentions(Protocol):
    """Reads the files in a message. Use it only on what a user has typed, never on text from elsewhere.

    await agent.run((await mentions.expand(agent, "Explain @calc.py")).content)
    """

    async def expand(self, agent: Agent, text: str) -> Expanded:
        """Attach each `@path` or `@"a path"` that exists, with secrets masked. Any other `@word` stays text.

        Raises `SnaffleError` for a file that is hidden, too large, or neither text, an image nor a PDF.
        """

    async def complete(self, workspace: Path, start: str) -> Sequence[str]:
        """Return whole mentions, such as `@src/`, for what follows the `@` so far."""
