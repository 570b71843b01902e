"""The contract for the `costs` service, which says what the requests in a log have cost."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import attrs

from snaffle.services.log import (
    AssistantMessage,
    Compaction,
    Discarded,
    PromptSnapshot,
    SessionEvent,
    SubagentUsage,
    Usage,
)


@attrs.frozen
class Spend:
    """One request to a model. A `usage` of no tokens means that the provider reported none."""

    model: str
    usage: Usage
    time: float
    subagent: str | None = None
    """The session that made it, if that is below the one whose log this is from."""


class Costs(Protocol):
    """Prices requests, and holds agents to their budgets. A session's cost, with its subagents':

    dollars = costs.of(spending(await sessions.read(id)))
    """

    def of(self, spends: Iterable[Spend]) -> float | None:
        """Return the sum in US dollars, or None if any part is unknown. It may be called from a thread.

        The first call that needs the table of prices loads it, which takes a few tenths of a second.
        """


SPENDING = (AssistantMessage, PromptSnapshot, SubagentUsage, Discarded, Compaction)
"""The classes of the events that `spending` reads."""


def spending(events: Iterable[SessionEvent], model: str = "") -> Iterator[Spend]:
    """Yield the requests that these events record. `model` is the session's, before the first of them."""
    for event in events:
        if type(event) is AssistantMessage:
            if event.source == "model" and event.finish != "stopped":  # A cut reply reports no tokens.
                yield Spend(event.model, event.usage, event.time)
        elif type(event) is PromptSnapshot:
            model = event.model
        elif type(event) is SubagentUsage:
            yield Spend(event.model, event.usage, event.time, event.subagent)
        elif type(event) is Discarded or (type(event) is Compaction and event.summary is not None):
            yield Spend(event.model or model, event.usage, event.time)
