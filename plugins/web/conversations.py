"""The agents that the UI has open. Their turns run in tasks of the plugin, so they outlive any browser."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import trio
from starlette.exceptions import HTTPException

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.web.activity import Activity
from snaffle.plugins.web.approvals import from_browser
from snaffle.plugins.web.logs import Log
from snaffle.services.agents import Agent, AgentClosed, Agents, Reply
from snaffle.services.approval import Answers, NotPending
from snaffle.services.content import text_of
from snaffle.services.host import Notice
from snaffle.services.jobs import Jobs
from snaffle.services.llm import Llm, ModelError
from snaffle.services.log import UserQueued
from snaffle.services.sessions import Sessions, new_id
from snaffle.support.tracebacks import describe

MAX_WAITING = 100


@attrs.define(eq=False)
class Queued:
    """A stored message that waits for its turn, and the reply once `done` is set."""

    event: UserQueued
    model: str | None
    reply: Reply = Reply("", "stopped", "The message was taken out of the queue.")
    done: trio.Event = attrs.Factory(trio.Event)


@attrs.define(eq=False)
class Resuming:
    """Answers to a paused turn, and its reply once `done` is set."""

    answers: Answers
    reply: Reply = Reply("", "stopped", "The session was closed.")
    refusal: Exception | None = None
    """Why the turn did not begin."""
    begun: trio.Event = attrs.Factory(trio.Event)
    done: trio.Event = attrs.Factory(trio.Event)


@attrs.define(eq=False)
class Conversation:
    """An open agent, and the messages that this server has yet to run on it."""

    agent: Agent
    queue: list[Queued] = attrs.Factory(list)
    log: Log | None = None
    """Held once it has been read: nobody else can write to it while the agent is open."""
    running: bool = False
    users: int = 0
    wake: trio.Event = attrs.Factory(trio.Event)

    @property
    def busy(self) -> bool:
        """Whether a turn is running or waiting."""
        return bool(self.running or self.queue)

    def drop(self, taken: list[Queued]) -> None:
        """Run none of these, and release whoever waits for their replies."""
        for queued in taken:
            self.queue.remove(queued)
            queued.done.set()


class Conversations:
    """Opens agents as requests need them, runs their queues, and closes them once they are idle."""

    def __init__(self, ctx: Context, activity: Activity, idle_seconds: float) -> None:
        self.open: dict[str, Conversation] = {}
        self.chosen: dict[str, str] = {}
        """The model of each closed session whose log does not yet name it."""
        self._ctx = ctx
        self._activity = activity
        self._idle_seconds = idle_seconds
        self._opening = trio.Lock()
        ctx.on(AgentClosed, self._closed)

    async def start(self, workspace: Path | None, model: str | None) -> Agent:
        """Start a session."""
        agents = self._ctx.kernel.get(Agents)
        agent = await agents.open(session=new_id(), create=True, workspace=workspace, model=model)
        self._adopt(agent)
        self._activity.touch()
        return agent

    @contextlib.asynccontextmanager
    async def use(self, session: str, model: str | None = None) -> AsyncIterator[Conversation]:
        """Open the session's agent if need be, and keep it open for the block."""
        async with self._opening:
            if not (conversation := self.open.get(session)):
                model = model or self.chosen.get(session)
                agent = await self._ctx.kernel.get(Agents).open(session=session, model=model)
                conversation = self._adopt(agent)
            conversation.users += 1
        try:
            yield conversation
        finally:
            conversation.users -= 1
            conversation.wake.set()
            self._activity.touch()

    async def send(self, session: str, text: str, model: str | None, *, steer: bool) -> Queued | None:
        """Queue a turn. With `steer`, join the running one instead, if there is one, and return None.

        Either way the message is on disk when this returns.
        """
        if not text.strip():
            raise SnaffleError("The message is empty.")
        model = model and self._ctx.kernel.get(Llm).resolve(model)
        async with self.use(session, model) as conversation:
            agent = conversation.agent
            # An idle session always takes one, whose turn clears what an earlier process left waiting.
            if conversation.busy and len(agent.session.history.queued) >= MAX_WAITING:
                raise HTTPException(429, f"At most {MAX_WAITING} messages can wait in a session.")
            if steer and conversation.running:
                agent.model = model or agent.model
                await agent.steer(text)
                return None
            conversation.queue.append(queued := Queued(await agent.queue(text), model))
            return queued

    async def resume(self, session: str, answers: Answers) -> Resuming:
        """Go on with a paused turn. Returns once the log says so, or raises why it cannot."""
        async with self.use(session) as conversation:
            if conversation.busy:
                raise HTTPException(409, "This session is running, so no call of it is paused.")
            conversation.running = True
            self._ctx.spawn(self._resume, conversation, resuming := Resuming(answers))
        await resuming.begun.wait()
        if resuming.refusal:
            raise resuming.refusal
        return resuming

    async def unqueue(self, session: str, seq: int) -> str | None:
        """Take back a message, and return its text if it was still waiting."""
        async with self.use(session) as conversation:
            if not (event := conversation.agent.session.history.queued.get(seq)):
                return None
            conversation.drop([queued for queued in conversation.queue if queued.event.seq == seq])
            await conversation.agent.unqueue(seq)
            return text_of(event.content)

    async def stop(self, session: str) -> list[str]:
        """Stop the turn, and hand back what was queued behind it."""
        if (agents := self._ctx.kernel.find(Agents)) and (agent := agents.find(session)):
            agent.stop()
        if not (conversation := self.open.get(session)):
            return []
        conversation.drop(taken := conversation.queue[:])
        for queued in taken:
            await conversation.agent.unqueue(queued.event.seq)
        self._activity.touch()
        return [text_of(queued.event.content) for queued in taken]

    async def delete(self, session: str) -> None:
        """Delete a session that is not running."""
        async with self._opening:
            if conversation := self.open.get(session):
                if conversation.busy or conversation.users:
                    raise HTTPException(409, "This session is running. Stop it first.")
                await conversation.agent.aclose()
            await self._ctx.kernel.get(Sessions).delete(session)
            self.chosen.pop(session, None)

    def _adopt(self, agent: Agent) -> Conversation:
        self.open[agent.id] = conversation = Conversation(agent)
        self.chosen.pop(agent.id, None)
        self._ctx.spawn(self._converse, conversation)
        return conversation

    async def _converse(self, conversation: Conversation) -> None:
        from_browser.set(True)
        agent = conversation.agent
        try:
            while not agent.ctx.closed:
                if conversation.queue and not conversation.running:
                    await self._take_turn(conversation, conversation.queue.pop(0))
                    continue
                conversation.wake = trio.Event()
                with trio.move_on_after(self._idle_seconds) as idle:
                    await conversation.wake.wait()
                async with self._opening:
                    if idle.cancelled_caught and not self._in_use(conversation):
                        await self._close(agent)
        finally:
            with trio.CancelScope(shield=True):
                await self._close(agent)
            for queued in conversation.queue:
                queued.reply = Reply(
                    "", "stopped", "The session was closed. This goes with its next message."
                )
                queued.done.set()

    def _in_use(self, conversation: Conversation) -> bool:
        jobs = self._ctx.kernel.find(Jobs)
        has_jobs = jobs is not None and any(job.state == "running" for job in jobs.of(conversation.agent))
        return conversation.busy or conversation.agent.busy or conversation.users > 0 or has_jobs

    async def _close(self, agent: Agent) -> None:
        try:
            await agent.aclose()
        except SnaffleError as error:
            self._ctx.report(error, f"closing of session {agent.id}")

    async def _take_turn(self, conversation: Conversation, queued: Queued) -> None:
        agent = conversation.agent
        agent.model = queued.model or agent.model
        async with self._running(conversation, queued):
            queued.reply = await agent.run(queued.event)

    async def _resume(self, conversation: Conversation, resuming: Resuming) -> None:
        from_browser.set(True)
        agent, turn = conversation.agent, conversation.agent.session.history.turn
        try:
            async with self._running(conversation, resuming):
                try:
                    resuming.reply = await agent.resume(
                        resuming.answers, on_event=lambda _: resuming.begun.set()
                    )
                except SnaffleError as error:
                    if agent.session.history.turn != turn:
                        raise
                    resuming.refusal = HTTPException(409, str(error)) if type(error) is NotPending else error
        finally:
            resuming.begun.set()

    @contextlib.asynccontextmanager
    async def _running(self, conversation: Conversation, work: Queued | Resuming) -> AsyncIterator[None]:
        agent = conversation.agent
        conversation.running, earlier = True, agent.last_reply
        try:
            try:
                yield
            finally:
                conversation.running = False
            if agent.session.history.paused:  # The answer may come to another process, at once.
                async with self._opening:
                    if not self._in_use(conversation):
                        await self._close(agent)
        except Exception as error:
            so_far = agent.last_reply if agent.last_reply is not earlier else None
            detail = self._activity.mask(describe(error))
            work.reply = attrs.evolve(so_far or Reply(""), reason="error", detail=detail)
            if not isinstance(error, ModelError):  # The log may be the very thing that failed.
                self._ctx.emit(Notice(f"The turn failed: {detail}", "error"))
        finally:
            work.done.set()
            conversation.wake.set()
            self._activity.touch()

    def _closed(self, event: AgentClosed) -> None:
        agent = event.agent
        if (conversation := self.open.get(agent.id)) and conversation.agent is agent:
            del self.open[agent.id]
            if not (logged := agent.session.history.snapshot) or logged.model != agent.model:
                self.chosen[agent.id] = agent.model
            conversation.wake.set()
            self._activity.touch()
