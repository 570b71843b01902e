"""Gives the session back when a tool takes too long, whether or not the tool lets itself be stopped."""

import math

import attrs
import trio

from snaffle.kernel import Context, Next
from snaffle.services.tools import Call, Execute, Outcome

_POSITIVE = attrs.validators.gt(0)


@attrs.frozen
class Config:
    """The config of the row `timeouts`."""

    default: float = attrs.field(default=120, validator=_POSITIVE)
    """Seconds, for a tool that names no timeout."""
    tools: dict[str, float] = attrs.field(
        factory=dict, validator=attrs.validators.deep_mapping(None, _POSITIVE)
    )
    """Seconds by tool. It replaces the tool's own timeout, and caps one that a call asks for."""


def apply(ctx: Context, config: Config) -> None:
    """Wrap each call in its timeout."""

    async def limit(event: Execute, next: Next[Execute, Outcome]) -> Outcome:
        call = event.call
        seconds = _seconds(call, config)
        if not seconds > 0:
            return Outcome.error(f"{call.name} did not run: its timeout must be more than 0 seconds.")
        with trio.move_on_after(seconds):
            return await next(event)
        if call.trace.abandoned:
            fate = "It could not be stopped and may still be running, so its outcome is unknown."
        elif call.trace.runs:
            fate = "It was cancelled, and may have done part of its work."
        else:
            fate = "It did not run."
        return Outcome.error(f"{call.name} timed out after {seconds:g} s. {fate}{call.trace.output.so_far()}")

    ctx.on(Execute, limit)


def _seconds(call: Call, config: Config) -> float:
    own = call.tool.timeout if call.tool else None
    if callable(own):
        if (asked := own(call.arguments)) is not None:
            return min(asked, config.tools.get(call.name, 1e9))
        own = None
    if call.background:  # A job holds nobody up, and is often a server.
        return math.inf
    return config.tools.get(call.name) or own or config.default
