"""Picks the way to a server, and marks the secrets in its entry."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from snaffle.plugins.mcp.config import Server, as_text
from snaffle.plugins.mcp.http import open_http
from snaffle.plugins.mcp.process import open_process
from snaffle.services.credentials import Credentials, looks_secret
from snaffle.services.host import Host

Transport = Callable[[], AbstractAsyncContextManager[Any]]
"""Each call opens a new connection, and gives the SDK's pair of streams."""


def transport_for(server: Server, credentials: Credentials, host: Host) -> Transport:
    for name, value in (server.env | server.headers).items():
        if looks_secret(name):
            credentials.protect(as_text(value).strip().rpartition(" ")[2])  # Without any "Bearer".
    return partial(open_process, server, credentials, host) if server.command else partial(open_http, server)
