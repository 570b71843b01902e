"""The contract for the `meter` service: how full a conversation's context is, and what it has cost."""

from typing import Protocol

import attrs

from snaffle.services.agents import Agent


@attrs.frozen
class Reading:
    """A conversation's numbers. Each is None where it is unknown."""

    context: int | None = 0
    """Tokens in the latest request and its reply, as the provider counted them."""
    window: int | None = None
    """The most tokens that the model takes."""
    cost: float | None = 0
    """In US dollars, with subagents and compaction."""

    def describe_context(self) -> str:
        """Return words such as `12% of 200k`, or `24k` if the window is unknown."""
        if self.context is None:
            return "?"
        if not self.window:
            return _short(self.context)
        return f"{self.context / self.window:.0%} of {_short(self.window)}"

    def describe_cost(self) -> str:
        """Return words such as `$0.42`. A sum under a cent gets more digits."""
        return "$?" if self.cost is None else f"${self.cost:.{4 if 0 < self.cost < 0.01 else 2}f}"


class Meter(Protocol):
    """Gives a front end the numbers for its status line.

    print((await meter.read(agent)).describe_cost())
    """

    async def read(self, agent: Agent) -> Reading:
        """Return the numbers as they stand. It may be called in mid-turn."""


def _short(tokens: int) -> str:
    if tokens >= 999_500:
        return f"{tokens / 1e6:.3g}M"
    return f"{tokens / 1000:.0f}k" if tokens >= 1000 else str(tokens)
