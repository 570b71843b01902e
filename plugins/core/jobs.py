"""The default `jobs` service: runs background calls as tasks of their agent."""

import itertools
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence

import attrs
import msgspec
import trio

from snaffle.kernel import Context, SnaffleError, Task
from snaffle.services.agents import Agent, AgentClosed
from snaffle.services.content import text_of
from snaffle.services.jobs import Job, JobEnded, Jobs, JobState
from snaffle.services.log import ToolResult
from snaffle.services.tools import Call

MAX_FINISHED = 50
"""Finished jobs that an agent can still read."""


@attrs.frozen
class Config:
    """The config of the row `jobs`."""

    max_running: int = attrs.field(default=16, validator=attrs.validators.ge(1))
    """For each agent."""


@attrs.define(eq=False)
class _Job:
    id: str
    call: Call
    state: JobState = "running"
    ended: trio.Event = attrs.Factory(trio.Event)
    task: Task[object] = attrs.field(init=False)

    async def kill(self) -> None:
        await self.task.aclose()


class _Table(msgspec.Struct):
    numbers: Iterator[int]
    jobs: dict[str, Job] = {}


class TaskJobs:
    """The default `Jobs`. That protocol says what each method does."""

    def __init__(self, ctx: Context, max_running: int) -> None:
        self._ctx = ctx
        self._max_running = max_running
        self._tables: dict[Agent | None, _Table] = {}
        ctx.on(AgentClosed, self._forget)

    def of(self, agent: Agent | None) -> Sequence[Job]:
        return list(self._tables[agent].jobs.values()) if agent in self._tables else ()

    def start(self, call: Call, run: Callable[[], Awaitable[None]]) -> Job:
        finished = [job for job in self.of(call.agent) if job.state != "running"]
        if len(self.of(call.agent)) - len(finished) >= self._max_running:
            raise SnaffleError(f"{self._max_running} jobs are running, which is the limit. End one first.")
        if not (table := self._tables.get(call.agent)):
            table = self._tables[call.agent] = _Table(itertools.count(_last_number(call.agent) + 1))
        for old in finished[:-MAX_FINISHED]:
            del table.jobs[old.id]
        job = _Job(f"job-{next(table.numbers)}", call)
        job.task = (call.agent.ctx if call.agent else self._ctx).spawn(self._run, job, run)
        table.jobs[job.id] = job
        return job

    async def _run(self, job: _Job, run: Callable[[], Awaitable[None]]) -> None:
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


def _last_number(agent: Agent | None) -> int:
    """A resumed session goes on counting, or its model would take a new job for one of the past."""
    results = agent.session.events.select(ToolResult) if agent else ()
    found = (re.match(r"Started job-(\d{1,9})\. ", text_of(result.content)) for result in results)
    return max((int(match[1]) for match in found if match), default=0)


def apply(ctx: Context, config: Config) -> None:
    """Provide `Jobs`."""
    ctx.provide(Jobs, TaskJobs(ctx, config.max_running))
