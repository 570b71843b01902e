"""Uses MCP servers. No profile loads it, and `serving` is the other direction."""

import importlib

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.mcp.config import Config
from snaffle.services.commands import Commands
from snaffle.services.control import clean
from snaffle.services.credentials import Credentials
from snaffle.services.host import Host, Notice, RunsOutside
from snaffle.services.prompt import Prompt
from snaffle.services.tools import ToolExpected, Tools
from snaffle.support.extras import require
from snaffle.support.threads import in_thread

PROMPT_TIMEOUT = 60.0
"""Seconds for a server to give a prompt, unless its entry has a `timeout`."""


async def apply(
    ctx: Context,
    tools: Tools,
    prompt: Prompt,
    credentials: Credentials,
    host: Host,
    commands: Commands | None,
    config: Config,
) -> None:
    """Connect to each server, and return once each has listed its tools or failed to start."""
    require("mcp", "mcp")
    # The SDK takes most of a second to import, and sessions may be running.
    await in_thread(importlib.import_module, "snaffle.plugins.mcp.connection")
    from snaffle.plugins.mcp.asking import Asker
    from snaffle.plugins.mcp.connection import Connection
    from snaffle.plugins.mcp.offering import Offering
    from snaffle.plugins.mcp.prompts import PromptCommands
    from snaffle.plugins.mcp.translation import prefix
    from snaffle.plugins.mcp.transports import transport_for

    loaded = await in_thread(config.load, ctx.name, host.workspace)
    for secret in loaded.secrets:
        credentials.protect(secret)
    for warning in loaded.warnings:
        ctx.emit(Notice(clean(credentials.mask(warning)), "warning"))
    if file := config.file:  # Whoever can change it chooses what runs outside the sandbox.
        ctx.on(RunsOutside, lambda event: event.paths.append(file.absolute()))
    disabled = tuple(prefix(name) for name, server in loaded.servers.items() if server.disabled)
    ctx.on(ToolExpected, lambda event: event.name.startswith(disabled) or None)

    connections, mask = [], credentials.mask
    for name, server in loaded.servers.items():
        if server.disabled:
            continue
        asker = Asker(ctx, name, mask)
        transport = transport_for(ctx, name, server, asker, credentials, host)
        connection = Connection(ctx, name, server, transport, asker, mask)
        followers = [Offering(ctx, tools, prompt, server, connection, mask).update]
        if commands:
            timeout = server.timeout or PROMPT_TIMEOUT
            followers.append(PromptCommands(ctx, commands, connection, timeout, mask).update)
        ctx.spawn(connection.keep, followers)
        connections.append(connection)
    for connection in connections:
        if not await connection.started() and loaded.servers[connection.name].required:
            raise SnaffleError(f'The MCP server "{connection.name}" is "required", and is not available.')
