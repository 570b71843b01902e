"""The default agent loop: ask the model, run the tools that it calls, and repeat until it answers."""

import attrs
import msgspec

from snaffle.kernel import Context
from snaffle.services.loop import Loop, Turn


@attrs.frozen
class Config:
    """The settings of the row `agent-loop`."""

    max_steps: int = attrs.field(default=250, validator=attrs.validators.ge(1))
    """Requests to the model in one turn."""


class ToolLoop(msgspec.Struct, frozen=True):
    """The default `Loop`."""

    max_steps: int

    async def run(self, turn: Turn) -> None:
        """Take steps until the model calls no tool."""
        while calls := (await turn.ask_model()).calls:
            await turn.run_tools(calls)


def apply(ctx: Context, config: Config) -> None:
    """Provide `Loop`."""
    ctx.provide(Loop, ToolLoop(config.max_steps))
