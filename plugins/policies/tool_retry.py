"""Runs a tool again after it raised, if the tool has declared that to be safe."""

import attrs
import trio

from snaffle.kernel import Context, Next, SnaffleError
from snaffle.services.tools import Execute, Outcome


@attrs.frozen
class Config:
    """The config of the row `tool-retry`."""

    retries: int = attrs.field(default=2, validator=attrs.validators.ge(0))
    first_delay: float = attrs.field(default=0.2, validator=attrs.validators.ge(0))
    """Seconds. Each delay is twice the one before."""


def apply(ctx: Context, config: Config) -> None:
    """Wrap each call of an idempotent tool in retries."""

    async def retry(event: Execute, next: Next[Execute, Outcome]) -> Outcome:
        outcome = await next(event)
        tool = event.call.tool
        for attempt in range(config.retries if tool and tool.idempotent else 0):
            # A ToolError is the tool's considered answer.
            if outcome.cause is None or isinstance(outcome.cause, SnaffleError):
                break
            await trio.sleep(config.first_delay * 2**attempt)
            outcome = await next(event)
        return outcome

    ctx.on(Execute, retry)
