"""Reads from a session's log which turns stand, and which have been undone."""

from collections.abc import Iterable

import attrs

from snaffle.services.log import PluginEvent, Rewound, SessionEvent, ToolResult, TurnStart, UserMessage
from snaffle.services.undo import WRITES


@attrs.define
class Turn:
    """A prompt and all that came of it, also after any pause."""

    number: int
    message: int = 0
    """The seq of its first message."""
    writes: dict[int, str | None] = attrs.Factory(dict)
    """By the seq of each `turn/start` after which files may have changed, why it has no snapshot."""
    tools: set[str] = attrs.Factory(set)
    """The names of those that it ran with success."""
    undone_at: int = 0
    """The seq of the event that last undid it."""


def read_turns(events: Iterable[SessionEvent]) -> tuple[list[Turn], list[Turn]]:
    """Return the turns that stand, and those that can be redone. The next of each comes last."""
    standing: list[Turn] = []
    undone: list[Turn] = []
    start, opening = 0, None
    for event in events:
        match event:
            case TurnStart():
                start = event.seq
                if not (event.continues and standing):
                    opening = Turn(event.turn)
            case UserMessage() if opening:
                opening.message = event.seq
                standing.append(opening)
                opening, undone = None, []
            case ToolResult(is_error=False) if standing:
                standing[-1].tools.add(event.name)
            case PluginEvent() if event.name == WRITES and standing:
                standing[-1].writes[start] = event.data
            case Rewound() if undone and event.before == undone[-1].undone_at:
                standing.append(undone.pop())
            case Rewound():
                while standing and standing[-1].message >= event.before:
                    undone.append(standing.pop())
                    undone[-1].undone_at = event.seq
    return standing, undone
