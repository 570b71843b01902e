"""Finds the files through which git would run something for the user: hooks and config.

Paths are as git names them, with their links. The policy resolves them.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import attrs
import trio

from snaffle.services.fs import Fs
from snaffle.services.shell import Command, NotInstalled, Protected, Shell

QUICK = 0.25
"""Seconds. Repositories that take longer to question are questioned again only after 100 times as long."""

MAX_WRITABLE = 16
"""How many repositories below the workspace's top a command can commit in. Each takes several mounts."""

IN_GIT_FOLDER = {
    "hooks": None,
    "config": b"",
    "config.worktree": b"",
    "commondir": b".\n",  # It would make git take its hooks and config from another folder.
    "modules": None,
    "worktrees": None,
}


@attrs.frozen
class Scan:
    """The signs of repositories in a workspace."""

    markers: frozenset[Path]
    """Each .git, the HEAD of each bare repository, and FOLDER/* for a folder that cannot be listed."""
    refs: frozenset[Path]
    """All that is named `refs`, outside the .git folders. A bare repository needs such a folder."""


@attrs.frozen
class Layout:
    """What git uses for one repository or several."""

    protected: list[Protected]
    git_folders: list[Path] = attrs.Factory(list)
    """Those that commands may write in, so that commits need no approval."""


@attrs.frozen
class _Survey:
    """Of the repositories below the workspace's top."""

    markers: frozenset[Path]
    layouts: dict[Path, Layout]
    """By marker."""
    expires: float


@attrs.frozen
class Repositories:
    """Finds the repositories of a workspace, and what has to be protected in them."""

    _fs: Fs
    _shell: Shell
    _surveys: dict[Path, _Survey] = attrs.Factory(dict)

    async def scan(self, workspace: Path) -> Scan:
        """Look for repositories at any depth."""
        markers, refs = set(), set()
        for path in await self._fs.find(workspace, (".git", "HEAD", "refs")):
            if ".git" in path.parts[len(workspace.parts) : -1]:
                continue
            if path.name == "refs":
                refs.add(path)
            elif path.name != "HEAD" or await self._beside(path):
                markers.add(path)
        return Scan(frozenset(markers), frozenset(refs))

    async def layout(self, workspace: Path, markers: frozenset[Path], favoured: Collection[Path]) -> Layout:
        """Return what git uses in the workspace. If there are too many, `favoured` markers stay writable."""
        survey = self._surveys.get(workspace)
        if not survey or survey.markers != markers or trio.current_time() >= survey.expires:
            survey = self._surveys[workspace] = await self._survey(workspace, markers)
        own = await self._layout_of(workspace, workspace)
        whole = Layout([*own.protected], [*own.git_folders])
        ranked = sorted(
            survey.layouts, key=lambda marker: (marker not in favoured, len(marker.parts), marker)
        )
        for rank, marker in enumerate(ranked):
            layout = survey.layouts[marker]
            whole.protected.extend(layout.protected)
            if rank < MAX_WRITABLE:
                whole.git_folders.extend(layout.git_folders)
            else:
                whole.protected.extend(map(Protected, layout.git_folders))
        return whole

    async def is_subfolder(self, workspace: Path) -> bool:
        """Say whether the workspace is only a part of a repository's working tree."""
        if await self._fs.kind(workspace / ".git"):
            return False
        with contextlib.suppress(NotInstalled):
            return (await self._ask(workspace, "git", "rev-parse", "--show-cdup")).startswith("..")
        return False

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

    async def _layout_of(self, folder: Path, workspace: Path) -> Layout:
        git = folder / ".git"
        places, own, common = await self._reached_from(folder, workspace)
        if not (kind := await self._fs.kind(git)):
            # A stand-in would make formatters and ripgrep miss the settings of a repository above.
            places = [each for each in places if not each.path.is_relative_to(git)]
            usable = own is not None and not own.is_relative_to(workspace)
        elif kind == "folder":
            usable = common in (None, git) or own != git
            own, common = git, git if usable else common
        else:
            places.append(Protected(git))
            usable = kind == "file" and own is not None and await self._points_back(own, folder, workspace)
        folders = [each for each in dict.fromkeys((common, own)) if each]
        if own and common and own != common:
            usable = usable and own.parent == common / "worktrees"
            places.append(Protected(own / "gitdir", b""))
        if usable and all([await self._can_be_guarded(each) for each in folders]):
            return Layout([*places, *(place for each in folders for place in _within(each))], folders)
        return Layout([*places, *(Protected(each) for each in folders if each != folder)])

    async def _can_be_guarded(self, git: Path) -> bool:
        """A link cannot be mounted over. Only a read-only folder keeps it from being replaced."""
        with contextlib.suppress(OSError):
            kinds = {entry.name: entry.kind for entry in await self._fs.list(git)}
            return "HEAD" in kinds and all(kinds.get(name) != "link" for name in IN_GIT_FOLDER)
        return False

    async def _points_back(self, git: Path, folder: Path, workspace: Path) -> bool:
        """A command can write a .git file that names any repository, so that must name `folder` in turn."""
        with contextlib.suppress(OSError, ValueError):
            named = os.fsdecode(await self._fs.read(git / "gitdir", 8192)).rstrip("\n")
            return self._fs.resolve(named, git) == folder / ".git"
        named = await self._ask(workspace, "git", "config", "--file", str(git / "config"), "core.worktree")
        return bool(named) and self._fs.resolve(named.rstrip("\n"), git) == folder

    async def _survey(self, workspace: Path, markers: frozenset[Path]) -> _Survey:
        started, layouts = trio.current_time(), {}
        for marker in markers - {workspace / ".git"}:
            if marker.name == ".git":
                layouts[marker] = await self._layout_of(marker.parent, workspace)
            elif marker.name == "HEAD":
                layouts[marker] = Layout(_within(marker.parent))
            else:
                layouts[marker] = Layout([Protected(marker.parent)])
        took = trio.current_time() - started
        return _Survey(markers, layouts, started + 100 * took if took > QUICK else started)

    async def _reached_from(
        self, folder: Path, workspace: Path
    ) -> tuple[list[Protected], Path | None, Path | None]:
        """Ask git where it looks when it is run in `folder`. Neither question makes it run anything.

        Return its hooks and config, its own folder, and the folder that it shares with other worktrees.
        """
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
        places = [Protected(path) for path in hook_folders]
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
        return places, resolve(own, folder) if own else None, resolve(common, folder) if common else None

    async def _ask(self, workspace: Path, *argv: str) -> str:
        answer = bytearray()
        await self._shell.run(Command(argv, workspace, forks=False), answer.extend, len)
        return os.fsdecode(bytes(answer))


def _within(git: Path) -> list[Protected]:
    return [Protected(git / name, content) for name, content in IN_GIT_FOLDER.items()]


def _from(folder: Path, setting: str) -> Path:
    return Path(setting) if setting.startswith("~") else folder / setting
