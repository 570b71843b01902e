"""`snaffle mcp`: offer the tools to an MCP client, and sign in to MCP servers."""

import contextlib
import io
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from trio.lowlevel import FdStream

from snaffle.cli.cards import block, draw, headline
from snaffle.cli.keys import open_rows
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import run_command
from snaffle.cli.terminal import one_line, say
from snaffle.harness import build_tree, find_home
from snaffle.kernel import SnaffleError, convert, open_kernel, suggest
from snaffle.kernel.tree.merge import enabled
from snaffle.kernel.tree.variables import expand
from snaffle.services.approval import ApprovalRequest
from snaffle.services.control import clean
from snaffle.services.credentials import Credentials, ErrorMasker
from snaffle.support.extras import require
from snaffle.support.tracebacks import mask_error

if TYPE_CHECKING:
    from snaffle.plugins.mcp.entry import Server
    from snaffle.plugins.mcp.oauth import TokenStore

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


@command.command("login")
@click.argument("name")
@click.option("--scope", "scopes", multiple=True, metavar="SCOPE", help="Also ask for this. Repeatable.")
@common_options
def log_in(options: Options, name: str, scopes: tuple[str, ...]) -> None:
    """Sign in to the MCP server NAME in your browser, and store its tokens."""

    async def body() -> None:
        async with _open_server(options, name) as (server, store):
            from snaffle.plugins.mcp.login import login

            if not server.signs_in:
                raise SnaffleError(
                    f'"{name}" takes no sign-in: it has a "command", its own Authorization header,'
                    ' or "oauth" turned off.'
                )
            await login(server, store, scopes)
        say(f'Signed in to "{name}".')

    run_command(body)


@command.command("logout")
@click.argument("name")
@common_options
def log_out(options: Options, name: str) -> None:
    """Delete the tokens of the MCP server NAME, and ask their issuer to revoke them."""

    async def body() -> None:
        async with _open_server(options, name) as (server, store):
            from snaffle.plugins.mcp.oauth import stored_auth

            if not (server.url and await (auth := stored_auth(server, store)).get_tokens()):
                return say(f'You are not signed in to "{name}".')
            revoked = await auth.delete_tokens()
        say(f'Signed out of "{name}".{"" if revoked else " Its tokens are deleted, but were not revoked."}')

    run_command(body)


@contextlib.asynccontextmanager
async def _open_server(options: Options, name: str) -> AsyncIterator[tuple["Server", "TokenStore"]]:
    """Find a server's entry in the patches without starting any server. Errors from the block are masked."""
    require("mcp", "mcp")
    from snaffle.plugins.mcp.config import Config
    from snaffle.plugins.mcp.oauth import TokenStore
    from snaffle.plugins.mcp.transports import protect_secrets

    async with open_kernel() as kernel:
        rows = build_tree(kernel, find_home(), options.profile, options.patches, None, None).read()
    async with open_rows(rows, "credentials") as kernel:
        credentials, servers, warnings = kernel.get(Credentials), dict[str, "Server"](), []
        try:
            for row in enabled(rows):
                if row.name == "snaffle.plugins.mcp":
                    config = convert(expand(dict(row.config), row.origin.at("config")), Config)
                    loaded = config.load(row.id, Path(options.workspace).absolute())
                    servers |= {key: each for key, each in loaded.servers.items() if not each.disabled}
                    warnings += loaded.warnings
            if name not in servers:
                unknown = f'No MCP server is named "{name}".{suggest(name, servers)}'
                raise SnaffleError("\n".join([unknown, *warnings]))
            protect_secrets(servers[name], credentials)
            yield servers[name], TokenStore(find_home(), credentials)
        except Exception as error:
            raise mask_error(error, ErrorMasker(kernel)) from None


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
