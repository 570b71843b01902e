"""Chat on a full terminal: what is settled scrolls up, and what still changes is redrawn below it."""

import contextlib
import os
import termios
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import click
import trio
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from rich.theme import Theme

from snaffle.cli import approve
from snaffle.cli.chat.completion import Offers, Remembered
from snaffle.cli.chat.conversation import Conversation, show_message
from snaffle.cli.chat.editor import Asking, Editor
from snaffle.cli.chat.markdown import MarkdownStream
from snaffle.cli.chat.status import Status
from snaffle.cli.progress import TurnPrinter, latest_line
from snaffle.cli.runner import DONE, complain
from snaffle.cli.terminal import one_line, say, say_styled
from snaffle.kernel import Context, SnaffleError, ungroup
from snaffle.services import tools
from snaffle.services.approval import ApprovalRequest
from snaffle.services.commands import parse_command
from snaffle.services.content import text_of
from snaffle.services.control import clean
from snaffle.services.credentials import Credentials
from snaffle.services.jobs import JobEnded
from snaffle.services.llm import Chunk, ReasoningDelta, Retrying, TextDelta
from snaffle.services.log import AssistantMessage, SessionEvent, StepStart, ToolCalled, TurnEnd, UserMessage
from snaffle.services.questions import Question

FRAME = 0.08
"""Seconds between redraws."""
AT_ONCE = frozenset({"help", "cost", "jobs", "mode", "model", "plugins"})
"""The commands that do not wait for a turn to end."""

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_PLAIN_PASTES, _SHOW_CURSOR, _WRAP_LINES = b"\x1b[?2004l", b"\x1b[?25h", b"\x1b[?7h"
_THEME = Theme({"markdown.code": "cyan"})  # Rich's has a black background, whatever the terminal's is.


