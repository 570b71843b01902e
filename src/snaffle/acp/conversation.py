"""One session of an editor's. All of this runs on the trio thread of the session's harness."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from snaffle.acp import updates
from snaffle.acp.updates import Update
from snaffle.harness import Harness, reopened
from snaffle.kernel import Context, SnaffleError
from snaffle.services.agents import Agent, Streamed
from snaffle.services.approval import Answer, ApprovalRequest
from snaffle.services.commands import Commands, is_command
from snaffle.services.content import Content, Text, text_of
from snaffle.services.history import standing
from snaffle.services.host import Notice
from snaffle.services.llm import ReasoningDelta, Retrying, TextDelta
from snaffle.services.log import SessionEvent, ToolCalled, ToolResult
from snaffle.services.modes import ModeChanged, Modes
from snaffle.services.questions import Question
from snaffle.services.sessions import Logged
from snaffle.services.tools import Call, Progress

Choose = Callable[[Update, list[dict[str, str]]], Awaitable[str | None]]
"""Shows a call and some options to the user, and returns the id of the one that they chose, if any."""

_STOP_REASONS = {
    "stopped": "cancelled",
    "token-limit": "max_tokens",
    "step-limit": "max_turn_requests",
    "budget": "max_turn_requests",
    "refusal": "refusal",
}
_LIVE_OUTPUT = 4000
"""Characters of a running call's output that are shown, from its end."""
_LIVE_EVERY = 0.1
"""Seconds between updates of that output, each of which replaces the last."""


