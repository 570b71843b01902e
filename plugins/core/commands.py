"""The default `commands` service: keeps the slash commands that plugins add, and runs them."""

from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

from snaffle.kernel import Context, Handle, PluginError, Service, SnaffleError, suggest
from snaffle.services.agents import Agent
from snaffle.services.commands import Commands, RunCommand, SlashCommand, parse_command
from snaffle.services.credentials import Credentials


class _Entry(NamedTuple):
    help: str
    run: RunCommand
    owner: Context


class CommandRegistry(Service):
    """Implements `Commands`. Each command belongs to the plugin that registered it."""

    gate_methods = ()

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._own = ctx
        self._ordinary: dict[str, _Entry] = {}
        self._fallbacks: dict[str, _Entry] = {}
        self._entries = ChainMap(self._ordinary, self._fallbacks)

    def register(self, name: str, help: str, run: RunCommand, *, fallback: bool = False) -> Handle:
        """Add `/name` for as long as the calling plugin is loaded."""
        if parse_command(f"/{name}") != (name, ""):
            raise PluginError(
                f'{self.owner.name}: name a command in lower case, with no slash, not "{name}".'
            )
        entries = self._fallbacks if fallback else self._ordinary
        if taken := entries.get(name):
            raise PluginError(f"{self.owner.name} and {taken.owner.name} both register /{name}.")
        handle = self.owner.register(lambda: entries.pop(name), "command", f"/{name}")
        entries[name] = _Entry(help, run, self.owner)
        return handle

    def list(self) -> Sequence[SlashCommand]:
        """Return the commands, sorted by name."""
        return [SlashCommand(name, self._entries[name].help) for name in sorted(self._entries)]

    async def run(self, agent: Agent, line: str) -> str:
        """Run the line as a call into the command's plugin, so that unloading the plugin cancels it.

        The answer is masked, since it may quote files, as that of `/diff` does.
        """
        name, argument = parse_command(line) or ("", "")
        if not (entry := self._entries.get(name)):
            word = line.partition(" ")[0]
            raise SnaffleError(
                f"There is no command {word}.{suggest(word, [f'/{name}' for name in self._entries])}"
                " To send it as a message, start it with a space."
            )
        with entry.owner.call(f"command /{name}"):
            answer = await entry.run(agent, argument)
        credentials = self._own.find(Credentials)
        return credentials.mask(answer) if credentials and answer else answer


def apply(ctx: Context) -> None:
    """Provide `Commands`."""
    ctx.provide(Commands, CommandRegistry(ctx))
