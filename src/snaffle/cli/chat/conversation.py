"""What chat does with each message and command."""

from collections.abc import Sequence

from snaffle.cli.progress import describe_pending, show_ending
from snaffle.cli.runner import complain
from snaffle.cli.terminal import one_line, say
from snaffle.harness import Harness
from snaffle.kernel import SnaffleError
from snaffle.services.agents import Agent, OnEvent, Reply
from snaffle.services.approval import Answer
from snaffle.services.commands import Commands, SlashCommand, is_command
from snaffle.services.content import text_of
from snaffle.services.control import clean
from snaffle.services.llm import TextDelta
from snaffle.services.log import AssistantMessage, ToolCalled, ToolResult, UserMessage

RECALLED = 30
"""Messages and calls that are shown again when a session is resumed."""

_PAUSED = "The turn is paused. Use /approve, /reject or /answer for the first call. A message gives all up."


class Conversation:
    """The chat's current agent, which `/new` and a reload replace."""

    def __init__(self, harness: Harness, agent: Agent, show: OnEvent, max_steps: int | None) -> None:
        self.agent = agent
        self.over = False
        self._harness = harness
        self._show = show
        self._max_steps = max_steps

    def plugin(self, commands: Commands | None) -> None:
        """Add the commands that only chat has."""

        async def new(agent: Agent, argument: str) -> str:
            self.agent = await self._harness.agent(model=agent.model, max_steps=self._max_steps)
            await agent.aclose()
            return f"session: {self.agent.id}"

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
            commands.register("approve", "Let the first call of a paused turn run.", approve)
            commands.register(
                "reject", "Refuse the first call of a paused turn. A reason may follow.", reject
            )
            commands.register("answer", "Answer the question that a paused turn asks first.", answer)
            commands.register("new", "Start a new session.", new)
            commands.register("exit", "Leave. Ctrl-D does the same.", quit)
            commands.register("quit", "The same as /exit.", quit)

    def commands(self) -> Sequence[SlashCommand]:
        """Return the commands to complete."""
        return commands.list() if (commands := self._harness.kernel.find(Commands)) else ()

    def recall(self) -> None:
        """Show the end of a resumed session, and any messages that were left waiting in it."""
        kinds = UserMessage | AssistantMessage | ToolCalled | ToolResult
        events = [event for event in self.agent.session.events if isinstance(event, kinds)]
        if len(events) > RECALLED:
            say(f"… `snaffle sessions show {self.agent.id}` has what came before.", dim=True)
        for event in events[-RECALLED:]:
            if isinstance(event, UserMessage) and event.source == "user":
                say(f"\n> {one_line(text_of(event.content), 1000)}", bold=True)
            elif isinstance(event, AssistantMessage):
                self._show(TextDelta(text_of(event.content)))
            self._show(event)
        for queued in self.agent.session.history.queued.values():
            if queued.key is None:
                say(f"This goes with your next message: {one_line(text_of(queued.content), 1000)}", dim=True)
        for call in (pending := self.agent.session.history.pending):
            say(describe_pending(call), fg="yellow")
        if pending:
            say(_PAUSED, dim=True)

    async def take(self, line: str) -> bool:
        """Say whether it went well. If not, the user has been told why."""
        try:
            await self._reopen()
            if not is_command(line):
                return _ending(await self.agent.run(line, on_event=self._show))
            if not (commands := self._harness.kernel.find(Commands)):
                raise SnaffleError("There are no commands, as the row `commands` is not running.")
            if output := await commands.run(self.agent, line):
                print(clean(output), flush=True)
            return True
        except BrokenPipeError:
            raise
        except Exception as error:
            complain(error)
            return False

    async def _answer(self, answer: Answer | bool | str) -> str:
        answers = {call.call_id: answer for call in self.agent.session.history.pending[:1]}
        _ending(await self.agent.resume(answers, on_event=self._show))
        return ""

    async def _reopen(self) -> None:
        """An agent ends when a service that it rests on is reloaded. Its session goes on."""
        await self._harness.tree.settled()
        if (old := self.agent).ctx.closed:
            await old.aclose()
            self.agent = await self._harness.agent(
                session=old.id, create=True, model=old.model, max_steps=self._max_steps
            )


def _ending(reply: Reply) -> bool:
    completed = show_ending(reply)
    if reply.pending:
        say(_PAUSED, dim=True)
    return completed
