"""The `commands` service: slash commands, shared by the web UI and the terminal chat."""

import re
from collections.abc import Awaitable, Callable

import attrs

from snaffle.kernel import Context, Handle, PluginError, Service, SnaffleError, suggest
from snaffle.services.agents import Agent

_NAME = r"[a-z][a-z0-9_-]*"
_LINE = re.compile(rf"/({_NAME})(?:\s+(.*))?", re.DOTALL)

Run = Callable[[Agent, str], Awaitable[str]]
"""Gets the agent and the rest of the line. What it returns is shown to the user as plain text."""


@attrs.frozen
class SlashCommand:
    name: str
    help: str
    run: Run
    owner: Context


def is_command(line: str) -> bool:
    """`/model x` is one. `/etc/hosts is wrong` is a message, and so is any line that starts with a space."""
    return _LINE.fullmatch(line) is not None


class Commands(Service):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._commands: dict[str, SlashCommand] = {}

    def register(self, name: str, help: str, run: Run) -> Handle:
        if not re.fullmatch(_NAME, name):
            raise PluginError(
                f'{self.owner.name}: name a command in lower case, with no slash, not "{name}".'
            )
        if taken := self._commands.get(name):
            raise PluginError(f"{self.owner.name} and {taken.owner.name} both register /{name}.")
        handle = self.owner.register(lambda: self._commands.pop(name), "command", f"/{name}")
        self._commands[name] = SlashCommand(name, help, run, self.owner)
        return handle

    def list(self) -> list[SlashCommand]:
        return [self._commands[name] for name in sorted(self._commands)]

    async def run(self, agent: Agent, line: str) -> str:
        """Run a line such as `/model local`. Neither it nor its answer goes to the model."""
        match = _LINE.fullmatch(line)
        if not match or match[1] not in self._commands:
            word = line.partition(" ")[0]
            raise SnaffleError(
                f"There is no command {word}.{suggest(word, [f'/{name}' for name in self._commands])}"
                " To send it as a message, start it with a space."
            )
        command = self._commands[match[1]]
        with command.owner.call(f"command /{command.name}"):
            return await command.run(agent, (match[2] or "").strip())


def apply(ctx: Context) -> None:
    ctx.provide(Commands, Commands(ctx))
