"""The foot of the screen: what is still changing, the message being typed, and the status line.

It stays up for the whole chat. prompt_toolkit runs on asyncio, so it has a thread of its own.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence

import attrs
import trio
from prompt_toolkit.application import Application, run_in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer, ThreadedCompleter
from prompt_toolkit.data_structures import Size
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.formatted_text import ANSI, AnyFormattedText, StyleAndTextTuples, to_formatted_text
from prompt_toolkit.history import History
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.containers import AnyContainer, ConditionalContainer
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.layout.processors import AfterInput, BeforeInput, ConditionalProcessor
from prompt_toolkit.widgets import SearchToolbar

from snaffle.cli.chat.stand_in import FrameOutput, StandIn, WholePastes
from snaffle.cli.runner import PATIENCE
from snaffle.cli.terminal import one_line, say, say_styled
from snaffle.kernel import ungroup
from snaffle.services.control import clean
from snaffle.support.threads import in_thread

QUIET = 1.0
"""Seconds without a key after which a question takes the keyboard."""
GLANCE = 0.3
"""Seconds for which a question is on the screen before a key can be meant for it."""
SHOWN_CHOICES = 8

_GREY = "ansibrightblack"


@attrs.define(eq=False)
class Asking:
    """A question that borrows the editor's line."""

    prompt: str
    understands: Callable[[str], bool] = bool
    choices: Sequence[str] = ()
    """If there are any, typing narrows them down and the answer is one of them."""
    at: int = 0
    answer: str = ""
    done: trio.Event = attrs.Factory(trio.Event)

    def fitting(self, typed: str) -> list[str]:
        """Return the choices that hold the typed text."""
        return [choice for choice in self.choices if typed.casefold() in choice.casefold()]


