"""Tells a model that it keeps making the same failing call, and stops the turn if it goes on."""

import attrs

from snaffle.kernel import Context
from snaffle.plugins.policies.repeats import Counts, after_the_warning, per_turn, reader, repeat_of
from snaffle.services.agents import PreStep
from snaffle.services.tools import AddContext, PostExecute


@attrs.frozen
class Config:
    """The config of the row `repeated-failures`."""

    warn: int = attrs.field(default=3, validator=attrs.validators.ge(2))
    """Steps with the same failing call and no success between them."""
    stop: int = attrs.field(default=5, validator=after_the_warning)


def apply(ctx: Context, config: Config) -> None:
    """Count each agent's failing calls, and warn or stop it."""
    streaks = per_turn(ctx, Counts)

    def count(event: PostExecute) -> AddContext | None:
        if not (agent := reader(event.call)):
            return None
        if not event.outcome.is_error:
            streaks.pop(agent, None)  # It may have removed the cause.
            return None
        if (
            not agent.busy
            or (times := streaks[agent].add(repeat_of(event.call, event.call.fault))) < config.warn
        ):
            return None
        return AddContext(
            f"This same call has now failed {times} times. Do not repeat it: try another way,"
            f" or tell the user what is wrong. At {config.stop} the turn is stopped."
        )

    def stop(event: PreStep) -> str | None:
        if not ((streak := streaks.get(event.agent)) and (over := streak.end_step(config.stop))):
            return None
        name, times = over
        return f"The model made the same failing call of {name} {times} times, so the turn was stopped."

    ctx.on(PostExecute, count)
    ctx.on(PreStep, stop)
