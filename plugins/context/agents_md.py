"""Gives the model the AGENTS.md files: the user's and the project's at once, and a folder's on first use."""

import itertools
import weakref
from pathlib import Path

from snaffle.kernel import Context
from snaffle.plugins.context.reader import Reader, Unreadable
from snaffle.services.agents import Agent, PreStep
from snaffle.services.cards import DiffCard, ReadCard
from snaffle.services.content import Text
from snaffle.services.credentials import Credentials
from snaffle.services.fs import Fs
from snaffle.services.host import Host
from snaffle.services.log import AssistantMessage, ToolResult
from snaffle.services.prompt import Prompt
from snaffle.services.sandbox import Sandbox

FILES = ("AGENTS.md", "CLAUDE.md")
"""Of these, the first that a folder has is read."""


def apply(
    ctx: Context, host: Host, fs: Fs, prompt: Prompt, sandbox: Sandbox | None, credentials: Credentials | None
) -> None:
    reader = Reader(ctx, fs, sandbox, credentials)
    sections: weakref.WeakKeyDictionary[Agent, tuple[int, str]] = weakref.WeakKeyDictionary()
    """Each with the turn that it was read in."""

    async def read(agent: Agent, folder: Path, within: Path | None) -> str | None:
        for name in FILES:
            try:
                text = await reader.read(folder / name, within)
            except Unreadable as error:
                reader.warn(agent, error)
                break
            if text is not None:
                theirs = f"Instructions for work in {folder}, from its {name}"
                about = theirs if within else "The user's instructions"
                return text and f"{about}:\n\n{text}"
        return None

    async def before_step(event: PreStep) -> None:
        agent, history = event.agent, event.agent.session.history
        if agent not in sections or sections[agent][0] != history.turn:
            texts = [await read(agent, host.home, None)]
            texts += [await read(agent, folder, folder) for folder in await _down_to(agent.workspace, fs)]
            sections[agent] = history.turn, "\n\n".join(filter(None, texts))
        # These come as messages, because a change to the system prompt would spoil the provider's cache.
        for folder in _just_used(agent):
            if text := await read(agent, folder, agent.workspace):
                content = (Text(text),)
                if not any(message.content == content for message in history.messages):
                    agent.inject(content, ctx.name)

    ctx.on(PreStep, before_step)
    prompt.section("agents-md", lambda agent: sections[agent][1] if agent in sections else None, order=50)


async def _down_to(workspace: Path, fs: Fs) -> list[Path]:
    """Return the folders from the root of the workspace's repository, if it is in one, to the workspace."""
    folders = [workspace, *workspace.parents]
    for depth, folder in enumerate(folders):
        try:
            if await fs.kind(folder / ".git"):
                return folders[depth::-1]
        except OSError:
            break
    return [workspace]


def _just_used(agent: Agent) -> list[Path]:
    """Return the folders below the workspace that hold the files which the last step read or changed."""
    messages = reversed(agent.session.history.messages)
    files = [
        Path(message.card.path)
        for message in itertools.takewhile(lambda message: type(message) is not AssistantMessage, messages)
        if type(message) is ToolResult and isinstance(message.card, ReadCard | DiffCard)
    ]
    return sorted({folder for file in files for folder in file.parents if agent.workspace in folder.parents})
