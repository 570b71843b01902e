"""Tells a model that it keeps making the same failing call, and stops the turn if it goes on."""

import collections

import attrs
import msgspec

from snaffle.kernel import Context
from snaffle.services.agents import Agent, AgentClosed, PreStep, TurnEnded
from snaffle.services.tools import AddContext, PostExecute


@attrs.frozen
class Config:
    """The config of the row `repeated-failures`."""

    warn: int = attrs.field(default=3, validator=attrs.validators.ge(2))
    """Steps with the same failing call and no success between them."""
    stop: int = attrs.field(default=5)

    @stop.validator
    def _after_the_warning(self, _: object, stop: int) -> None:
        if stop <= self.warn:
            raise ValueError(f"must be more than warn, which is {self.warn}")


@attrs.define
class _Streak:
    counts: collections.Counter[tuple[str, bytes]] = attrs.Factory(collections.Counter)
    this_step: set[tuple[str, bytes]] = attrs.Factory(set)
    """A call counts once a step, so that the model has read the warning before it is stopped."""


def apply(ctx: Context, config: Config) -> None:
    """Count each agent's failing calls, and warn or stop it."""
    streaks: dict[Agent, _Streak] = {}

    def count(event: PostExecute) -> AddContext | None:
        call = event.call
        if not call.agent or (call.background and call.trace.runs):
            return None
        if not event.outcome.is_error:
            streaks.pop(call.agent, None)  # It may have removed the cause.
            return None
        if not call.agent.busy:
            return None
        streak = streaks.setdefault(call.agent, _Streak())
        key = call.name, (call.fault or "").encode() + msgspec.json.encode(call.arguments, order="sorted")
        streak.counts[key] += key not in streak.this_step
        streak.this_step.add(key)
        if streak.counts[key] < config.warn:
            return None
        return AddContext(
            f"This same call has now failed {streak.counts[key]} times. Do not repeat it: try another way,"
            f" or tell the user what is wrong. At {config.stop} the turn is stopped."
        )

    def stop(event: PreStep) -> str | None:
        if not (streak := streaks.get(event.agent)):
            return None
        streak.this_step.clear()
        [((name, _), times)] = streak.counts.most_common(1)
        if times < config.stop:
            return None
        return f"The model made the same failing call of {name[:100]} {times} times, so the turn was stopped."

    def forget(event: TurnEnded | AgentClosed) -> None:
        streaks.pop(event.agent, None)

    ctx.on(PostExecute, count)
    ctx.on(PreStep, stop)
    ctx.on(TurnEnded, forget)
    ctx.on(AgentClosed, forget)
