"""The contract for the `jobs` service: tool calls that go on in the background. Each agent has its own."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, Protocol

import attrs
import trio

from snaffle.kernel import Emit
from snaffle.services.agents import Agent
from snaffle.services.tools import Call

JobState = Literal["running", "done", "failed", "killed"]


class Job(Protocol):
    """One call in the background."""

    id: str
    """The model's name for it, unique among its agent's jobs."""
    call: Call
    """Its `trace` has the output so far and, once the job is done or has failed, the outcome."""
    state: JobState
    ended: trio.Event
    """Set once `state` is no longer `running`."""

    async def kill(self) -> None:
        """Cancel the job, and wait until it has ended."""


@attrs.frozen
class JobEnded(Emit, name="jobs/ended"):
    """A job is done, has failed or was killed."""

    job: Job


class Jobs(Protocol):
    """Runs the calls that ask for `run_in_background`, and keeps them for their agent to look at."""

    def start(self, call: Call, run: Callable[[], Awaitable[None]]) -> Job:
        """Start `run()` for a call that has passed its checks, and emit `JobEnded` when it ends.

        `run` leaves the outcome in `call.trace`. Cancel it when the call's agent closes. To refuse a job,
        raise a `SnaffleError`, whose message the model reads.
        """

    def of(self, agent: Agent | None) -> Sequence[Job]:
        """Return the agent's running and recent jobs, oldest first. None stands for calls with no agent."""
