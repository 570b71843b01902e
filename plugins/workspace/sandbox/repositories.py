"""Finds the files through which git would run something for the user: hooks and config.

Paths are as git names them, with their links. The policy resolves them.
"""

import contextlib
import os
from pathlib import Path

import attrs
import trio

from snaffle.services.fs import Fs
from snaffle.services.shell import Command, NotInstalled, Protected, Shell

QUICK = 0.25
"""Seconds. Repositories that take longer to question are questioned again only after 100 times as long."""

IN_GIT_FOLDER = {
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

    markers: frozenset[Path]
    places: list[Protected]
    expires: float


@attrs.frozen
class Repositories:
    _fs: Fs
    _shell: Shell
    _surveys: dict[Path, _Survey] = attrs.Factory(dict)

    async def markers(self, workspace: Path) -> frozenset[Path]:
        """Return each .git, the HEAD of each bare repository, and FOLDER/* for what is unseen."""
        markers = set()
        for path in await self._fs.find(workspace, (".git", "HEAD")):
            inner = ".git" in path.parts[len(workspace.parts) : -1]
            if not inner and (path.name != "HEAD" or await self._beside(path)):
                markers.add(path)
        return frozenset(markers)

    async def protected(self, workspace: Path, markers: frozenset[Path]) -> list[Protected]:
        survey = self._surveys.get(workspace)
        if not survey or survey.markers != markers or trio.current_time() >= survey.expires:
            survey = self._surveys[workspace] = await self._survey(workspace, markers)
        return [*await self._own(workspace), *survey.places]

    async def holds(self, path: Path) -> bool:
        """Say whether writing `path` would make or change what git takes for a repository's own files."""
        parts = [part.casefold() for part in path.parts]
        if ".git" in parts or path.name == "HEAD":
            return True
        for depth, name in enumerate(parts):
            with contextlib.suppress(OSError):
                if name in IN_GIT_FOLDER and await self._fs.kind(Path(*path.parts[:depth], "HEAD")):
                    return True
        return False

    async def _beside(self, head: Path) -> bool:
        with contextlib.suppress(OSError):
            return any(entry.name in IN_GIT_FOLDER for entry in await self._fs.list(head.parent))
        return True

    async def _own(self, workspace: Path) -> list[Protected]:
        """The workspace's repository stays writable where it can, so that commits need no approval."""
        git = workspace / ".git"
        places = await self._reached_from(workspace, workspace)
        # A stand-in would make formatters and ripgrep miss the settings of a repository above.
        if not (kind := await self._fs.kind(git)):
            return [each for each in places if not each.path.is_relative_to(git)]
        kinds = {entry.name: entry.kind for entry in await self._fs.list(git)} if kind == "folder" else {}
        # A link cannot be mounted over. Only a read-only folder keeps it from being replaced.
        if "HEAD" not in kinds or any(kinds.get(name) == "link" for name in IN_GIT_FOLDER):
            return [*places, Protected(git)]
        return [*places, *_within(git)]

    async def _survey(self, workspace: Path, markers: frozenset[Path]) -> _Survey:
        started, places = trio.current_time(), []
        for marker in markers - {workspace / ".git"}:
            if marker.name == ".git":
                places += [Protected(marker), *await self._reached_from(marker.parent, workspace)]
            else:
                places += _within(marker.parent) if marker.name == "HEAD" else [Protected(marker.parent)]
        took = trio.current_time() - started
        return _Survey(markers, places, started + 100 * took if took > QUICK else started)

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
        hook_folders = {folder / path for path in (".git/hooks", hooks) if path}
        elsewhere = {resolve(path, folder) for path in (own, common) if path} - {resolve(".git", folder)}
        places = [Protected(path) for path in (*hook_folders, *elsewhere)]
        for each in {resolve(path, folder) for path in hook_folders}:
            if await self._fs.kind(each) == "folder":
                links = [entry.name for entry in await self._fs.list(each) if entry.kind == "link"]
                places += [Protected(each / name) for name in links]
        fields = settings.split("\0")
        for origin, setting in zip(fields[::2], fields[1::2], strict=False):
            key, _, value = setting.partition("\n")
            if origin.startswith("file:"):
                file = folder / top / origin.removeprefix("file:")
                places.append(Protected(file, b""))
                if key.startswith(("include.", "includeif.")) and value:
                    places.append(Protected(_from(file.parent, value), b""))
                elif key == "core.fsmonitor" and "/" in value:
                    places.append(Protected(_from(folder / top, value)))
        return places

    async def _ask(self, workspace: Path, *argv: str) -> str:
        answer = bytearray()
        await self._shell.run(Command(argv, workspace, forks=False), answer.extend, len)
        return os.fsdecode(bytes(answer))


def _within(git: Path) -> list[Protected]:
    return [Protected(git / name, content) for name, content in IN_GIT_FOLDER.items()]


def _from(folder: Path, setting: str) -> Path:
    return Path(setting) if setting.startswith("~") else folder / setting
