"""The `commands` service: slash commands, shared by the web UI and the terminal chat."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import attrs

from snaffle.kernel import Handle
from snaffle.services.agents import Agent

_LINE = re.compile(r"/([a-z][a-z0-9_-]*)(?:\s+(.*))?", re.DOTALL)

RunCommand = Callable[[Agent, str], Awaitable[str]]
"""Gets the agent and the rest of the line. What it returns is shown to the user as plain text."""


@attrs.frozen
class SlashCommand:
    """A command as `/help` and completion show it. Its name has no slash."""

    name: str
    help: str


class Commands(Protocol):
    """The commands that a user can type in place of a message.

    For example:

        def apply(commands: Commands) -> None:
            commands.register("where", "Show the workspace.", where)
    """

    def register(self, name: str, help: str, run: RunCommand, *, fallback: bool = False) -> Handle:
        """Add `/name` until the handle is undone or the calling plugin unloads.

        A `fallback` does not take the name: it gives way while another command has it.
        Raises `PluginError` if the name is taken, or is not one that `parse_command` would find.
        """

    def list(self) -> Sequence[SlashCommand]:
        """Return the commands, sorted by name."""

    async def run(self, agent: Agent, line: str) -> str:
        """Run a line such as `/model local`, and return its answer. Neither goes to the model.

        Raises `SnaffleError` if there is no such command, `Unloaded` if its plugin goes meanwhile, or
        whatever the command raises.
        """


def parse_command(line: str) -> tuple[str, str] | None:
    """Return a command's name and argument, or None if the line is a message."""
    match = _LINE.fullmatch(line)
    return (match[1], (match[2] or "").strip()) if match else None


def is_command(line: str) -> bool:
    """`/model x` is one. `/etc/hosts is wrong` is a message, and so is any line that starts with a space."""
    return parse_command(line) is not None
