"""`snaffle mcp serve`: offer the tools to an MCP client, over stdin and stdout."""

import io
import os
import sys

import click
import msgspec
from trio.lowlevel import FdStream

from snaffle.cli.cards import block, draw, headline
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import run_command
from snaffle.cli.terminal import one_line, say
from snaffle.services.approval import ApprovalRequest
from snaffle.services.control import clean
from snaffle.support.extras import require

_NO_SUBAGENT = {"id": "subagent", "disabled": True, "optional": True}
"""It needs a conversation to belong to."""


@click.group("mcp")
def command() -> None:
    """Work with the Model Context Protocol."""


@command.command("serve")
@common_options
def serve_tools(options: Options) -> None:
    """Offer the tools, behind their policies, to the MCP client that runs this command."""
    if os.isatty(0):
        raise click.UsageError("An MCP client runs this command. Add it to that client's list of servers.")

    async def body() -> None:
        require("mcp", "mcp")
        from snaffle.plugins.mcp.pipes import open_pipes
        from snaffle.plugins.mcp.serving import serve

        source, sink = _take_standard_streams()
        async with (
            source,
            sink,
            options.open(overrides=[_NO_SUBAGENT], hot_reload=True) as harness,
            open_pipes(source, sink, _ignore) as streams,
        ):
            await serve(harness.kernel, harness.tree, streams, _describe)

    run_command(body)


def _take_standard_streams() -> tuple[FdStream, FdStream]:
    """From here on, what a plugin or its child process prints goes to stderr, and it reads nothing."""
    streams = FdStream(os.dup(0)), FdStream(os.dup(1))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    return streams


def _ignore(line: bytes) -> None:
    if text := one_line(line[:1000].decode(errors="replace")):
        say(f"This is not an MCP message, and is ignored: {text}")


def _describe(request: ApprovalRequest) -> str:
    card = request.card
    lines = block(headline(card)) + draw(card) if card else []
    lines += block(msgspec.json.format(request.call.json))
    return click.unstyle("\n".join([f"{request.call.name} needs approval:", *lines, clean(request.reason)]))
