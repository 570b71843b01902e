"""Chat on a full terminal: what is settled scrolls up, and what still changes is redrawn below it."""

import contextlib
import os
import termios
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

import trio
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text
from rich.theme import Theme

from snaffle.cli import approve
from snaffle.cli.chat.markdown import MarkdownStream
from snaffle.cli.progress import TurnPrinter, latest_line
from snaffle.cli.terminal import one_line
from snaffle.kernel import Context, ungroup
from snaffle.services import tools
from snaffle.services.approval import ApprovalRequest
from snaffle.services.control import clean
from snaffle.services.credentials import Credentials
from snaffle.services.llm import Chunk, ReasoningDelta, Retrying, TextDelta
from snaffle.services.log import AssistantMessage, SessionEvent, StepStart, ToolCalled, TurnEnd
from snaffle.services.questions import Question

T = TypeVar("T")

FRAME = 0.08
"""Seconds between redraws."""

_MARK_PASTES, _PLAIN_PASTES, _SHOW_CURSOR = b"\x1b[?2004h", b"\x1b[?2004l", b"\x1b[?25h"
_THEME = Theme({"markdown.code": "cyan"})  # Rich's has a black background, whatever the terminal's is.


class Screen:
    """Draws a turn: the reply as Markdown, the calls, and a line that says what is going on."""

    def __init__(self) -> None:
        self._console = Console(theme=_THEME, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._reply = MarkdownStream(self._console)
        self._progress = TurnPrinter(live=True)
        self._spinner = Spinner("dots", style="cyan")
        self._modes = termios.tcgetattr(0)
        self._live: Live | None = None
        self._busy = False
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
        ctx.on(ApprovalRequest, lambda request: self._pausing(lambda: approve.ask(request)))
        ctx.on(Question, lambda question: self._pausing(lambda: approve.answer(question)))

    def show(self, event: SessionEvent | Chunk) -> None:
        """Take one of a turn's events."""
        match event:
            case TextDelta(text):
                self._reply.feed(text)
                self._draft, self._doing = None, lambda: "Writing"
                return
            case ReasoningDelta():
                self._doing = lambda: "Thinking"
            case StepStart() | Retrying():
                self._doing = lambda: "Waiting for the model"
            case ToolCalled(name=name):
                self._doing = lambda: f"Running {name}"
        if isinstance(event, AssistantMessage | Retrying | TurnEnd):
            self._end_reply()
        self._progress(event)

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Hold the terminal, and keep redrawing it, for the length of the block."""
        started, self._doing, self._busy = trio.current_time(), lambda: "Working", True

        async def animate() -> None:
            while True:
                await trio.sleep(FRAME)
                if self._live:
                    self._draw(self._live, trio.current_time() - started)

        self._take_terminal()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(animate)
                yield
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        finally:
            self._busy = False
            self._end_reply()
            self._give_terminal_back()

    def restore(self) -> None:
        """Leave the terminal as it was found. This is safe in a signal handler."""
        with contextlib.suppress(OSError, termios.error):
            termios.tcsetattr(0, termios.TCSANOW, self._modes)
            os.write(1, _PLAIN_PASTES + _SHOW_CURSOR)

    def _draw(self, live: Live, seconds: float) -> None:
        console = self._console
        if self._draft is None:
            live.update(Group())
            self._reply.settle()
            self._draft = self._reply.draft()
        # What scrolls off the top could not be erased.
        rows = [row for line in self._draft[-console.height :] for row in line.wrap(console, console.width)]
        status = Text(f"{clean(one_line(self._doing()))}", "dim")
        hint = Text(f" ({seconds:.0f} s, Ctrl-C stops)", "dim")
        status.truncate(max(console.width - len(hint) - 3, 1), overflow="ellipsis")
        self._spinner.update(text=status + hint)
        live.update(Group(*rows[-max(console.height - 4, 1) :], Text(), self._spinner), refresh=True)

    def _end_reply(self) -> None:
        if self._live:
            self._live.update(Group(), refresh=True)
        self._reply.finish()
        self._draft = []

    async def _pausing(self, ask: Callable[[], Awaitable[T]]) -> T | None:
        async with self._asking:
            if not self._busy:
                return None  # The editor has the keyboard.
            with self._paused():
                return await ask()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._give_terminal_back()
        try:
            yield
        finally:
            if self._busy:
                self._take_terminal()

    def _take_terminal(self) -> None:
        """What is typed or pasted meanwhile is not echoed into the reply. It waits for the editor."""
        modes = termios.tcgetattr(0)
        modes[3] &= ~(termios.ECHO | termios.ICANON)
        termios.tcsetattr(0, termios.TCSANOW, modes)
        os.write(1, _MARK_PASTES)
        self._live = Live(Group(), console=self._console, auto_refresh=False, transient=True)
        self._live.start()

    def _give_terminal_back(self) -> None:
        if live := self._live:
            self._live = None
            live.update(Group(), refresh=True)
            live.stop()
            self.restore()
