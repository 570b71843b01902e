"""Skills: the model sees what each is for, and loads the instructions of one when it needs them."""

import weakref
from collections.abc import Mapping
from pathlib import Path

import attrs

from snaffle.kernel import Context, Handle, suggest
from snaffle.plugins.context.reader import Reader, Unreadable
from snaffle.plugins.context.skills.shelves import IN_WORKSPACE, Shelves
from snaffle.plugins.context.skills.skill import Skill
from snaffle.services.agents import Agent, AgentClosed, PreStep
from snaffle.services.cards import GenericCard
from snaffle.services.commands import Commands
from snaffle.services.credentials import Credentials
from snaffle.services.fs import Fs
from snaffle.services.host import Host
from snaffle.services.prompt import Prompt
from snaffle.services.sandbox import Sandbox
from snaffle.services.skills import SkillsWanted
from snaffle.services.tools import Call, ToolError, Tools, tool


def _absolute(_: object, __: object, folders: tuple[str, ...]) -> None:
    for folder in folders:
        if not folder.startswith(("/", "~")):
            raise ValueError(f'"{folder}" must start with / or ~')


@attrs.frozen
class Config:
    """Where else to look for skills."""

    folders: tuple[str, ...] = attrs.field(default=(), validator=_absolute)
    """More folders of the user's skills, such as ~/.agents/skills."""


@attrs.frozen
class _Offer:
    turn: int
    skills: Mapping[str, Skill]


def apply(
    ctx: Context,
    host: Host,
    fs: Fs,
    tools: Tools,
    prompt: Prompt,
    sandbox: Sandbox | None,
    credentials: Credentials | None,
    commands: Commands | None,
    config: Config,
) -> None:
    reader = Reader(ctx, fs, sandbox, credentials)
    own = [host.home / "skills", *(fs.resolve(folder, host.home) for folder in config.folders)]

    def trusted_folders() -> list[Path]:
        ctx.emit(wanted := SkillsWanted([*own]))
        return wanted.folders

    shelves = Shelves(fs, reader, trusted_folders)
    offers: weakref.WeakKeyDictionary[Agent, _Offer] = weakref.WeakKeyDictionary()
    registered: dict[Agent, Handle] = {}

    @tool(
        parallel=True,
        read_only=True,
        idempotent=True,
        present_call=lambda arguments: GenericCard(
            f"{arguments['name']} {arguments.get('file') or ''}".strip()
        ),
    )
    async def skill(call: Call, name: str, file: str | None = None) -> str:
        """Load a skill's instructions.

        Args:
            file: Read this file of the skill's folder instead.
        """
        assert call.agent
        found = _named(name, offers[call.agent].skills)
        if not file:
            return _loaded(found)
        if not found.own:  # So the user's rules on reading hold.
            raise ToolError(f"This skill is in the workspace. Use the read tool on {found.folder / file}.")
        folder = reader.resolve(found.folder, None)
        try:
            text = await reader.read(folder / file, folder)
        except Unreadable as error:
            raise ToolError(str(error)) from None
        if text is None:
            raise ToolError(f"{folder / file} does not exist.")
        return text

    async def before_step(event: PreStep) -> None:
        agent, turn = event.agent, event.agent.session.history.turn
        if agent in offers and offers[agent].turn == turn:
            return
        skills = {name: each for name, each in (await shelves.skills(agent)).items() if not each.manual}
        offers[agent] = _Offer(turn, skills)
        if not skills:
            withdraw(agent)
        elif agent not in registered:
            registered[agent] = tools.register(skill, agent=agent)

    def withdraw(agent: Agent) -> None:
        if handle := registered.pop(agent, None):
            handle.undo()

    def section(agent: Agent) -> str | None:
        if agent not in registered or not any(schema.name == "skill" for schema in tools.schemas(agent)):
            return None
        intro = "When a task fits one of these skills, first load it with the skill tool."
        return f"{intro}\n{_listed(offers[agent].skills)}"

    async def command(agent: Agent, name: str) -> str:
        skills = await shelves.skills(agent)
        if not name:
            return _listed(skills) or f"There are no skills in {IN_WORKSPACE[0]} or {own[0]}."
        agent.inject(_loaded(_named(name, skills)), ctx.name)
        return f"The skill {name} goes with your next message."

    ctx.on(PreStep, before_step)
    ctx.on(AgentClosed, lambda event: withdraw(event.agent))
    prompt.section("skills", section, order=60)
    if commands:
        commands.register("skill", "List the skills, or load one: /skill NAME", command)


def _named(name: str, skills: Mapping[str, Skill]) -> Skill:
    if name not in skills:
        raise ToolError(f'There is no skill "{name[:100]}".{suggest(name[:100], skills)}')
    return skills[name]


def _listed(skills: Mapping[str, Skill]) -> str:
    return "\n".join(f"- {skill.name}: {skill.description}" for skill in skills.values())


def _loaded(skill: Skill) -> str:
    how = " Read them with the skill tool's file argument." if skill.own else ""
    return f"The skill {skill.name}. Its files are in {skill.folder}.{how}\n\n{skill.instructions}"
