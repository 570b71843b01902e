"""Tells a model that it keeps making the same call for the same result, and stops the turn if it goes on.

A repeat counts only while nothing new happens, so running the same tests after each edit is no loop. Nor is
polling, which is told from a loop by the waiting between its calls.
"""

import attrs
import msgspec
import trio

from snaffle.kernel import Context
from snaffle.plugins.policies.repeats import Counts, Repeat, after_the_warning, per_turn, reader, repeat_of
from snaffle.services.agents import PreStep
from snaffle.services.jobs import Jobs
from snaffle.services.tools import AddContext, Call, PostExecute


@attrs.frozen
class Config:
    """The config of the row `repeated-results`."""

    warn: int = attrs.field(default=6, validator=attrs.validators.ge(2))
    """Steps with the same call and result, and nothing new between them."""
    stop: int = attrs.field(default=20, validator=after_the_warning)
    pause: float = attrs.field(default=1, validator=attrs.validators.gt(0))
    """Seconds. A call that takes this long has waited, and the count starts again."""
    patience: float = attrs.field(default=1800, validator=attrs.validators.ge(0))
    """Seconds with nothing new, after which waiting is no excuse."""


class _Turn(msgspec.Struct):
    seen: set[Repeat] = set()
    last_news: float = 0
    counts: Counts = msgspec.field(default_factory=Counts)


def apply(ctx: Context, config: Config) -> None:
    """Count each agent's repeated calls, and warn or stop it."""
    turns = per_turn(ctx, _Turn)

    def waited(call: Call) -> bool:
        if call.name == "job_output" and (jobs := ctx.find(Jobs)):
            polled = call.arguments.get("job_id")
            if any(job.id == polled and job.state == "running" for job in jobs.of(call.agent)):
                return True
        return call.trace.timings.get("execute", 0) >= config.pause

    def count(event: PostExecute) -> AddContext | None:
        if not ((agent := reader(event.call)) and agent.busy):
            return None
        turn, now = turns[agent], trio.current_time()
        if (repeat := repeat_of(event.call, event.outcome.content)) not in turn.seen:
            turn.seen.add(repeat)
            turn.last_news = now
            turn.counts.steps.clear()
        elif now - turn.last_news < config.patience and waited(event.call):
            turn.counts.steps.clear()
        if (times := turn.counts.add(repeat)) < config.warn:
            return None
        return AddContext(
            f"This same call has now given the same result {times} times. Use what you have,"
            " try another way, or tell the user. If you are waiting for a change, pause between calls."
            f" At {config.stop} the turn is stopped."
        )

    def stop(event: PreStep) -> str | None:
        if not ((turn := turns.get(event.agent)) and (over := turn.counts.end_step(config.stop))):
            return None
        name, times = over
        return (
            f"The model made the same call of {name} {times} times with the same result,"
            " so the turn was stopped."
        )

    ctx.on(PostExecute, count)
    ctx.on(PreStep, stop)
