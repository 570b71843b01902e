"""The line editor. prompt_toolkit runs on asyncio, so it gets a thread while it waits for a message."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from pathlib import Path

import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout

from snaffle.services.commands import SlashCommand
from snaffle.services.content import well_formed
from snaffle.services.control import clean
from snaffle.support.chat_history import ChatHistory
from snaffle.support.threads import in_thread

MAX_REMEMBERED = 20_000
"""Characters of one message. A longer one is a paste, and would slow every start."""

_keys = KeyBindings()


@_keys.add("enter", filter=~is_searching)
def _send(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    elif buffer.text.strip():
        buffer.validate_and_handle()


@_keys.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_keys.add("c-c", filter=~is_searching)
def _clear(event: KeyPressEvent) -> None:
    event.current_buffer.reset(append_to_history=True)


@_keys.add("c-z")
def _suspend(event: KeyPressEvent) -> None:
    def suspend() -> None:
        os.killpg(0, signal.SIGTSTP)
        time.sleep(0.25)  # Another thread gets the signal, and this one must not redraw before it does.

    run_in_terminal(suspend)


class _History(FileHistory):
    def __init__(self, history: ChatHistory, session: Callable[[], str]) -> None:
        super().__init__(history.file)
        self._history = history
        self._session = session

    def store_string(self, string: str) -> None:
        if len(string) <= MAX_REMEMBERED:
            with contextlib.suppress(OSError):  # No reason to lose the message.
                self._history.add(self._session(), well_formed(string))


class _Slash(Completer):
    def __init__(self, commands: Callable[[], Sequence[SlashCommand]]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if (typed := document.text).startswith("/"):
            for command in trio.from_thread.run_sync(self._commands):
                if f"/{command.name}".startswith(typed):
                    yield Completion(f"/{command.name}", -len(typed), display_meta=clean(command.help))


class Editor:
    """Reads messages from the terminal, and remembers each under the id that `session` then gives."""

    def __init__(
        self, home: Path, session: Callable[[], str], commands: Callable[[], Sequence[SlashCommand]]
    ) -> None:
        self._session: PromptSession[str] = PromptSession(
            [("bold ansicyan", "> ")],
            multiline=True,
            prompt_continuation="  ",
            placeholder=[("ansibrightblack", "Alt-Enter adds a line, / lists commands, Ctrl-D quits")],
            history=_History(ChatHistory(home), session),
            completer=_Slash(commands),
            complete_while_typing=Condition(lambda: self._session.default_buffer.text.startswith("/")),
            key_bindings=_keys,
            enable_open_in_editor=True,
            tempfile_suffix=".md",
        )

    async def read(self) -> str | None:
        """Return the next message, or None at Ctrl-D. What is printed meanwhile appears above the prompt."""
        cancelled: Future[None] = Future()

        async def pass_on_cancellation() -> None:
            try:
                await trio.sleep_forever()
            finally:
                with contextlib.suppress(InvalidStateError):
                    cancelled.set_result(None)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(pass_on_cancellation)
            text = await in_thread(self._prompt, cancelled)
            nursery.cancel_scope.cancel()
        return text

    def _prompt(self, cancelled: Future[None]) -> str | None:
        app = self._session.app

        async def leave() -> None:
            await asyncio.wrap_future(cancelled)
            if not app.is_done:
                app.exit(exception=EOFError)

        def watch() -> None:
            app.create_background_task(leave())

        try:
            with patch_stdout(raw=True):
                return self._session.prompt(pre_run=watch, handle_sigint=False)
        except EOFError:
            return None
