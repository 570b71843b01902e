"""Chat through pipes, or on a terminal that cannot redraw: a line is a message, and a reply is plain text."""

import os
from collections.abc import Sequence

import click
import trio

from snaffle.cli import approve
from snaffle.cli.chat.conversation import Conversation
from snaffle.cli.progress import TurnPrinter, show_output
from snaffle.cli.runner import DONE, FAILED, ctrl_c
from snaffle.cli.start import MAX_PROMPT, decode_prompt
from snaffle.cli.terminal import say
from snaffle.kernel import Context
from snaffle.services.credentials import Credentials
from snaffle.support.threads import in_thread


class Plain:
    """Chat without a line editor or Markdown, for a pipe or a dumb terminal."""

    def __init__(self) -> None:
        self.show = TurnPrinter(live=True)
        # Not sys.stdin, whose lock a blocked thread would hold while Python shuts down.
        self._input = open(0, "rb", closefd=False)  # noqa: SIM115

    def plugin(self, ctx: Context, credentials: Credentials | None) -> None:
        approve.apply(ctx)
        show_output(ctx, credentials)

    async def converse(self, chat: Conversation, first: str | None) -> int:
        """Take one line after another, and return the status to exit with."""
        while not chat.over and (line := first or await self._read()) is not None:
            first = None
            if not line.strip():
                continue
            with ctrl_c.stops_only() if chat.typed else trio.CancelScope() as scope:
                if not await chat.take(line) and not chat.typed:
                    return FAILED  # The lines that follow may count on this one.
            if scope.cancelled_caught:
                say("Stopped.", fg="yellow")
        return DONE

    async def choose(self, title: str, choices: Sequence[str]) -> str | None:
        """List the choices. Picking one takes a full terminal."""
        say("\n".join([*choices, "Give the command again, with the id of one of these."]))
        return None

    def give_back(self, line: str) -> None:
        """Do nothing, as the line is still on the screen or in its file."""

    def restore(self) -> None:
        """Do nothing, as the terminal's settings are never changed."""

    async def _read(self) -> str | None:
        if os.isatty(0):
            click.echo("\n> ", nl=False, err=True)
        line = await in_thread(self._input.readline, MAX_PROMPT + 1, abandon_on_cancel=True)
        return decode_prompt(line) if line else None
