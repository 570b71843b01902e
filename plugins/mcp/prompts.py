"""A server's prompts, as slash commands."""

import re
from collections.abc import Callable
from functools import partial

import trio
from mcp import types

from snaffle.kernel import Context, Handle, PluginError, SnaffleError
from snaffle.plugins.mcp import translation
from snaffle.plugins.mcp.connection import Connection
from snaffle.plugins.mcp.listing import Catalog
from snaffle.services.agents import Agent
from snaffle.services.commands import Commands
from snaffle.services.content import Content, Text, text_of

_WORD = re.compile(r"""(?:(?P<name>[\w.-]+)=)?(?P<value>"[^"]*"|'[^']*'(?!\S)|\S+)\s*""")


class PromptCommands:
    """Keeps one command, named like `/mcp__server__prompt`, for each prompt that a server lists."""

    def __init__(
        self,
        ctx: Context,
        commands: Commands,
        connection: Connection,
        timeout: float,
        mask: Callable[[str], str],
    ) -> None:
        self._ctx, self._commands, self._connection = ctx, commands, connection
        self._timeout, self._mask = timeout, mask
        self._listed: list[types.Prompt] = []
        self._handles: list[Handle] = []

    def update(self, catalog: Catalog) -> None:
        """Replace the commands with those for this catalog."""
        if (listed := catalog.prompts) == self._listed:
            return
        self._listed = listed
        while self._handles:
            self._handles.pop().undo()
        for prompt in listed:
            name = translation.name(self._connection.name, prompt.name).lower()
            about = " ".join((prompt.description or prompt.title or "").split())
            help = self._mask(f"{about} {_usage(prompt)}").strip()
            try:
                self._handles.append(self._commands.register(name, help, partial(self._run, prompt)))
            except PluginError as error:
                self._connection.tell(f"has a prompt that is left out. {error}")

    async def _run(self, prompt: types.Prompt, agent: Agent, line: str) -> str:
        arguments = _arguments(prompt, line)
        try:
            with trio.fail_after(self._timeout):
                result = await self._connection.request(
                    lambda client: client.get_prompt(prompt.name, arguments)
                )
        except trio.TooSlowError:
            raise SnaffleError(f"The server did not give the prompt in {self._timeout:g} s.") from None
        except SnaffleError as error:
            raise SnaffleError(self._mask(str(error))) from None
        blocks: list[Content] = []
        for message in result.messages:
            block = translation.content(message.content)
            speaker = "Assistant: " if message.role == "assistant" else ""
            blocks.append(Text(self._mask(f"{speaker}{block.text}\n")) if isinstance(block, Text) else block)
        if not blocks:
            raise SnaffleError("The server gave an empty prompt.")
        agent.inject(blocks, self._ctx.name)
        return f"This goes with your next message:\n{text_of(blocks).strip()}"


def _usage(prompt: types.Prompt) -> str:
    return " ".join(
        each.name.upper() if each.required else f"[{each.name.upper()}]" for each in prompt.arguments or ()
    )


def _arguments(prompt: types.Prompt, line: str) -> dict[str, str]:
    """Read `name=value` words and values in order. The last argument takes the rest of the line as it is."""
    waiting = [each.name for each in prompt.arguments or ()]
    given: dict[str, str] = {}
    while word := _WORD.match(line):
        if not waiting:
            raise SnaffleError(
                f"That is more than this prompt takes, which is: {_usage(prompt) or 'nothing'}"
            )
        rest = line[word.end() :]
        name, value = (
            (word["name"], word["value"]) if word["name"] in waiting else (waiting[0], word[0].strip())
        )
        waiting.remove(name)
        if rest and not waiting:
            value, rest = line.removeprefix(f"{name}="), ""
        elif len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
            value = value[1:-1]
        given[name], line = value, rest
    if missing := [each.name for each in prompt.arguments or () if each.required and each.name not in given]:
        raise SnaffleError(f"This prompt needs {', '.join(missing)}. It takes: {_usage(prompt)}")
    return given
