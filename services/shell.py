"""The contract for the `shell` service: runs programs in the place whose files `fs` gives."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import attrs

from snaffle.kernel import SnaffleError


class NotInstalled(SnaffleError):
    """The program that a command names is not there."""


@attrs.frozen
class Protected:
    """A file or folder that cannot be changed, moved or replaced."""

    path: Path
    stand_in: bytes | None = None
    """If it is missing, a file with this content keeps its place. By default an empty folder does."""


@attrs.frozen
class Confinement:
    """No network, no sockets of the host, and no writes but those named here. All paths are resolved."""

    writable: bool = False
    """Whether the workspace is."""
    protected: Sequence[Protected] = ()
    hidden: Sequence[Path] = ()
    """One that has the workspace below it hides all but the workspace."""
    temp: str | None = None
    """Commands that give the same name share a private, writable /tmp. With None they get none."""


@attrs.frozen
class Command:
    argv: Sequence[str]
    workspace: Path
    """The program is never taken from here, where a confined command could have put it."""
    cwd: Path | None = None
    """By default, the workspace."""
    confinement: Confinement | None = None
    forks: bool = True
    """False for a program that is known to start no others, which is quicker to look after."""


Sink = Callable[[bytes], object]


class Shell(Protocol):
    async def run(self, command: Command, output: Sink, errors: Sink | None = None) -> int:
        """Run a command with no input and no credentials, and return its exit status.

        `output` gets stdout as it comes, and stderr too if there is no `errors`. When this returns or is
        cancelled, all that the command started has ended. A confinement is kept, or nothing runs.
        """

    async def cannot_confine(self) -> str | None:
        """Say why no command can be confined here, or return None if they can."""
