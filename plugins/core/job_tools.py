"""Lets the model manage its background jobs, and tells it when one ends."""

import weakref
from typing import Annotated

import msgspec
import trio

from snaffle.kernel import Context, suggest
from snaffle.services.agents import Agent
from snaffle.services.content import Content, Text
from snaffle.services.jobs import Job, JobEnded, Jobs
from snaffle.services.tools import Call, ToolError, Tools, tool
from snaffle.support.screen import as_shown

MAX_WAIT = 600


def apply(ctx: Context, tools: Tools, jobs: Jobs) -> None:
    """Register `job_list`, `job_output` and `job_kill`."""
    read_to: weakref.WeakKeyDictionary[Job, int] = weakref.WeakKeyDictionary()

    def find(call: Call, id: str) -> Job:
        known = {job.id: job for job in jobs.of(call.agent)}
        if id not in known:
            raise ToolError(f'There is no job "{id[:100]}".{suggest(id[:100], known)}')
        return known[id]

    @tool(parallel=True, read_only=True)
    async def job_list(call: Call) -> str:
        """List your background jobs."""
        lines = [
            f"{job.id} {job.state}: {job.call.name} {job.call.json[:200]}" for job in jobs.of(call.agent)
        ]
        return "\n".join(lines) or "There are no jobs."

    @tool(parallel=True, read_only=True, timeout=MAX_WAIT + 60)
    async def job_output(
        call: Call,
        job_id: str,
        wait: Annotated[float, msgspec.Meta(ge=0, le=MAX_WAIT), "Seconds to wait for its end."] = 0,
    ) -> list[Content]:
        """Read a running job's new output, or a finished job's result."""
        job = find(call, job_id)
        with trio.move_on_after(wait):
            await job.ended.wait()
        if job.state in ("done", "failed"):
            return [Text(f"{_status(job)}\n"), *job.call.trace.outcome.content]
        start, output = job.call.trace.output.read(since := read_to.get(job, 0))
        # An unfinished line is given again with its end, so that the policies see each line whole.
        read_to[job] = start + output.rfind("\n") + 1
        lost = f"[{start - since} earlier characters were dropped.]\n" if start > since else ""
        return [Text(f"{_status(job)}\n{lost}{as_shown(output) or '[No new output.]'}")]

    @tool
    async def job_kill(call: Call, job_id: str) -> str:
        """Stop a background job."""
        await (job := find(call, job_id)).kill()
        return _status(job)

    def unneeded(agent: Agent | None) -> str | None:
        needed = tools.has_background(agent) or jobs.of(agent)
        return None if needed else "It is offered while some tool can run in the background."

    def tell(event: JobEnded) -> None:
        job, agent = event.job, event.job.call.agent
        if agent and job.state != "killed" and not agent.ctx.closed:
            agent.inject(f"The background job {_status(job)} Read its result with job_output.", ctx.name)

    for each in (job_list, job_output, job_kill):
        tools.register(each, unneeded=unneeded)
    ctx.on(JobEnded, tell)


def _status(job: Job) -> str:
    if job.state == "killed" and job.call.trace.abandoned:
        return f"{job.id} ({job.call.name}) could not be stopped and may still be running."
    verb = {"running": "is running", "done": "is done", "failed": "has failed", "killed": "was killed"}
    return f"{job.id} ({job.call.name}) {verb[job.state]}."
