"""Picks the way to a server, and has the secrets and scripts in its entry protected."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from snaffle.kernel import Context
from snaffle.plugins.mcp.config import Server, as_text
from snaffle.plugins.mcp.http import open_http
from snaffle.plugins.mcp.process import open_process, scripts
from snaffle.services.credentials import Credentials, looks_secret
from snaffle.services.host import Host, RunsOutside

Transport = Callable[[], AbstractAsyncContextManager[Any]]
"""Each call opens a new connection, and gives the SDK's pair of streams."""


def transport_for(ctx: Context, server: Server, credentials: Credentials, host: Host) -> Transport:
    """Return the way to open a connection to this server."""
    for name, value in (server.env | server.headers).items():
        if looks_secret(name):
            credentials.protect(secret := as_text(value).strip())
            if secret.count(" ") == 1:  # As in "Bearer TOKEN", where the token may turn up alone.
                credentials.protect(secret.partition(" ")[2])
    if not server.command:
        return partial(open_http, server)
    ctx.on(RunsOutside, lambda event: event.paths.extend(scripts(server, host)))
    return partial(open_process, server, credentials, host)
