"""Repositories that a command makes. No mount can forbid a name everywhere, so they are checked afterwards.

One `git status` in the workspace would run what the config of a repository in its index names.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

import attrs

from snaffle.plugins.workspace.sandbox.repositories import IN_GIT_FOLDER, Repositories
from snaffle.services.fs import Fs
from snaffle.services.shell import Command, Confinement, NotInstalled, Shell

_PLAIN_SETTING = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks)"
    r"|extensions\.(objectformat|refstorage)|user\.(name|email)"
    r"|branch\..+\.(remote|merge|rebase|\w+-merge-base)|remote\..+\.(url|fetch|tagopt|gh-resolved)"
)
_UNUSUAL = "-maxdepth 1 ! -name *.sample ! ( -name hooks -type d ) ! ( -name config -type f -links 1 )"
"""For `find`. A file with a second name could be changed through that."""


@attrs.frozen
class Inspection:
    _fs: Fs
    _shell: Shell
    _repositories: Repositories
    _workspace: Path
    _confinement: Confinement
    """The command's own, so that no link of its making leads these programs out of the workspace."""

    async def disarm(self, known: Collection[Path]) -> list[str]:
        """Rename what could make git run something in the new repositories, and say what was done.

        The rest stays, as the user may have made a repository in the meantime.
        """
        new = await self._repositories.markers(self._workspace) - {*known}
        if unlisted := [str(path.parent) for path in new if path.name == "*"]:
            await self._run("chmod", "-R", "u+r", *unlisted)
            new = await self._repositories.markers(self._workspace) - {*known}
        found = [path for marker in sorted(new) if marker.name != "*" for path in await self._armed(marker)]
        return [await self._set_aside(path) for path in found]

    async def _set_aside(self, path: Path) -> str:
        aside = path.with_name(f"{path.name}.disarmed-{os.urandom(3).hex()}")
        await self._run("chmod", "u+w", str(path.parent))
        status, _ = await self._run("mv", "-T", str(path), str(aside))
        done = "It could not be renamed" if status else f"It is now {aside.name}, which git ignores"
        return (
            f"{path} appeared during a sandboxed command, and could make git run something outside the"
            f" sandbox. {done}. Look at it before you use it."
        )

    async def _armed(self, marker: Path) -> list[Path]:
        """As little as will do, so that the repository's history can still be used."""
        try:
            if marker.name == "HEAD":
                return [marker] if await self._armed_in(marker.parent) else []
            if await self._fs.kind(marker) == "folder":
                return await self._armed_in(marker)
            return [] if await self._is_of_the_workspace(marker) else [marker]
        except (OSError, NotInstalled):
            return [marker]

    async def _armed_in(self, git: Path) -> list[Path]:
        paths = [git / entry.name for entry in await self._fs.list(git) if entry.name in IN_GIT_FOLDER]
        return [path for path in paths if not await self._is_plain(path)]

    async def _is_plain(self, path: Path) -> bool:
        if await self._run("find", str(path), *_UNUSUAL.split()) != (0, ""):
            return False
        if path.name != "config":
            return True
        status, keys = await self._run("git", "config", "--file", str(path), "-lz", "--name-only")
        return not status and all(map(_PLAIN_SETTING.fullmatch, keys.split("\0")[:-1]))

    async def _is_of_the_workspace(self, file: Path) -> bool:
        """A submodule's or a linked worktree's .git names a folder that no command can write in."""
        named = os.fsdecode(await self._fs.read(file, 8192)).removeprefix("gitdir: ").rstrip("\n")
        if "\0" in named or self._fs.links(named, file.parent):
            return False
        parents = self._fs.resolve(named, file.parent).parents
        return any(self._workspace / ".git" / name in parents for name in ("modules", "worktrees"))

    async def _run(self, *argv: str) -> tuple[int, str]:
        said = bytearray()
        command = Command(argv, self._workspace, Path("/"), self._confinement)
        return await self._shell.run(command, said.extend, len), os.fsdecode(bytes(said))
