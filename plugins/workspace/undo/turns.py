"""Reads from a session's log which turns stand, and which have been undone."""

from collections.abc import Iterator

import attrs

from snaffle.services.events import Events
from snaffle.services.log import PluginEvent, Rewound, ToolResult, TurnStart, UserMessage
from snaffle.services.undo import WRITES


@attrs.define
class Turn:
    """A prompt and all that came of it, also after any pause."""

    number: int
    message: int = 0
    """The seq of its first message."""
    writes: dict[int, str | None] = attrs.Factory(dict)
    """By the seq of each `turn/start` after which files may have changed, why it has no snapshot."""
    undone_at: int = 0
    """The seq of the event that last undid it."""


@attrs.frozen
class Turns:
    """A session's turns. The next to undo and the next to redo come last."""

    standing: list[Turn] = attrs.Factory(list)
    redoable: list[Turn] = attrs.Factory(list)
    abandoned: list[Turn] = attrs.Factory(list)
    """Those that were undone before a later message."""


def read_turns(events: Events) -> Turns:
    """Sort a session's turns by what has become of them."""
    turns = Turns()
    standing, redoable = turns.standing, turns.redoable
    start, opening = 0, None
    for event in events.select(TurnStart, UserMessage, PluginEvent, Rewound):
        match event:
            case TurnStart():
                start = event.seq
                if not (event.continues and standing):
                    opening = Turn(event.turn)
            case UserMessage() if opening:
                opening.message = event.seq
                standing.append(opening)
                turns.abandoned.extend(redoable)
                redoable.clear()
                opening = None
            case PluginEvent() if event.name == WRITES and standing:
                standing[-1].writes[start] = event.data
            case Rewound() if redoable and event.before == redoable[-1].undone_at:
                standing.append(redoable.pop())
            case Rewound():
                while standing and standing[-1].message >= event.before:
                    redoable.append(standing.pop())
                    redoable[-1].undone_at = event.seq
    return turns


def tools_run(events: Events, turn: Turn) -> Iterator[str]:
    """Yield the name of each tool that a turn ran with success."""
    for event in events.select(TurnStart, ToolResult, after=turn.message):
        if isinstance(event, TurnStart) and not event.continues:
            return
        if isinstance(event, ToolResult) and not event.is_error:
            yield event.name