class Editor:
    """Reads messages at any time. Its public methods are for trio's thread, and the rest run in its own.

    `on_line` gets each message, or None at Ctrl-D. It and `on_stop` are called in trio's thread.
    """

    def __init__(
        self,
        history: History,
        completer: Completer,
        on_line: Callable[[str | None], None],
        on_stop: Callable[[], None],
    ) -> None:
        self._on_line, self._on_stop = on_line, on_stop
        self._token = trio.lowlevel.current_trio_token()
        self._above = self._status = ""
        self._busy = False
        self._stopped_at: float | None = None
        self._typed_at = 0.0
        self._asking: Asking | None = None
        self._aside = Document()
        """The message that was being typed when a question took the keyboard."""
        self._buffer = Buffer(
            history=history,
            completer=ThreadedCompleter(completer),
            complete_while_typing=Condition(lambda: not self._asking),
            accept_handler=self._accept,
            tempfile_suffix=".md",
        )
        output = FrameOutput(sys.stdout, _size, os.environ.get("TERM"))
        keyboard = Vt100Input(sys.stdin)
        keyboard.stdin_reader = WholePastes(keyboard.fileno(), sys.stdin.encoding)
        self._app: Application[None] = Application(
            self._layout(),
            key_bindings=self._keys(),
            input=keyboard,
            output=output,
            erase_when_done=True,
            min_redraw_interval=0.02,
        )
        self._app.ttimeoutlen = 0.1
        self._app.key_processor.before_key_press += self._note_key
        self._stand_in = StandIn(self._app, output)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Hold the terminal during the block. What is printed meanwhile appears above the editor."""
        started = trio.Event()

        def run() -> None:
            with contextlib.suppress(EOFError, OSError):  # The terminal has gone.
                self._app.run(lambda: self._token.run_sync_soon(started.set), False, handle_sigint=False)

        async def serve() -> None:
            with trio.CancelScope(shield=True):
                await in_thread(run)
            started.set()
            self._on_line(None)
            self._on_stop()

        streams = sys.stdout, sys.stderr
        sys.stdout = sys.stderr = self._stand_in
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve)
                try:
                    with trio.CancelScope(shield=True):
                        await started.wait()
                    yield
                finally:
                    self._soon(lambda: self._app.is_done or self._app.exit())
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        finally:
            sys.stdout, sys.stderr = streams
            with contextlib.suppress(OSError):
                print(self._stand_in.take(whole_lines=False), end="", flush=True)

    def draw(self, above: str, status: str, busy: bool) -> None:
        """Set the styled lines above the message, and the plain one below it."""
        if (above, status, busy) != (self._above, self._status, self._busy):
            self._above, self._status, self._busy = above, status, busy
            self._stopped_at = self._stopped_at if busy else None
            self._app.invalidate()

    def give_back(self, text: str) -> None:
        """Put a message that was not sent in front of what is being typed."""
        self._soon(lambda: self._set_draft("\n".join(filter(None, [text, self._draft()]))))

    async def ask(self, asking: Asking, *, expected: bool = False) -> str:
        """Return the answer, which is empty at Ctrl-D. The message being typed is kept, and comes back.

        Unless the user has `expected` the question, their keys go to the message until they pause.
        """

        def withdraw() -> None:
            if self._asking is asking:
                self._hand_back("" if asking.choices else self._buffer.text)

        try:
            if not expected:
                await trio.sleep(GLANCE)
                while (left := self._typed_at + QUIET - time.monotonic()) > 0:
                    await trio.sleep(left)
            self._soon(lambda: self._borrow(asking))
            await asking.done.wait()
            return asking.answer
        finally:
            self._soon(withdraw)

    def _soon(self, act: Callable[[], object]) -> None:
        def act_and_redraw() -> None:
            act()
            self._app.invalidate()

        if (loop := self._app.loop) and (context := self._app.context):
            with contextlib.suppress(RuntimeError):  # It has just closed.
                loop.call_soon_threadsafe(act_and_redraw, context=context.copy())

    def _note_key(self, _: object) -> None:
        self._typed_at = time.monotonic()

    def _draft(self) -> str:
        return self._aside.text if self._asking else self._buffer.text

    def _set_draft(self, text: str) -> None:
        if self._asking:
            self._aside = Document(text)
        else:
            self._buffer.document = Document(text)

    def _borrow(self, asking: Asking) -> None:
        self._asking, self._aside = asking, self._buffer.document
        self._buffer.reset()

    def _hand_back(self, unsent: str = "") -> None:
        self._asking = None
        self._buffer.reset(Document(self._aside.text + unsent) if unsent else self._aside)

    def _accept(self, buffer: Buffer) -> bool:
        if self._asking:
            return True  # It was written in $EDITOR, and waits for Enter.
        if buffer.text.strip():
            buffer.append_to_history()  # It belongs to this session, even if it then starts another.
            self._token.run_sync_soon(self._on_line, buffer.text)
        return False

    def _answer(self, asking: Asking, answer: str) -> None:
        if not asking.choices:
            say_styled(asking.prompt + clean(answer))
        self._hand_back()
        asking.answer = answer
        self._token.run_sync_soon(asking.done.set)

    def _enter(self, event: KeyPressEvent) -> None:
        buffer, asking = self._buffer, self._asking
        if buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif not asking:
            buffer.validate_and_handle()
        elif asking.choices:
            if fitting := asking.fitting(buffer.text):
                self._answer(asking, fitting[asking.at % len(fitting)])
        elif buffer.text.strip() and asking.understands(buffer.text):
            self._answer(asking, buffer.text)
        elif buffer.text.strip():
            say("That is none of the answers, so it is kept for your message.", fg="yellow")
            self._set_draft(self._draft() + buffer.text)
            buffer.reset()

    def _stop(self, event: KeyPressEvent) -> None:
        if self._asking and self._asking.choices:
            self._answer(self._asking, "")
        elif self._busy or self._asking:
            self._stopped_at = self._stopped_at or time.monotonic()
            self._token.run_sync_soon(self._on_stop)

    def _interrupt(self, event: KeyPressEvent) -> None:
        if self._stopped_at and time.monotonic() - self._stopped_at > PATIENCE and self._busy:
            os.kill(os.getpid(), signal.SIGINT)
        elif self._busy or self._asking:
            self._stop(event)
        else:
            self._buffer.reset(append_to_history=True)

    def _end(self, event: KeyPressEvent) -> None:
        if self._asking:
            self._answer(self._asking, "")
        else:
            self._token.run_sync_soon(self._on_line, None)

    def _move(self, event: KeyPressEvent) -> None:
        assert self._asking
        self._asking.at += -1 if event.key_sequence[0].key == "up" else 1

    def _keys(self) -> KeyBindings:
        keys, editing = KeyBindings(), ~is_searching
        choosing = Condition(lambda: bool(self._asking and self._asking.choices))
        # Alt and a key come as Esc and that key together.
        alone = Condition(lambda: not self._app.key_processor.input_queue)
        keys.add("enter", filter=editing)(self._enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("escape", filter=editing & alone & ~has_completions, eager=True)(self._stop)
        keys.add("escape", filter=alone & has_completions, eager=True)(
            lambda _: self._buffer.cancel_completion()
        )
        keys.add("c-c", filter=editing)(self._interrupt)
        keys.add("c-d", filter=editing & Condition(lambda: not self._buffer.text))(self._end)
        keys.add("c-x", "c-e")(lambda _: self._buffer.open_in_editor(validate_and_handle=True) and None)
        keys.add("c-z")(lambda _: run_in_terminal(_suspend) and None)
        keys.add("up", filter=choosing)(self._move)
        keys.add("down", filter=choosing)(self._move)
        return keys

    def _layout(self) -> Layout:
        search = SearchToolbar()
        empty = Condition(lambda: not (self._buffer.text or self._asking)) & ~is_searching
        control = BufferControl(
            self._buffer,
            [ConditionalProcessor(AfterInput(self._placeholder), empty), BeforeInput(self._prompt)],
            search_buffer_control=search.control,
            preview_search=True,
        )
        line = Window(
            control,
            wrap_lines=True,
            dont_extend_height=True,
            get_line_prefix=lambda number, wraps: "  " if number or wraps else "",
        )
        rows: list[AnyContainer] = [
            _lines(lambda: [] if self._asking else to_formatted_text(ANSI(self._above + " "))),
            line,
            search,
            CompletionsMenu(max_height=SHOWN_CHOICES),
            _lines(self._below),
        ]
        return Layout(HSplit(rows), line)

    def _prompt(self) -> AnyFormattedText:
        return ANSI(self._asking.prompt) if self._asking else [("bold ansicyan", "> ")]

    def _placeholder(self) -> StyleAndTextTuples:
        hints = ["/ for commands", "@ for files", "! for the shell", "Alt-Enter adds a line", "Ctrl-D quits"]
        while len(hints) > 1 and len(", ".join(hints)) > _size().columns - 3:
            hints.pop()
        return [(_GREY, "You can type at any time" if self._busy else ", ".join(hints))]

    def _below(self) -> StyleAndTextTuples:
        rows: StyleAndTextTuples = []
        if asking := self._asking:
            fitting = asking.fitting(self._buffer.text)
            at = asking.at % max(len(fitting), 1)
            first = max(at - SHOWN_CHOICES + 1, 0)
            for number, choice in enumerate(fitting[first : first + SHOWN_CHOICES], first):
                rows.append(("reverse", f"> {choice}\n") if number == at else ("", f"  {choice}\n"))
            if self._aside.text:
                rows.append((_GREY, f"Your message is kept: {clean(one_line(self._aside.text))}\n"))
        return [*rows, (_GREY, self._status)]


def _lines(text: Callable[[], StyleAndTextTuples]) -> ConditionalContainer:
    window = Window(FormattedTextControl(text), dont_extend_height=True)
    return ConditionalContainer(window, Condition(lambda: bool(text())))


def _size() -> Size:
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(1)
        return Size(rows or 24, columns or 80)
    return Size(24, 80)


def _suspend() -> None:
    os.killpg(0, signal.SIGTSTP)
    time.sleep(0.25)  # Another thread gets the signal, and this one must not redraw before it does.
