"""`snaffle acp`: be an editor's agent."""

import os
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import click

from snaffle import aio
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import DONE
from snaffle.cli.terminal import keep_stdout, show_notice
from snaffle.cli.worker import run_on_asyncio
from snaffle.support.extras import require

_LARGEST_MESSAGE = 64 * 2**20


@click.command("acp")
@common_options
def command(options: Options) -> None:
    """Serve the Agent Client Protocol to the editor that runs this command."""
    if os.isatty(0):
        raise click.UsageError("An editor runs this command. Add it to that editor's list of agents.")
    if options.workspace != ".":
        raise click.UsageError("The editor chooses each session's folder, so leave out --workspace.")

    def open_harness(workspace: str, rows: list[dict[str, Any]]) -> AbstractAsyncContextManager[aio.Harness]:
        given = attrs.asdict(attrs.evolve(options, workspace=workspace))
        return aio.open_harness(
            **given, overrides=rows, enable=["undo"], on_notice=show_notice, hot_reload=True
        )

    async def body() -> int:
        require("acp", "acp")
        from acp import stdio_streams

        from snaffle.acp.server import Server

        reader, writer = await stdio_streams(_LARGEST_MESSAGE)
        # The streams have descriptors of their own, which no plugin or child process can read or print to.
        keep_stdout()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        await Server(open_harness).serve(reader, writer)
        return DONE

    run_on_asyncio(body)
