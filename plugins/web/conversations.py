"""The agents that the UI has open. Their turns run in tasks of the plugin, so they outlive any browser."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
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
from snaffle.services.budget import Budget
from snaffle.services.commands import Commands
from snaffle.services.content import Content, well_formed
from snaffle.services.host import Notice
from snaffle.services.jobs import Jobs
from snaffle.services.llm import Llm, ModelError
from snaffle.services.log import UserQueued, UserUnqueued
from snaffle.services.sessions import Sessions, new_id
from snaffle.services.store import StoreError
from snaffle.support.tracebacks import describe

MAX_WAITING = 100


class Duplicate(Exception):
    """A message that is being sent again had arrived the first time."""


@attrs.define(eq=False)
class Queued:
    """A stored message that waits for its turn, and the reply once `done` is set."""

    event: UserQueued
    model: str | None
    budget: Budget | None = None
    can_be_held: bool = False
    """Its sender is at a page, and would sooner it waited than followed a turn that failed or paused."""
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


@attrs.frozen(eq=False)
class RunningCommand:
    """A slash command that has not answered yet."""

    line: str
    started: float = attrs.Factory(time.time)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)


@attrs.define(eq=False)
class Conversation:
    """An open agent, and the messages that this server has yet to run on it."""

    agent: Agent
    queue: list[Queued] = attrs.Factory(list)
    held: list[Queued] = attrs.Factory(list)
    """They were behind a turn that failed or paused, and wait until the user goes on."""
    commands: list[RunningCommand] = attrs.Factory(list)
    log: Log | None = None
    """Held once it has been read: nobody else can write to it while the agent is open."""
    running: bool = False
    users: int = 0
    wake: trio.Event = attrs.Factory(trio.Event)

    @property
    def busy(self) -> bool:
        """Whether a turn or a command is running or waiting."""
        return bool(self.running or self.queue or self.commands)

    def hold(self) -> None:
        """Keep the pages' messages from running. They take whichever model the user goes on with."""
        self.held += [attrs.evolve(queued, model=None) for queued in self.queue if queued.can_be_held]
        self.queue = [queued for queued in self.queue if not queued.can_be_held]

    def release(self) -> None:
        """Let the messages that were held run."""
        self.queue, self.held = self.held + self.queue, []

    def drop(self, taken: list[Queued]) -> None:
        """Run none of these, and release whoever waits for their replies."""
        for queued in taken:
            (self.held if queued in self.held else self.queue).remove(queued)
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

    async def start(self, workspace: Path | None, model: str | None, *, kept: bool = True) -> Agent:
        """Start a session. Unless it is `kept`, closing it while it is empty leaves nothing behind."""
        agents, id = self._ctx.kernel.get(Agents), new_id() if kept else None
        agent = await agents.open(session=id, create=kept, workspace=workspace, model=model)
        self._adopt(agent)
        self._activity.touch()
        return agent

    @contextlib.asynccontextmanager
    async def use(
        self, session: str, model: str | None = None, start_in: Path | None = None
    ) -> AsyncIterator[Conversation]:
        """Open the session's agent if need be, and keep it open for the block.

        With the workspace `start_in`, start the session if there is none.
        """
        async with self._opening:
            if not (conversation := self.open.get(session)):
                model = model or self.chosen.get(session)
                agent = await self._ctx.kernel.get(Agents).open(
                    session=session, model=model, create=bool(start_in), workspace=start_in
                )
                conversation = self._adopt(agent)
            conversation.users += 1
        try:
            yield conversation
        finally:
            conversation.users -= 1
            conversation.wake.set()
            self._activity.touch()

    async def send(
        self,
        session: str,
        content: Sequence[Content],
        model: str | None,
        *,
        steer: bool,
        budget: Budget | None = None,
        can_be_held: bool = False,
        unless_after: int | None = None,
    ) -> Queued | None:
        """Queue a turn. With `steer`, join the running one instead, if there is one, and return None.

        Either way the message is on disk when this returns. A sender that got no answer tries again with
        `unless_after`, the last seq that it knew of, and gets `Duplicate` if the message did arrive.
        """
        if not content:
            raise SnaffleError("The message is empty.")
        model = model and self._ctx.kernel.get(Llm).resolve(model)
        async with self.use(session, model) as conversation:
            agent = conversation.agent
            if unless_after is not None and _has_arrived(content, agent, unless_after):
                await agent.session.flush(sync=True)
                raise Duplicate
            # An idle session always takes one, whose turn clears what an earlier process left waiting.
            if conversation.busy and len(agent.session.history.queued) >= MAX_WAITING:
                raise HTTPException(429, f"At most {MAX_WAITING} messages can wait in a session.")
            if steer and conversation.running:
                agent.model = model or agent.model
                await agent.steer(content)
                return None
            queued = Queued(await agent.queue(content), model, budget, can_be_held)
            if conversation.held:
                agent.model = model or agent.model
            conversation.release()
            conversation.queue.append(queued)
            return queued

    async def command(self, conversation: Conversation, line: str) -> str:
        """Run a slash command, which every page shows and can stop, and return its answer."""
        conversation.commands.append(running := RunningCommand(line))
        self._activity.touch()
        token = from_browser.set(True)
        try:
            with running.scope:
                return well_formed(await self._ctx.kernel.get(Commands).run(conversation.agent, line))
            return f"{line.split()[0]} was stopped."
        finally:
            from_browser.reset(token)
            conversation.commands.remove(running)

    async def recover(self, session: str) -> None:
        """End the turn that a process died in. If its writer is alive, the store refuses."""
        async with self._opening:
            if session not in self.open and (sessions := self._ctx.kernel.find(Sessions)):
                with contextlib.suppress(StoreError):
                    await (await sessions.open(session)).aclose()

    async def resume(self, session: str, answers: Answers, model: str | None = None) -> Resuming:
        """Go on with a turn that paused or was cut short. Returns once it has begun, or raises."""
        async with self.use(session) as conversation:
            if conversation.busy:
                raise HTTPException(409, "This session is running, so no call of it is paused.")
            if model:
                conversation.agent.model = self._ctx.kernel.get(Llm).resolve(model)
            conversation.running = True
            self._ctx.spawn(self._resume, conversation, resuming := Resuming(answers))
        await resuming.begun.wait()
        if resuming.refusal:
            raise resuming.refusal
        return resuming

    async def unqueue(self, session: str, seq: int) -> UserQueued | None:
        """Take back a message, and return it if it was still waiting."""
        async with self.use(session) as conversation:
            if not (event := conversation.agent.session.history.queued.get(seq)):
                return None
            conversation.drop(
                [each for each in conversation.held + conversation.queue if each.event.seq == seq]
            )
            await conversation.agent.unqueue(seq)
            return event

    async def stop(self, session: str) -> list[UserQueued]:
        """Stop the turn and any command, and hand back what was queued behind them."""
        if (agents := self._ctx.kernel.find(Agents)) and (agent := agents.find(session)):
            agent.stop()
        if not (conversation := self.open.get(session)):
            return []
        for command in conversation.commands:
            command.scope.cancel()
        conversation.drop(taken := conversation.held + conversation.queue)
        for queued in taken:
            await conversation.agent.unqueue(queued.event.seq)
        self._activity.touch()
        return [queued.event for queued in taken]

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
                if conversation.queue and not (conversation.running or conversation.commands):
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
            queued.reply = await agent.run(queued.event, budget=queued.budget)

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
                if (reply := agent.last_reply) is not earlier and reply:
                    (conversation.hold if reply.reason in ("error", "paused") else conversation.release)()
            # The answer may come to another process, at once.
            if agent.session.history.paused and not conversation.held:
                async with self._opening:
                    if not self._in_use(conversation):
                        await self._close(agent)
        except Exception as error:
            so_far = agent.last_reply if agent.last_reply is not earlier else None
            detail = self._activity.mask(describe(error))
            work.reply = attrs.evolve(so_far or Reply(""), reason="error", detail=detail)
            # The log may be the very thing that failed. A turn whose agent was closed has only been stopped.
            if not (isinstance(error, ModelError) or agent.ctx.closed):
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


def _has_arrived(content: Sequence[Content], agent: Agent, after: int) -> bool:
    """Only the first block counts, as a file that the text names may have changed since."""
    since = agent.session.events[after:]
    taken_back = {event.queued for event in since if type(event) is UserUnqueued}
    return any(
        type(e) is UserQueued and e.content[0] == content[0] and e.seq not in taken_back for e in since
    )
