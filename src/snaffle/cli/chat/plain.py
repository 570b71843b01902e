"""Chat through pipes, or on a terminal that cannot redraw: a line is a message, and a reply is plain text."""

import contextlib
import os
from collections.abc import AsyncIterator

import click

from snaffle.cli import approve
from snaffle.cli.progress import TurnPrinter, show_output
from snaffle.cli.start import MAX_PROMPT, decode_prompt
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

    async def read(self) -> str | None:
        if os.isatty(0):
            click.echo("> ", nl=False, err=True)
        line = await in_thread(self._input.readline, MAX_PROMPT + 1, abandon_on_cancel=True)
        return decode_prompt(line) if line else None

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        yield

    def restore(self) -> None:
        pass
