"""Tells a model that it keeps making the same call for the same result, and stops the turn if it goes on.

A repeat counts only while nothing new happens, so running the same tests after each edit is no loop. Nor is
polling, which is told from a loop by the waiting between its calls.
"""

import collections

import attrs
import msgspec
import trio

from snaffle.kernel import Context
from snaffle.services.agents import Agent, AgentClosed, PreStep, TurnEnded
from snaffle.services.jobs import Jobs
from snaffle.services.tools import AddContext, Call, PostExecute

Repeat = tuple[str, int]
"""A tool's name, and the hash of a call's arguments and result."""


@attrs.frozen
class Config:
    """The config of the row `repeated-results`."""

    warn: int = attrs.field(default=6, validator=attrs.validators.ge(2))
    """Steps with the same call and result, and nothing new between them."""
    stop: int = attrs.field(default=20)
    pause: float = attrs.field(default=1, validator=attrs.validators.gt(0))
    """Seconds. A call that takes this long has waited, and the count starts again."""
    patience: float = attrs.field(default=1800, validator=attrs.validators.ge(0))
    """Seconds with nothing new, after which waiting is no excuse."""

    @stop.validator
    def _after_the_warning(self, _: object, stop: int) -> None:
        if stop <= self.warn:
            raise ValueError(f"must be more than warn, which is {self.warn}")


@attrs.define
class _Turn:
    seen: set[Repeat] = attrs.Factory(set)
    last_news: float = 0
    counts: collections.Counter[Repeat] = attrs.Factory(collections.Counter)
    this_step: set[Repeat] = attrs.Factory(set)
    """A call counts once a step, so that the model has read the warning before it is stopped."""


def apply(ctx: Context, config: Config) -> None:
    """Count each agent's repeated calls, and warn or stop it."""
    turns: dict[Agent, _Turn] = collections.defaultdict(_Turn)

    def waited(call: Call) -> bool:
        if call.name == "job_output" and (jobs := ctx.find(Jobs)):
            polled = call.arguments.get("job_id")
            if any(job.id == polled and job.state == "running" for job in jobs.of(call.agent)):
                return True
        return call.trace.timings.get("execute", 0) >= config.pause

    def count(event: PostExecute) -> AddContext | None:
        call = event.call
        if not (call.agent and call.agent.busy) or (call.background and call.trace.runs):
            return None
        turn, now = turns[call.agent], trio.current_time()
        arguments = msgspec.json.encode(call.arguments, order="sorted")
        repeat = call.name, hash((arguments, event.outcome.content))
        if repeat not in turn.seen:
            turn.seen.add(repeat)
            turn.last_news = now
            turn.counts.clear()
        elif now - turn.last_news < config.patience and waited(call):
            turn.counts.clear()
        turn.counts[repeat] += repeat not in turn.this_step
        turn.this_step.add(repeat)
        if turn.counts[repeat] < config.warn:
            return None
        return AddContext(
            f"This same call has now given the same result {turn.counts[repeat]} times. Use what you have,"
            " try another way, or tell the user. If you are waiting for a change, pause between calls."
            f" At {config.stop} the turn is stopped."
        )

    def stop(event: PreStep) -> str | None:
        if not (turn := turns.get(event.agent)):
            return None
        latest, turn.this_step = turn.this_step, set()
        for repeat in latest:
            if (times := turn.counts[repeat]) >= config.stop:
                return (
                    f"The model made the same call of {repeat[0][:100]} {times} times with the same result,"
                    " so the turn was stopped."
                )
        return None

    def forget(event: TurnEnded | AgentClosed) -> None:
        turns.pop(event.agent, None)

    ctx.on(PostExecute, count)
    ctx.on(PreStep, stop)
    ctx.on(TurnEnded, forget)
    ctx.on(AgentClosed, forget)
