"""Repositories that appear while a command runs. No mount can forbid a name everywhere, so they are checked.

One `git status` in the workspace would run what the config of a repository in its index names. So those that
a command made are disarmed when it ends. Those that the user made are never touched.
"""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import attrs
import trio

from snaffle.plugins.workspace.sandbox.repositories import IN_GIT_FOLDER, Repositories, Scan
from snaffle.services.fs import Fs
from snaffle.services.shell import Command, Confinement, NotInstalled, Shell

_PLAIN_SETTING = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks)"
    r"|extensions\.(objectformat|refstorage)|user\.(name|email)|pull\.(rebase|ff)|core\.(autocrlf|eol)"
    r"|branch\..+\.(remote|merge|rebase|\w+-merge-base)|remote\..+\.(url|fetch|tagopt|mirror|gh-resolved)"
)
_UNUSUAL = "-maxdepth 1 ! -name *.sample ! ( -name hooks -type d ) ! ( -name config -type f -links 1 )"
"""For `find`. A file with a second name could be changed through that."""
_SUBMODULES_FOLDER = re.compile(r"(\.\./)+\.git/(modules|worktrees)(/(?!\.\.(/|$))[^/]+)+")
"""What git writes in a .git file. Such a folder is protected, or is disarmed when a command makes it."""


@attrs.frozen
class Inspection:
    """Looks after the repositories that appear during one command."""

    _fs: Fs
    _shell: Shell
    _repositories: Repositories
    _workspace: Path
    _confinement: Confinement
    """The command's own, so that no link of its making leads these programs out of the workspace."""
    _before: Scan
    """What was there when the command started."""
    _made: dict[Path, object]
    """The folders that commands have made or moved since then, each with a token of its last report."""
    _in_tmp: Callable[[Path], bool]
    _started: float = attrs.Factory(time.time)

    async def wait_for_users_repository(self) -> Path:
        """Wait until a repository appears that no command made. No mount keeps this command out of it."""
        suspects: set[Path] = set()
        pause = 0.5
        while True:
            await trio.sleep(pause)
            started = trio.current_time()
            found = {marker for marker in await self._new_markers() if await self._is_the_users(marker)}
            # Look twice, as the report that a command made it may be on its way.
            if confirmed := found & suspects:
                return min(confirmed).parent
            suspects, pause = found, 0.1 if found else max(0.5, 20 * (trio.current_time() - started))

    async def disarm(self) -> list[str]:
        """Rename what could make git run something in the commands' new repositories, and say so."""
        new = await self._new_markers()
        if unlisted := [str(path.parent) for path in new if path.name == "*"]:
            await self._run("chmod", "-R", "u+r", *unlisted)
            new = await self._new_markers()
        reports = []
        for marker in sorted(marker for marker in new if marker.name != "*"):
            if not await self._is_the_users(marker):
                reports += [await self._set_aside(path) for path in await self._armed(marker)]
        return reports

    async def _new_markers(self) -> frozenset[Path]:
        """Also narrow each moved folder to the repositories in it, as the user may add one later."""
        moved = dict(self._made)
        scan = await self._repositories.scan(self._workspace)
        signs = {path.parent if path.name == "*" else path for path in scan.markers | scan.refs}
        unseen = {path.parent for path in scan.markers if path.name == "*"}
        for path, report in moved.items():
            if self._made.get(path) is report and unseen.isdisjoint(path.parents):
                del self._made[path]
        for path in signs:
            if not moved.keys().isdisjoint([path, *path.parents]):
                self._made.setdefault(path, object())
        return scan.markers - self._before.markers

    async def _is_the_users(self, marker: Path) -> bool:
        """Git needs a `.git` or `refs` folder, and a command cannot make or move one unreported."""
        folder = marker if marker.name == ".git" else marker.with_name("refs")
        if (
            marker.name == "*"
            or folder in self._before.refs
            or not self._made.keys().isdisjoint([folder, *folder.parents])
        ):
            return False
        try:
            return await self._fs.kind(folder) == "folder"
        except OSError:
            return False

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
            spared = await self._names_a_guarded_folder(marker) or await self._came_with_its_folder(marker)
            return [] if spared else [marker]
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

    async def _came_with_its_folder(self, file: Path) -> bool:
        """Say whether the user moved it here. A command cannot write or move a file and keep its ctime."""
        if not self._made.keys().isdisjoint([file, *file.parents]):
            return False
        status, changed = await self._run("find", str(file), "-maxdepth", "0", "-printf", "%C@")
        return not status and float(changed) < self._started

    async def _names_a_guarded_folder(self, file: Path) -> bool:
        """The .git file of a submodule or a linked worktree names a folder that no command has filled."""
        named = os.fsdecode(await self._fs.read(file, 8192)).removeprefix("gitdir: ").rstrip("\r\n")
        if "\0" in named:
            return False
        # A link in the workspace can be repointed, and one in /proc leads elsewhere for each process.
        links = self._fs.links(named, file.parent)
        if any(link.is_relative_to(place) for link in links for place in (self._workspace, "/proc")):
            return False
        git = self._fs.resolve(named, file.parent)
        if any(each.path in git.parents for each in self._confinement.protected):
            return True
        if _SUBMODULES_FOLDER.fullmatch(named) and not await self._fs.kind(git):
            return True
        if self._in_tmp(git) or any(each in git.parents for each in self._confinement.git_folders):
            return False
        holders = [each for each in git.parents if each.name == ".git" and self._workspace in each.parents]
        if holders and (holders[-1] in self._before.markers or not await self._is_the_users(holders[-1])):
            return False
        # It is out of every command's reach, or else it is checked as a repository in its own right.
        return await self._fs.kind(git / "HEAD") == "file"

    async def _run(self, *argv: str) -> tuple[int, str]:
        said = bytearray()
        command = Command(argv, self._workspace, Path("/"), self._confinement)
        return await self._shell.run(command, said.extend, len), os.fsdecode(bytes(said))
