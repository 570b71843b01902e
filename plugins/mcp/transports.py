"""Picks the way to a server, and has the secrets and scripts in its entry protected."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import attrs

from snaffle.kernel import Context
from snaffle.plugins.mcp.asking import Asker
from snaffle.plugins.mcp.entry import Server, as_text
from snaffle.plugins.mcp.http import open_http
from snaffle.plugins.mcp.oauth import TokenStore, auth_for, with_consent
from snaffle.plugins.mcp.process import open_process, scripts
from snaffle.services.credentials import Credentials, looks_secret
from snaffle.services.host import Host, RunsOutside
from snaffle.support.secrets import secrets_in_config

Transport = Callable[[], AbstractAsyncContextManager[Any]]
"""Each call opens a new connection, and gives the SDK's pair of streams."""


def transport_for(
    ctx: Context, name: str, server: Server, asker: Asker, credentials: Credentials, host: Host
) -> Transport:
    """Return the way to open a connection to this server."""
    protect_secrets(server, credentials)
    if not server.command:
        store, sign_in = TokenStore(host.home, credentials), with_consent(name, asker.agrees)
        return partial(open_http, server, auth_for(server, store, sign_in) if server.signs_in else None)
    ctx.on(RunsOutside, lambda event: event.paths.extend(scripts(server, host)))
    return partial(open_process, server, credentials, host)


def protect_secrets(server: Server, credentials: Credentials) -> None:
    """Have the secrets in an entry masked."""
    for secret in secrets_in_config(attrs.asdict(server)):  # An entry from a file is in no row's config.
        credentials.protect(secret)
    for key, value in (server.env | server.headers).items():
        if looks_secret(key):
            secret = as_text(value).strip()
            has_scheme = key in server.headers or secret.startswith("Bearer ")
            # The token of "Bearer TOKEN" may turn up alone, and the scheme is no secret.
            credentials.protect(secret.partition(" ")[2] if has_scheme and secret.count(" ") == 1 else secret)