class Conversation:
    """Runs an editor's prompts on one agent, and tells the editor all that happens."""

    agent: Agent

    def __init__(self, harness: Harness, send: Callable[[Update], object], choose: Choose) -> None:
        self._harness, self._send, self._choose = harness, send, choose
        self._plans: dict[str, Update] = {}
        """The arguments of each `todo_write` call that has no result yet."""
        self._running: set[Call] = set()
        """The calls whose output is being shown."""
        self._offered: list[dict[str, str]] | None = None

    async def open(self, session: str | None) -> None:
        """Start a session, or load one and tell the editor its history."""
        self.agent = await self._harness.agent(session=session)
        for event in standing(log := self.agent.session.events, log):
            for update in updates.messages(event):
                self._send(update)
            self._show_calls(event)
        await (await self._harness.kernel.load(self.editor)).ready()

    def editor(self, ctx: Context) -> None:
        """The plugin that listens for the editor. Every agent in the harness works for this session."""
        ctx.on(Logged, lambda logged: self._show_calls(logged.event))
        ctx.on(Streamed, self._show_chunk)
        ctx.on(Progress, lambda progress: self._gather(ctx, progress))
        ctx.on(ModeChanged, self._show_mode)
        ctx.on(Notice, self._show_notice)
        ctx.on(ApprovalRequest, self._approve)
        ctx.on(Question, self._ask)

    async def prompt(self, content: Sequence[Content]) -> str:
        """Run a turn or a slash command, and return the protocol's stop reason."""
        self.agent = await reopened(self._harness, self.agent)
        try:
            first, commands = text_of(content[:1]), self._harness.kernel.find(Commands)
            if commands and is_command(first):
                if not all(isinstance(block, Text) for block in content):
                    raise SnaffleError("A command takes only text. Send the attachment in a message.")
                if output := await commands.run(self.agent, text_of(content).rstrip()):
                    self._send(updates.chunk("agent_message", updates.fenced(output)))
                return "end_turn"
            reply = await self.agent.run(content)
            if reply.reason != "completed" and reply.detail:
                self._note(reply.detail)
            return _STOP_REASONS.get(reply.reason, "end_turn")
        finally:
            self.offer_commands()

    def offer_commands(self) -> None:
        """Tell the editor the slash commands, if they have changed."""
        commands = self._harness.kernel.find(Commands)
        listed = (
            [{"name": each.name, "description": each.help} for each in commands.list()] if commands else []
        )
        if listed != self._offered:
            self._offered = listed
            # An editor takes text after a command only if the command says that it has an input.
            offers = [each | {"input": {"hint": "optional"}} for each in listed]
            self._send({"sessionUpdate": "available_commands_update", "availableCommands": offers})

    def modes(self) -> dict[str, Any] | None:
        """Return the modes and the current one, or None in a profile that has no modes."""
        if not (modes := self._harness.kernel.find(Modes)):
            return None
        listed = [
            {"id": m.name, "name": m.name, "description": m.description} for m in modes.list(self.agent)
        ]
        return {"currentModeId": modes.current(self.agent), "availableModes": listed}

    async def set_mode(self, name: str) -> None:
        """Change the mode, also in the middle of a turn."""
        self.agent = await reopened(self._harness, self.agent)
        await self._harness.kernel.get(Modes).set(self.agent, name)

    def _show_calls(self, event: SessionEvent) -> None:
        for update in updates.calls(event, self.agent.workspace):
            self._send(update)
        if event.session != self.agent.id:
            return
        if isinstance(event, ToolCalled) and event.name == "todo_write":
            self._plans[event.call_id] = event.arguments
        elif isinstance(event, ToolResult):
            todos = self._plans.pop(event.call_id, None)
            if todos and not event.is_error:
                self._send(updates.plan(todos))

    def _show_chunk(self, event: Streamed) -> None:
        match event.chunk if event.agent is self.agent else None:
            case TextDelta(text):
                self._send(updates.chunk("agent_message", text))
            case ReasoningDelta(text):
                self._send(updates.chunk("agent_thought", text))
            case Retrying(reason=reason):
                self._note(f"The request failed, and is sent again: {reason}")

    def _show_mode(self, event: ModeChanged) -> None:
        if event.agent is self.agent:
            self._send({"sessionUpdate": "current_mode_update", "currentModeId": event.mode})

    def _show_notice(self, notice: Notice) -> None:
        if notice.level != "info":
            self._note(notice.text)

    def _note(self, text: str) -> None:
        self._send(updates.chunk("agent_message", f"\n\n{updates.fenced(self._harness.mask(text))}\n\n"))

    def _gather(self, ctx: Context, progress: Progress) -> None:
        if (call := progress.call) not in self._running and not call.background:
            self._running.add(call)
            ctx.spawn(self._show_output, call)

    async def _show_output(self, call: Call) -> None:
        position, text = 0, ""
        while not call.trace.ended:
            start, more = call.trace.output.read(position)
            if more:
                position, text = start + len(more), (text + more)[-_LIVE_OUTPUT:]
                self._send(
                    _about(call) | {"sessionUpdate": "tool_call_update", "content": [updates.verbatim(text)]}
                )
            await trio.sleep(_LIVE_EVERY)
        self._running.remove(call)

    async def _approve(self, request: ApprovalRequest) -> Answer:
        options = [
            _option("once", "Allow once", "allow_once"),
            _option("session", f"Allow for the session: {request.covers}", "allow_always"),
            *([_option("always", f"Always allow {request.rule}", "allow_always")] if request.rule else []),
            _option("reject", "Reject", "reject_once"),
        ]
        choice: Any = await self._choose(self._shown(request.call, request.reason), options)
        return Answer(choice or "reject")

    async def _ask(self, question: Question) -> str | None:
        """The protocol has no stable way to ask for free text, so only options can be put."""
        if not question.options:
            return None
        options = [_option(str(place), text, "allow_once") for place, text in enumerate(question.options)]
        options.append(_option("none", "None of these", "reject_once"))
        choice = await self._choose(self._shown(question.call, question.text), options)
        return "" if choice in (None, "none") else question.options[int(choice or 0)]

    def _shown(self, call: Call, why: str) -> Update:
        shown = updates.describe(call.name, call.arguments, call.card, self.agent.workspace)
        return shown | _about(call) | {"content": [*shown["content"], updates.verbatim(why)]}


def _about(call: Call) -> Update:
    return {"toolCallId": updates.call_id(call.agent.id if call.agent else "", call.call_id)}


def _option(id: str, name: str, kind: str) -> dict[str, str]:
    return {"optionId": id, "name": name, "kind": kind}
