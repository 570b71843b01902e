"""Keeps sessions in one SQLite file, with indexes for listing and search. Processes can share it."""

from pathlib import Path

import attrs

from snaffle.kernel import Context
from snaffle.plugins.sqlite_store.store import open_store
from snaffle.services.host import Host
from snaffle.services.store import SessionStore


@attrs.frozen
class Config:
    """Where the sessions are kept."""

    file: Path | None = None
    """By default, `sessions.db` in the home folder. It must be on a local disk."""


async def apply(ctx: Context, host: Host, config: Config) -> None:
    """Provide the `SessionStore`."""
    ctx.provide(SessionStore, await ctx.effect(open_store(config.file or host.home / "sessions.db")))
