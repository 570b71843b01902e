"""The contract for the `sandbox` service, which decides what tools may do to files and processes.

Tools that need it depend on it, so with its row disabled or crashed they are gone, never unguarded.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import attrs

from snaffle.kernel import Handle
from snaffle.services.agents import Agent
from snaffle.services.shell import Confinement
from snaffle.services.tools import Call, Match, Tool


@attrs.frozen
class Reads:
    """A file, or a folder with all that is not hidden in it."""

    path: Path


@attrs.frozen
class Writes:
    """A file that a call creates or changes."""

    path: Path


@attrs.frozen
class Runs:
    """A command that a call runs."""

    unconfined: bool = False
    """Whether the command asks to leave the sandbox."""
    folder: Path | None = attrs.field(default=None, eq=False)
    """Where it starts. By default, in the workspace."""
    always_confined: bool = False
    """Whether it is confined even in the mode `full`, where it then has the rights of `workspace-write`."""


Claim = Reads | Writes | Runs


def covering(path: Path, places: Iterable[Path], workspace: Path) -> Path | None:
    """Return the hidden or protected place that `path` is in.

    One with the workspace below it does not cover the workspace. Case is ignored, as on macOS.
    """
    folded = f"{path}/".casefold()
    for place in places:
        if folded.startswith(str(place).casefold().rstrip("/") + "/") and not (
            place in workspace.parents and path.is_relative_to(workspace)
        ):
            return place
    return None


class Sandbox(Protocol):
    """Judges each call by what its tool claims that it will do, and confines the commands that it runs.

        sandbox.watch(my_tool, lambda call: Reads(sandbox.locate(call, call.arguments["path"])))
        tools.register(my_tool)

    An implementation listens to `PreExecute`, and answers `Ask` or `Deny` for the tools that it watches.
    """

    def watch(self, tool: Tool, claim: Callable[[Call], Claim]) -> Handle:
        """Judge each call of `tool` by what `claim` says that it will do. Call this before registering it."""

    def workspace(self, call: Call) -> Path:
        """Return the folder that a call works in: its agent's, or else the host's."""

    def locate(self, call: Call, path: str) -> Path:
        """Resolve a path once for the whole call, so that its card, its verdict and its work agree.

        The result is for `Fs`. A path in /tmp leads to the /tmp that the session's commands see.
        """

    def match(self, call: Call, path: str, patterns: Sequence[str]) -> Match:
        """Match a path against the patterns of permission rules."""

    def mode(self, agent: Agent | None) -> str:
        """Return the mode that an agent's calls are judged by. For None, it is the one in the config."""

    async def runs_read_only(self, call: Call) -> bool:
        """Say whether this call is a command that the sandbox will keep from changing anything."""

    def secrets(self, workspace: Path) -> Sequence[Path]:
        """Return what is hidden in every mode but `full`."""

    def hidden(self, workspace: Path, agent: Agent | None = None) -> Sequence[Path]:
        """Return the files and folders that nothing which works in `workspace` may show to a model."""

    def confined(self, call: Call, claim: Reads | Runs) -> AbstractAsyncContextManager[Confinement | None]:
        """Give what to run a program under, in a call that was allowed with this claim.

        Run it within the block. What it has left in the workspace is checked at the end.
        """
