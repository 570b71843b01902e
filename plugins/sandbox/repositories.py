"""Finds the files through which git would run something for the user: hooks and config."""

import os
from pathlib import Path

import attrs
import trio

from snaffle.services.fs import Fs
from snaffle.services.shell import Command, NotInstalled, Protected, Shell

QUICK = 0.25
"""Seconds. A workspace that takes longer to survey is surveyed again only after 100 times as long."""

_IN_GIT_FOLDER = {
    "hooks": None,
    "config": b"",
    "config.worktree": b"",
    "commondir": b".\n",  # It would make git take its hooks and config from another folder.
    "modules": None,
    "worktrees": None,
}


@attrs.frozen
class _Survey:
    """Of the repositories below the workspace's top."""

    places: list[Protected]
    expires: float


@attrs.frozen
class Repositories:
    _fs: Fs
    _shell: Shell
    _surveys: dict[Path, _Survey] = attrs.Factory(dict)

    async def protected(self, workspace: Path, near: Path | None = None) -> list[Protected]:
        """To judge one path, the last survey will do, with a fresh look at the repositories that it is in."""
        survey = self._surveys.get(workspace)
        if not survey or (not near and trio.current_time() >= survey.expires):
            survey = self._surveys[workspace] = await self._survey(workspace)
        places = [*await self._own(workspace), *survey.places]
        for folder in reversed(near.parents) if near else ():
            if workspace in folder.parents:
                if await self._fs.kind(folder) != "folder":
                    break
                if await self._fs.kind(folder / ".git"):
                    places += await self._reached_from(folder, workspace)
        return places

    async def _own(self, workspace: Path) -> list[Protected]:
        """The workspace's repository stays writable where it can, so that commits need no approval."""
        git = workspace / ".git"
        kinds = {}
        if await self._fs.kind(git) == "folder":
            kinds = {entry.name: entry.kind for entry in await self._fs.list(git)}
        places = await self._reached_from(workspace, workspace)
        # A link cannot be mounted over. Only a read-only folder keeps it from being replaced.
        if "HEAD" not in kinds or any(kinds.get(name) == "link" for name in _IN_GIT_FOLDER):
            return [*places, Protected(self._fs.resolve(git, workspace))]
        return [*places, *(Protected(git / name, content) for name, content in _IN_GIT_FOLDER.items())]

    async def _survey(self, workspace: Path) -> _Survey:
        started, places = trio.current_time(), []
        found = await self._ask(workspace, "find", ".", "-xdev", "-name", ".git", "-prune", "-print0")
        for git in {workspace / name for name in found.split("\0") if name} - {workspace / ".git"}:
            places += [
                Protected(self._fs.resolve(git, workspace)),
                *await self._reached_from(git.parent, workspace),
            ]
        took = trio.current_time() - started
        return _Survey(places, started + 100 * took if took > QUICK else started)

    async def _reached_from(self, folder: Path, workspace: Path) -> list[Protected]:
        """Ask git where it looks when it is run in `folder`. Neither question makes it run anything."""
        git, resolve = ("git", "-C", str(folder)), self._fs.resolve
        try:
            where = await self._ask(
                workspace,
                *git,
                "rev-parse",
                "--absolute-git-dir",
                "--git-path",
                "hooks",
                "--git-common-dir",
                "--show-cdup",
            )
            settings = await self._ask(workspace, *git, "config", "--list", "--show-origin", "-z")
        except NotInstalled:
            where = settings = ""
        own, hooks, common, top, *_ = *where.split("\n"), "", "", ""
        hook_folders = {resolve(path, folder) for path in (".git/hooks", hooks) if path}
        elsewhere = {resolve(path, folder) for path in (own, common) if path} - {resolve(".git", folder)}
        places = [Protected(path) for path in (*hook_folders, *elsewhere)]
        for each in hook_folders:
            if await self._fs.kind(each) == "folder":
                links = [entry.name for entry in await self._fs.list(each) if entry.kind == "link"]
                places += [Protected(resolve(name, each)) for name in links]
        fields = settings.split("\0")
        for origin, setting in zip(fields[::2], fields[1::2], strict=False):
            key, _, value = setting.partition("\n")
            if origin.startswith("file:"):
                file = folder / top / origin.removeprefix("file:")
                places.append(Protected(resolve(file, folder), b""))
                if key.startswith(("include.", "includeif.")) and value:
                    places.append(Protected(resolve(value, file.parent), b""))
                elif key == "core.fsmonitor" and "/" in value:
                    places.append(Protected(resolve(value, folder / top)))
        return places

    async def _ask(self, workspace: Path, *argv: str) -> str:
        answer = bytearray()
        await self._shell.run(Command(argv, workspace, forks=False), answer.extend, len)
        return os.fsdecode(bytes(answer))
