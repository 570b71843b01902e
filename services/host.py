"""What the program that runs the harness gives to its plugins: two folders, and a way to tell the user."""

from pathlib import Path
from typing import Literal, Protocol

import attrs

from snaffle.kernel import Emit


class Host(Protocol):
    """The folders that the program gives to every plugin."""

    @property
    def home(self) -> Path:
        """Where state is kept. It may not exist yet."""

    @property
    def workspace(self) -> Path:
        """Where agents work, unless their session names another folder."""


@attrs.frozen
class Folders:
    """A `Host`, for a program with its own kernel: `kernel.provide(Host, Folders(home, workspace))`."""

    home: Path
    workspace: Path


@attrs.frozen
class Notice(Emit, name="host/notice"):
    """A line for the user. The command line prints it on stderr, and the web UI shows it."""

    text: str
    level: Literal["info", "warning", "error"] = "info"


@attrs.frozen
class RunsOutside(Emit, name="host/runs-outside"):
    """The sandbox's question. A plugin adds the files that it runs outside it, which are then protected."""

    paths: list[Path]
    """Absolute, and as they are named: a link on the way matters too."""
