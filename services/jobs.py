"""The `jobs` service: tool calls that go on in the background. Each agent has its own."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import attrs
import trio

from snaffle.kernel import Context, Emit, SnaffleError, Task, suggest
from snaffle.services.agents import Agent, AgentClosed

if TYPE_CHECKING:
    from snaffle.services.tools import Call

MAX_FINISHED = 50
"""Finished jobs that an agent can still read."""

JobState = Literal["running", "done", "failed", "killed"]


@attrs.frozen
class Config:
    max_running: int = attrs.field(default=16, validator=attrs.validators.ge(1))
    """For each agent."""


@attrs.define(eq=False)
class Job:
    id: str
    call: Call
    """Its `trace` has the output so far and, once the job is done or has failed, the outcome."""
    state: JobState = "running"
    ended: trio.Event = attrs.Factory(trio.Event)
    _task: Task[object] = attrs.field(init=False)

    async def kill(self) -> None:
        await self._task.aclose()


@attrs.frozen
class JobEnded(Emit, name="jobs/ended"):
    job: Job


@attrs.define
class _Table:
    jobs: dict[str, Job] = attrs.Factory(dict)
    numbers: Iterator[int] = attrs.Factory(lambda: itertools.count(1))


class Jobs:
    def __init__(self, ctx: Context, max_running: int) -> None:
        self._ctx = ctx
        self._max_running = max_running
        self._tables: dict[Agent | None, _Table] = {}
        ctx.on(AgentClosed, self._forget)

    def of(self, agent: Agent | None) -> Sequence[Job]:
        return list(self._tables[agent].jobs.values()) if agent in self._tables else ()

    def get(self, agent: Agent | None, id: str) -> Job:
        jobs = {job.id: job for job in self.of(agent)}
        if id not in jobs:
            raise SnaffleError(f'There is no job "{id[:100]}".{suggest(id[:100], jobs)}')
        return jobs[id]

    def start(self, call: Call, run: Callable[[], Awaitable[None]]) -> Job:
        """Run a call that has passed its checks. It ends with its agent, and with its tool's plugin."""
        finished = [job for job in self.of(call.agent) if job.state != "running"]
        if len(self.of(call.agent)) - len(finished) >= self._max_running:
            raise SnaffleError(f"{self._max_running} jobs are running, which is the limit. End one first.")
        table = self._tables.setdefault(call.agent, _Table())
        for old in finished[:-MAX_FINISHED]:
            del table.jobs[old.id]
        job = Job(f"job-{next(table.numbers)}", call)
        job._task = (call.agent.ctx if call.agent else self._ctx).spawn(self._run, job, run)
        table.jobs[job.id] = job
        return job

    async def _run(self, job: Job, run: Callable[[], Awaitable[None]]) -> None:
        state: JobState = "killed"
        try:
            await run()
            state = "failed" if job.call.trace.outcome.is_error else "done"
        finally:
            job.state = state
            job.ended.set()
            self._ctx.emit(JobEnded(job))

    def _forget(self, event: AgentClosed) -> None:
        self._tables.pop(event.agent, None)


def apply(ctx: Context, config: Config) -> None:
    ctx.provide(Jobs, Jobs(ctx, config.max_running))
