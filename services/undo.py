"""The contract for the `undo` service, which takes turns back."""

from typing import Protocol

import attrs

from snaffle.kernel import Emit
from snaffle.services.agents import Agent

WRITES = "undo/writes"
"""The plugin event which says that a turn may change files. Its data is why it has no snapshot, or None."""


@attrs.frozen
class Restored(Emit, name="undo/restored"):
    """A turn has been undone or redone. The session's `history.messages` is the conversation now."""

    agent: Agent
    turn: int
    redone: bool
    paths: tuple[str, ...]
    """The files that were put back, relative to the workspace."""
    left: tuple[str, ...]
    """What was left as it is, each with the reason, as in `a.txt (changed since)`."""


class Undo(Protocol):
    """Puts the workspace and the conversation back, as in `await undo.undo(agent)`.

    Each method raises `SnaffleError` if there is no such turn, or if a turn is under way.
    """

    async def undo(self, agent: Agent) -> Restored:
        """Take back the last turn that still stands."""

    async def redo(self, agent: Agent) -> Restored:
        """Bring back the turn that was undone last, unless there has been a new one since."""

    async def diff(self, agent: Agent, turn: int | None = None) -> str:
        """Return what a turn changed, as a unified diff. By default it is the last that still stands."""
