"""What the program that runs the harness gives to its plugins: two folders, and a way to tell the user."""

from pathlib import Path
from typing import Literal

import attrs

from snaffle.kernel import Emit


@attrs.frozen
class Host:
    home: Path
    """Where state is kept. It may not exist yet."""
    workspace: Path
    """Where agents work, unless their session names another folder."""


Folders = Host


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
