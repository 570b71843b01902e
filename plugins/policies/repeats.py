"""What the policies against repeated calls share: which calls count, and the counting within a turn."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from snaffle.kernel import Context
from snaffle.services.agents import Agent, AgentClosed, TurnEnded
from snaffle.services.tools import Call

T = TypeVar("T")

Repeat = tuple[str, int]
"""A tool's name, and the hash of a call's arguments and of whatever else must be the same."""


def repeat_of(call: Call, also: object) -> Repeat:
    """Return what is equal for two calls that have the same tool, arguments and `also`."""
    return call.name, hash((msgspec.json.encode(call.arguments, order="sorted"), also))


def reader(call: Call) -> Agent | None:
    """Return the agent whose model reads this result next. None does for a job's or a nested call's."""
    return None if call.parent or (call.background and call.trace.runs) else call.agent


class Counts(msgspec.Struct):
    """How often each call has come. It counts once a step, so that a warning is read before the stop."""

    steps: collections.Counter[Repeat] = msgspec.field(default_factory=collections.Counter)
    _this_step: set[Repeat] = set()

    def add(self, repeat: Repeat) -> int:
        """Count a call, and return its count."""
        self.steps[repeat] += repeat not in self._this_step
        self._this_step.add(repeat)
        return self.steps[repeat]

    def end_step(self, limit: int) -> tuple[str, int] | None:
        """If a call of the step that has ended has reached `limit`, return its tool's name and its count."""
        latest, self._this_step = self._this_step, set()
        return next(((each[0][:100], self.steps[each]) for each in latest if self.steps[each] >= limit), None)


def per_turn(ctx: Context, make: Callable[[], T]) -> dict[Agent, T]:
    """Return a dict that makes a value for each agent that is looked up, and drops it when the turn ends."""
    turns: dict[Agent, T] = collections.defaultdict(make)

    def forget(event: TurnEnded | AgentClosed) -> None:
        turns.pop(event.agent, None)

    ctx.on(TurnEnded, forget)
    ctx.on(AgentClosed, forget)
    return turns


def after_the_warning(config: Any, _: object, stop: int) -> None:
    """Validate a config's `stop` against its `warn`."""
    if stop <= config.warn:
        raise ValueError(f"must be more than warn, which is {config.warn}")
