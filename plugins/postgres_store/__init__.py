"""Keeps sessions in PostgreSQL, so that any replica can resume or follow any of them."""

import attrs

from snaffle.kernel import Context
from snaffle.services.credentials import Credentials
from snaffle.services.store import SessionStore
from snaffle.support.extras import require


@attrs.frozen
class Config:
    """Which database to use, and how."""

    url: str = attrs.field(repr=False)
    """A libpq URL or connection string."""
    connections: int = attrs.field(default=4, validator=attrs.validators.ge(1))
    """For reads and writes. One more shows that this process is alive."""
    patience: float = attrs.field(default=60.0, validator=attrs.validators.ge(0))
    """Seconds for which a database that has gone away is waited for."""
    lease: float = attrs.field(default=30.0, validator=[attrs.validators.ge(1), attrs.validators.le(86400)])
    """Seconds after which others may take the sessions of a process that is frozen or cut off."""


async def apply(ctx: Context, credentials: Credentials, config: Config) -> None:
    """Provide the `SessionStore`."""
    require("postgres", "psycopg")
    from snaffle.plugins.postgres_store.database import Database
    from snaffle.plugins.postgres_store.store import open_store

    database = Database(config.url, config.connections, config.patience)
    if database.password:
        credentials.protect(database.password)
    ctx.provide(SessionStore, await ctx.effect(open_store(database, config.lease)))
