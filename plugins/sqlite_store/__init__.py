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

    file: Path | None = attrs.field(default=None)
    """By default, `sessions.db` in the home folder. It must be on a local disk."""

    @file.validator
    def _on_disk(self, _: object, file: Path | None) -> None:
        if file and file.name == ":memory:":  # It would be taken for a file's name.
            raise ValueError("to keep sessions in memory, use the plugin snaffle.plugins.memory_store")


async def apply(ctx: Context, host: Host, config: Config) -> None:
    """Provide the `SessionStore`."""
    ctx.provide(SessionStore, await ctx.effect(open_store(config.file or host.home / "sessions.db")))