class Screen:
    """Draws the conversation, and takes what is typed, also while the agent works."""

    _chat: Conversation
    _status: Status

    def __init__(self) -> None:
        self._console = Console(theme=_THEME, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._reply = MarkdownStream(self._console)
        self._progress = TurnPrinter(live=True)
        self._modes = termios.tcgetattr(0)
        self._editor: Editor | None = None
        self._lines = deque[str]()
        """What has been typed, and waits for its turn."""
        self._leaving = False
        """Ctrl-D has been pressed, and the chat ends once those lines are done."""
        self._commanding = trio.Lock()
        """Held by a command that runs beside a turn, so that the turn's end does not cut it short."""
        self._changed = trio.lowlevel.ParkingLot()
        self._work: trio.CancelScope | None = None
        self._started = 0.0
        self._draft: list[Text] | None = []
        """None when more text has come."""
        self._doing: Callable[[], str] = str
        self._asking = trio.StrictFIFOLock()

    def plugin(self, ctx: Context, credentials: Credentials | None) -> None:
        """Show tools' progress, and put approvals and questions to the user."""

        def on_progress(event: tools.Progress) -> None:
            if not (call := event.call).background:
                self._doing = lambda: f"{call.name}: {latest_line(call, credentials)}"

        ctx.on(tools.Progress, on_progress)
        ctx.on(JobEnded, lambda _: self._draw())
        ctx.on(ApprovalRequest, lambda request: approve.ask(request, self._put))
        ctx.on(Question, lambda question: approve.answer(question, self._put))

    def show(self, event: SessionEvent | Chunk) -> None:
        """Take one of the agent's events."""
        match event:
            case TextDelta(text):
                self._reply.feed(text)
                self._draft, self._doing = None, lambda: "Writing"
                return
            case ReasoningDelta():
                self._doing = lambda: "Thinking"
                return
            case StepStart() | Retrying():
                self._doing = lambda: "Waiting for the model"
            case ToolCalled(name=name):
                self._doing = lambda: f"Running {name}"
            case UserMessage(content, queued) if queued and self._work:
                show_message(text_of(content[:1]))
        if isinstance(event, AssistantMessage | Retrying | TurnEnd):
            self._end_reply()
        self._progress(event)
        self._changed.unpark_all()

    async def converse(self, chat: Conversation, first: str | None) -> int:
        """Take lines until the user leaves."""
        self._chat, self._status, kernel = chat, Status(chat), chat.harness.kernel
        history, offers = Remembered(kernel, lambda: chat.agent), Offers(kernel, lambda: chat.agent)
        self._editor = editor = Editor(history, offers, self._typed, self._stop)
        chat.recall()
        self._lines += [first] if first else []
        try:
            async with editor.running(), trio.open_nursery() as nursery:
                nursery.start_soon(self._status.follow, self._changed.park, self._draw)
                while not chat.over and (self._lines or not self._leaving):
                    if self._lines:
                        await self._take(self._lines.popleft())
                    else:
                        self._draw()
                        await self._changed.park()
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        return DONE

    async def choose(self, title: str, choices: Sequence[str]) -> str | None:
        """Let the user pick one of the choices, or none."""
        assert self._editor
        async with self._asking:
            asking = Asking(click.style(f"{title} ", bold=True), choices=choices)
            return await self._editor.ask(asking, expected=True) or None

    def give_back(self, line: str) -> None:
        """Return a message that was not sent to the editor."""
        if self._editor:
            self._editor.give_back(line)

    def restore(self) -> None:
        """Leave the terminal as it was found. This is safe in a signal handler."""
        with contextlib.suppress(OSError, termios.error):
            termios.tcsetattr(0, termios.TCSANOW, self._modes)
            os.write(1, _PLAIN_PASTES + _SHOW_CURSOR + _WRAP_LINES)

    def _typed(self, line: str | None) -> None:
        if line is None:
            self._leaving = True
        elif self._work and _command(line) in ("exit", "quit"):
            self._chat.over = True
            self._stop()
        else:
            self._lines.append(line)
        self._changed.unpark_all()

    def _stop(self) -> None:
        if self._work:
            self._work.cancel()

    async def _take(self, line: str) -> None:
        """Run one line. If the user stops it, the lines that wait behind it go back to the editor."""
        show_message(line)
        self._started, self._doing = trio.current_time(), lambda: "Working"
        try:
            with trio.CancelScope() as self._work:
                self._draw()  # From now on Ctrl-C stops, even if the line blocks the event loop.
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._animate)
                    nursery.start_soon(self._attend)
                    await self._chat.take(line)
                    async with self._commanding:
                        nursery.cancel_scope.cancel()
            self._end_reply()
            if self._work.cancelled_caught:
                say("Stopped.", fg="yellow")
                self.give_back("\n".join(self._lines))
                self._lines.clear()
        finally:
            self._work = None
            self._changed.unpark_all()

    async def _attend(self) -> None:
        """Take the lines that need not wait: messages that can steer the turn, and some commands."""
        chat = self._chat
        while True:
            if not chat.agent.session.history.in_turn:
                await self._changed.park()
            elif command := next((line for line in self._lines if _command(line) in AT_ONCE), None):
                async with self._commanding:
                    self._lines.remove(command)
                    show_message(command)
                    await chat.take(command)
                self._changed.unpark_all()
            elif self._lines and chat.is_message(line := self._lines[0]):
                try:
                    if chat.steer(await chat.expand(line)):
                        self._lines.popleft()
                except SnaffleError as error:
                    complain(error)
                    self.give_back(self._lines.popleft())
            else:
                await self._changed.park()

    async def _put(self, text: str, prompt: str, read: Callable[[str], Any]) -> Any:
        async with self._asking:
            if not self._editor:
                return None
            say_styled(text.removesuffix("\n"))
            self._doing = lambda: "Pause your typing to answer"
            try:
                asking = Asking(click.style(prompt, bold=True), lambda line: read(line) is not None)
                return read(await self._editor.ask(asking))
            finally:
                self._doing = lambda: "Working"

    async def _animate(self) -> None:
        while True:
            self._draw()
            await trio.sleep(FRAME)

    def _draw(self) -> None:
        if not self._editor:
            return
        console = self._console
        rows = self._working_rows() if self._work else []
        with console.capture() as above:
            for row in rows[-max(console.height - 5, 1) :]:  # What scrolls off the top could not be erased.
                console.print(row)
        self._editor.draw(above.get(), self._status.line(console.width), self._work is not None)

    def _working_rows(self) -> list[Text]:
        console, seconds = self._console, trio.current_time() - self._started
        if self._draft is None:
            self._reply.settle()
            self._draft = self._reply.draft()
        rows = [row for line in self._draft[-console.height :] for row in line.wrap(console, console.width)]
        spinner = Text(f"{_SPINNER[int(seconds / FRAME) % len(_SPINNER)]} ", "cyan")
        rows += [
            Text(),
            spinner + _fitted(self._doing(), f" ({seconds:.0f} s, Esc stops)", console.width - 2),
        ]
        for queued in self._chat.agent.session.history.queued.values():
            rows.append(_fitted(f"↳ {text_of(queued.content[:1])}", " (next step)", console.width))
        waiting = [*self._lines, *["/exit"] * self._leaving]
        return rows + [_fitted(f"↳ {line}", " (waits)", console.width) for line in waiting]

    def _end_reply(self) -> None:
        self._draft = []
        self._draw()
        self._reply.finish()


def _command(line: str) -> str:
    return (parse_command(line) or ("", ""))[0]


def _fitted(text: str, hint: str, width: int) -> Text:
    line = Text(clean(one_line(text)))
    line.truncate(max(width - cell_len(hint) - 1, 1), overflow="ellipsis")
    return line + Text(hint, "dim")
