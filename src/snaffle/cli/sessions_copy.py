"""`snaffle sessions copy`: from the store in use to another."""

from collections.abc import Sequence

import attrs
import click

from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import DONE, FAILED, complain, run_command
from snaffle.cli.terminal import say
from snaffle.harness import Harness
from snaffle.kernel import ConfigError
from snaffle.services.store import Damaged, NewerFormat, NoSession, SessionBusy, with_subagents


@click.command()
@click.argument("sessions", nargs=-1, metavar="[SESSION]...")
@click.option("--all", "everything", is_flag=True, help="Copy every session.")
@click.option("--to", required=True, metavar="FILE", help="A patch that sets the row session-store.")
@common_options
def copy(options: Options, sessions: Sequence[str], everything: bool, to: str) -> None:
    """Copy sessions, with their subagents', to another store. Copying again adds what is new."""
    if bool(sessions) == everything:
        raise click.UsageError("Name the sessions to copy, or give --all.")

    async def body() -> int:
        patched = attrs.evolve(options, patches=(*options.patches, to))
        async with options.open() as source, patched.open() as target:
            if _store_of(source) == _store_of(target):
                raise ConfigError(
                    f"{to} does not change the row session-store, so there is nowhere to copy to."
                )
            named = {await source.sessions.resolve(session) for session in sessions}
            # Oldest first, so that the newest is still the one that --continue picks.
            found = list(reversed(await source.sessions.list()))
            named = set(with_subagents(named, found))
            wanted, copied = [info.id for info in found if everything or info.id in named], 0
            for id in wanted:
                try:
                    await source.sessions.copy(id, target.sessions.store)
                    copied += 1
                except (Damaged, NewerFormat, NoSession, SessionBusy) as error:
                    complain(error)
            say(f"Copied {copied} of {len(wanted)} sessions.")
            return DONE if copied == len(wanted) else FAILED

    run_command(body)


def _store_of(harness: Harness) -> object:
    return [(row.name, row.config) for row in harness.tree.rows if row.id == "session-store"]
