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
    """A file or folder that a confined command cannot change, move or replace."""

    path: Path
    stand_in: bytes | None = None
    """If it is missing, a file with this content keeps its place. By default an empty folder does."""


@attrs.frozen
class Confinement:
    """The limits of one command: no network, no sockets of the host, and no writes but those named here.

    All paths are resolved. If a path can no longer be kept protected or hidden, the command is ended.
    """

    writable: bool = False
    """Whether the command may write in the workspace."""
    protected: Sequence[Protected] = ()
    hidden: Sequence[Path] = ()
    """Paths that the command cannot read. One that has the workspace below it hides all but the workspace."""
    temp: str | None = None
    """Commands that give the same name share a private, writable /tmp. With None they get none."""
    git_folders: Sequence[Path] = ()
    """Git's own folders. They are writable wherever they are, but for what is protected in them.

    The protected `config` of one still takes harmless settings, such as a branch's upstream.
    """
    on_folder: Callable[[Path], object] | None = None
    """Is told of each folder that the command moves, and of each `.git` or `refs` folder that it makes.

    That is how a command's repositories are told from those that the user makes in the meantime.
    """
    shown: Sequence[Path] = ()
    """Folders of the real /tmp that the command can read, although it has a private one."""


@attrs.frozen
class Command:
    """A program to run, with its arguments and its limits.

    Command(["git", "status"], workspace, confinement=Confinement())
    """

    argv: Sequence[str]
    workspace: Path
    """The program is never taken from here, where a confined command could have put it."""
    cwd: Path | None = None
    """By default, the workspace."""
    confinement: Confinement | None = None
    forks: bool = True
    """False for a trusted program that starts no others, which is quicker to look after."""
    stdin: int | None = None
    """A descriptor of this process, as the command's input. A shell on another machine must refuse it."""
    terminal: bool = False
    """Give it a terminal of its own as its input and output, and type `stdin` into that."""


Sink = Callable[[bytes], object]
"""Takes a command's output, a piece at a time."""


class Shell(Protocol):
    """Runs programs. Replace it together with `Fs` to make every tool work somewhere else.

        output = bytearray()
        status = await shell.run(Command(["ls"], workspace), output.extend)

    A shell with no sandbox needs only `run` and a reason in `cannot_confine`. It gets no confinement.
    """

    async def run(self, command: Command, output: Sink, errors: Sink | None = None) -> int:
        """Run a command with no credentials, and return its exit status.

        `output` gets stdout as it comes, and stderr too if there is no `errors`. When this returns or is
        cancelled, all that the command started has ended. A confinement is kept, or nothing runs.
        Raises `NotInstalled` if there is no such program.
        """

    async def cannot_confine(self) -> str | None:
        """Say why no command can be confined here, or return None if they can."""


class PrivateTmp(Protocol):
    """The /tmp folders of confined commands. The plugin of a `Shell` that can confine provides this too.

    It lets the file tools see the same /tmp as the commands do.
    """

    def locate(self, name: str, path: Path, workspace: Path) -> Path:
        """Return where `Fs` finds what is at `path` for a command whose `Confinement.temp` is `name`.

        That is `path` itself, unless it is in the private /tmp. Commands can use the result as well.
        """

    def holds(self, name: str, path: Path) -> bool:
        """Say whether a path that `locate` gave is in the private /tmp of this name."""

    async def free(self, name: str) -> None:
        """Delete the private /tmp of this name, if there is one."""
