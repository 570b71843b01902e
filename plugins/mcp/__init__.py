"""The tools of MCP servers. No profile loads it, and `serving` is the other direction."""

import importlib

from snaffle.kernel import Context
from snaffle.plugins.mcp.config import Config
from snaffle.services.credentials import Credentials
from snaffle.services.host import Host
from snaffle.services.prompt import Prompt
from snaffle.services.tools import ToolExpected, Tools
from snaffle.support.extras import require
from snaffle.support.threads import in_thread


async def apply(
    ctx: Context, tools: Tools, prompt: Prompt, credentials: Credentials, host: Host, config: Config
) -> None:
    """Connect to each server, and return once each has listed its tools or failed to start."""
    require("mcp", "mcp")
    # The SDK takes most of a second to import, and sessions may be running.
    await in_thread(importlib.import_module, "mcp")
    from snaffle.plugins.mcp.connection import Connection
    from snaffle.plugins.mcp.offering import Offering
    from snaffle.plugins.mcp.translation import prefix
    from snaffle.plugins.mcp.transports import transport_for

    entries, connections = config.entries(ctx.name), []
    disabled = tuple(prefix(name) for name, server in entries.items() if server.disabled)
    ctx.on(ToolExpected, lambda event: event.name.startswith(disabled) or None)
    for name, server in entries.items():
        if not server.disabled:
            transport = transport_for(ctx, server, credentials, host)
            connection = Connection(ctx, name, transport, server.startupTimeout, credentials.mask)
            ctx.spawn(
                connection.keep, Offering(ctx, tools, prompt, server, connection, credentials.mask).update
            )
            connections.append(connection)
    for connection in connections:
        await connection.tried.wait()
