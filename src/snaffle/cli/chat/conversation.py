"""What chat does with each message and command."""

import time
from collections.abc import Sequence
from itertools import islice
from typing import Protocol

from snaffle.cli.chat.own_command import run_own_command
from snaffle.cli.progress import describe_pending, show_ending
from snaffle.cli.runner import complain
from snaffle.cli.terminal import one_line, say
from snaffle.harness import Harness, reopened
from snaffle.kernel import Context, SnaffleError
from snaffle.services.agents import Agent, Reply, Streamed
from snaffle.services.approval import Answer
from snaffle.services.commands import Commands, is_command
from snaffle.services.content import Text, text_of
from snaffle.services.control import clean
from snaffle.services.history import standing
from snaffle.services.jobs import JobEnded, Jobs
from snaffle.services.llm import Chunk, TextDelta
from snaffle.services.log import AssistantMessage, SessionEvent, ToolCalled, ToolResult, UserMessage
from snaffle.services.mentions import Expanded, Mentions
from snaffle.services.sessions import Logged

RECALLED = 30
"""Messages and calls that are shown again when a session is resumed."""

_PAUSED = "The turn is paused. Use /approve, /reject or /answer for the first call. A message gives all up."


class View(Protocol):
    """What a conversation needs of the full screen, or of plain lines."""

    def show(self, event: SessionEvent | Chunk) -> None:
        """Show one of the agent's events."""

    async def choose(self, title: str, choices: Sequence[str]) -> str | None:
        """Let the user pick one of the choices, or none."""

    def give_back(self, line: str) -> None:
        """Return a message that was not sent, for the user to mend."""


