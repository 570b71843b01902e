"""The background jobs of the UI's sessions. How each one ended is logged, so that its card stays true."""

import contextlib
from typing import Literal

import msgspec
from starlette.exceptions import HTTPException

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.web.activity import Activity, Tail
from snaffle.plugins.web.approvals import from_browser
from snaffle.services.agents import Agents
from snaffle.services.cards import Card, TerminalCard
from snaffle.services.content import text_of
from snaffle.services.jobs import Job, JobEnded, Jobs
from snaffle.services.log import PluginEvent
from snaffle.services.sessions import Session
from snaffle.services.store import StoreError

JOB_END = "web/job-end"


class JobEnd(msgspec.Struct, frozen=True):
    """The data of a `web/job-end` event."""

    call_id: str
    status: Literal["done", "failed", "stopped"]
    output: str = ""
    dropped: int = 0


def exited_badly(card: Card | None) -> bool:
    """A command's non-zero status is no error of its tool, but the user sees it as a failure."""
    return isinstance(card, TerminalCard) and bool(card.exit_code)


def output_of(job: Job) -> Tail:
    """Return the end of what a job has printed so far."""
    dropped, text = job.call.trace.output.read()
    return Tail("", dropped).extended(text)


class Background:
    """Finds and stops a session's jobs, and logs their ends."""

    def __init__(self, ctx: Context, activity: Activity) -> None:
        self._ctx = ctx
        self._activity = activity
        ctx.on(JobEnded, self._ended)

    def of(self, session: str) -> list[Job]:
        """Return the session's running and recent jobs in this process."""
        agents, jobs = self._ctx.kernel.find(Agents), self._ctx.kernel.find(Jobs)
        return list(jobs.of(agent)) if jobs and agents and (agent := agents.find(session)) else []

    async def stop(self, session: str, id: str) -> None:
        """End a job, and tell the model, which would otherwise wait for it."""
        job = next((job for job in self.of(session) if job.id == id and job.state == "running"), None)
        if not (job and job.call.agent):
            raise HTTPException(404, "This job is not running. It may have just ended.")
        await job.kill()
        job.call.agent.inject(f"The user stopped the background job {id}.", self._ctx.name)

    def _ended(self, event: JobEnded) -> None:
        job, agent = event.job, event.job.call.agent
        if agent and from_browser.get():
            with contextlib.suppress(SnaffleError):  # The session, or this plugin, has closed.
                agent.session.append(PluginEvent(JOB_END, msgspec.to_builtins(end_of(job))), self._ctx.name)
                self._ctx.spawn(_store, agent.session)
        self._activity.touch()


async def _store(session: Session) -> None:
    with contextlib.suppress(StoreError):  # The session's next flush tries again.
        await session.flush()


def end_of(job: Job) -> JobEnd:
    """Say how a job ended. Its output is the one that the policies have seen."""
    outcome = job.call.trace.outcome
    if job.state == "killed":
        return JobEnd(job.call.call_id, "stopped")
    failed, tail = outcome.is_error or exited_badly(outcome.card), Tail().extended(text_of(outcome.content))
    return JobEnd(job.call.call_id, "failed" if failed else "done", tail.text, tail.dropped)
