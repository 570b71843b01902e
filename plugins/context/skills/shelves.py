"""Finds the skills that an agent can use."""

from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from snaffle.plugins.context.reader import Reader, Unreadable
from snaffle.plugins.context.skills.skill import Skill, parse
from snaffle.services.agents import Agent
from snaffle.services.fs import Fs

IN_WORKSPACE = (".agents/skills", ".claude/skills")
MAX_SKILLS = 300
"""In one folder."""


@attrs.frozen
class Shelves:
    """The folders that hold skills: the user's, those of plugins, and those in each agent's workspace."""

    _fs: Fs
    _reader: Reader
    _own: Callable[[], Sequence[Path]]

    async def skills(self, agent: Agent) -> dict[str, Skill]:
        """The user's come first, so that a repository cannot put a skill of its own in the place of one."""
        shelves: list[tuple[Path, Path | None]] = [(folder, None) for folder in self._own()]
        shelves += [(agent.workspace / folder, agent.workspace) for folder in IN_WORKSPACE]
        found: dict[str, Skill] = {}
        for shelf, within in shelves:
            try:
                folders = await self._folders(shelf, within)
            except Unreadable as error:
                self._reader.warn(agent, error)
                continue
            for folder in folders:
                try:
                    await self._add(folder, within, found)
                except Unreadable as error:
                    self._reader.warn(agent, error)
        return dict(sorted(found.items()))

    async def _folders(self, shelf: Path, within: Path | None) -> list[Path]:
        real = self._reader.resolve(shelf, within)
        try:
            entries = await self._fs.list(real)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise Unreadable(f"{shelf} cannot be read: {error.strerror}.") from None
        folders = [shelf / entry.name for entry in entries if entry.kind in ("folder", "link")]
        if len(folders) > MAX_SKILLS:
            raise Unreadable(f"{shelf} has more than {MAX_SKILLS} skills.")
        return folders

    async def _add(self, folder: Path, within: Path | None, found: dict[str, Skill]) -> None:
        for path in (folder / "SKILL.md", folder / "skill.md"):
            if (text := await self._reader.read(path, within)) is not None:
                first = found.setdefault((skill := parse(path, text, not within)).name, skill)
                if first.instructions != skill.instructions:  # Projects link or copy one to each place.
                    raise Unreadable(f'{path} has the name "{skill.name}", which {first.folder} has taken.')
                return