class Conversation:
    """The chat's current agent, which `/clear`, `/resume` and a reload replace."""

    def __init__(
        self, harness: Harness, agent: Agent, view: View, max_steps: int | None, *, typed: bool
    ) -> None:
        self.harness = harness
        self.agent = agent
        self.typed = typed
        """The lines come from a person, and not from a pipe."""
        self.over = False
        self._view = view
        self._max_steps = max_steps
        self._broken: BrokenPipeError | None = None

    def watch(self, ctx: Context) -> None:
        """A plugin that shows the agent's turns, whether a message or a command has started them."""

        def show(session: str, event: SessionEvent | Chunk) -> None:
            if session == self.agent.id and not self._broken:
                try:
                    self._view.show(event)
                except BrokenPipeError as error:
                    self._broken = error
                    self.agent.stop()

        def on_job_ended(event: JobEnded) -> None:
            if event.job.call.agent is self.agent and event.job.state != "killed":
                say(
                    f"{event.job.id} has {'failed' if event.job.state == 'failed' else 'finished'}.", dim=True
                )

        ctx.on(Logged, lambda logged: show(logged.event.session, logged.event))
        ctx.on(Streamed, lambda streamed: show(streamed.agent.id, streamed.chunk))
        ctx.on(JobEnded, on_job_ended)

    def plugin(self, commands: Commands | None) -> None:
        """Add the commands that only chat has."""

        async def new(agent: Agent, argument: str) -> str:
            await self._switch(await self.harness.agent(model=agent.model, max_steps=self._max_steps))
            if (mode := agent.session.history.mode).seq:  # Or /clear would end plan mode unnoticed.
                self.agent.session.append(mode, "user")
            return f"session: {self.agent.id}"

        async def resume(agent: Agent, argument: str) -> str:
            session = (
                await self.harness.sessions.resolve(argument) if argument else await self._pick_session()
            )
            if session and session != agent.id:
                await self._switch(await self.harness.agent(session=session, max_steps=self._max_steps))
                say(f"session: {session}", dim=True)
                if self.typed:
                    self.recall()
            return ""

        async def quit(agent: Agent, argument: str) -> str:
            self.over = True
            return ""

        async def approve(agent: Agent, argument: str) -> str:
            return await self._answer(True)

        async def reject(agent: Agent, argument: str) -> str:
            return await self._answer(Answer("reject", argument))

        async def answer(agent: Agent, argument: str) -> str:
            return await self._answer(argument)

        if commands:
            commands.register("approve", "Let the first call of a paused turn run.", approve, fallback=True)
            commands.register(
                "reject",
                "Refuse the first call of a paused turn. A reason may follow.",
                reject,
                fallback=True,
            )
            commands.register(
                "answer", "Answer the question that a paused turn asks first.", answer, fallback=True
            )
            commands.register(
                "clear", "Start a new session. /resume brings this one back.", new, fallback=True
            )
            commands.register("new", "The same as /clear.", new)
            commands.register(
                "resume", "Pick an earlier session, or name one: /resume [ID]", resume, fallback=True
            )
            commands.register("exit", "Leave. Ctrl-D does the same.", quit)
            commands.register("quit", "The same as /exit.", quit)

    def recall(self) -> None:
        """Show the end of a resumed session, and any messages that were left waiting in it."""
        log = self.agent.session.events
        latest = log.select(UserMessage, AssistantMessage, ToolCalled, ToolResult, reverse=True)
        events = list(islice(standing(log, latest), RECALLED + 1))
        if len(events) > RECALLED:
            say(f"… `snaffle sessions show {self.agent.id}` has what came before.", dim=True)
        for event in reversed(events[:RECALLED]):
            if isinstance(event, UserMessage):
                if event.source == "user":
                    show_message(one_line(text_of(event.content[:1]), 1000))
                continue
            if isinstance(event, AssistantMessage):
                self._view.show(TextDelta(text_of(event.content)))
            self._view.show(event)
        for queued in self.agent.session.history.queued.values():
            if queued.key is None:
                say(f"This goes with your next message: {one_line(text_of(queued.content), 1000)}", dim=True)
        for call in (pending := self.agent.session.history.pending):
            say(describe_pending(call), fg="yellow")
        if pending:
            say(_PAUSED, dim=True)

    def is_message(self, line: str) -> bool:
        """Say whether a line is for the model. Only a person can give a `!command`."""
        return not (is_command(line) or (self.typed and line.startswith("!") and line[1:].strip()))

    async def expand(self, line: str) -> Expanded:
        """Return a message with the files that it names."""
        mentions = self.harness.kernel.find(Mentions)
        return await mentions.expand(self.agent, line) if mentions else Expanded((Text(line),))

    def steer(self, message: Expanded) -> bool:
        """Give a message to the running turn, and say whether there was one."""
        if running := self.agent.session.history.in_turn:
            self.agent.steer(message.content)
            _show_attached(message)
        return running

    async def take(self, line: str) -> bool:
        """Say whether it went well. If not, the user has been told why."""
        try:
            if not self.agent.busy:
                self.agent = await reopened(self.harness, self.agent, max_steps=self._max_steps)
            if self.is_message(line):
                return await self._send(line)
            if not is_command(line):
                await run_own_command(self.harness.kernel, self.agent, line[1:])
            elif not (commands := self.harness.kernel.find(Commands)):
                raise SnaffleError("There are no commands, as the row `commands` is not running.")
            elif output := await commands.run(self.agent, line):
                print(clean(output), flush=True)
            return True
        except BrokenPipeError:
            raise
        except Exception as error:
            complain(error)
            return False

    async def _send(self, line: str) -> bool:
        try:
            message = await self.expand(line)
        except BaseException:
            self._view.give_back(line)
            raise
        _show_attached(message)
        return self._ending(await self.agent.run(message.content))

    async def _switch(self, agent: Agent) -> None:
        old, self.agent = self.agent, agent
        jobs = self.harness.kernel.find(Jobs)
        if running := [job.id for job in (jobs.of(old) if jobs else ()) if job.state == "running"]:
            say(f"Stopped {', '.join(running)}, of the session that you left.", fg="yellow")
        await old.aclose()

    async def _pick_session(self) -> str | None:
        """Offer this workspace's other conversations, newest first."""
        choices = {}
        for info in await self.harness.sessions.list():
            here = info.workspace == str(self.agent.workspace)
            if here and info.title and not info.parent and info.id != self.agent.id:
                when = time.strftime("%b %d %H:%M", time.localtime(info.updated))
                choices[f"{when}  {clean(one_line(info.title, 60))}  {info.id}"] = info.id
        if not choices:
            raise SnaffleError(f"There is no other session in {self.agent.workspace}.")
        return choices.get(await self._view.choose("Resume (type to search):", list(choices)) or "")

    async def _answer(self, answer: Answer | bool | str) -> str:
        answers = {call.call_id: answer for call in self.agent.session.history.pending[:1]}
        self._ending(await self.agent.resume(answers))
        return ""

    def _ending(self, reply: Reply) -> bool:
        if self._broken:
            raise self._broken
        completed = show_ending(reply)
        if reply.pending:
            say(_PAUSED, dim=True)
        return completed


def show_message(text: str) -> None:
    """Print what the user has sent, as it stood in the editor."""
    say("\n> " + text.replace("\n", "\n  "), bold=True)


def _show_attached(message: Expanded) -> None:
    if message.attached:
        say(f"attached: {', '.join(message.attached)}", dim=True)
