"""Takes snapshots of a workspace, compares them, and keeps their size within a limit."""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from snaffle.kernel import SnaffleError
from snaffle.plugins.workspace.undo.packing import pack
from snaffle.plugins.workspace.undo.permissions import find_unusual, folders_of, permissions_of
from snaffle.support.snapshot_store import SnapshotStore, stores
from snaffle.support.threads import in_thread

MAX_FILES = 250_000
"""New files in one snapshot."""
FILE, PROGRAM, LINK = "100644", "100755", "120000"
"""The modes that git knows."""
_BLOCK = 4096
_AS_THEY_ARE = "* -text -eol -filter -ident -working-tree-encoding !diff\n"
"""This outranks every .gitattributes in the workspace."""


@attrs.frozen
class Version:
    """One state of a file, as git names it."""

    mode: str
    blob: str
    permissions: int = attrs.field(default=0, eq=False)


@attrs.frozen
class Change:
    """A file before and after a turn. None stands for no file."""

    path: str
    before: Version | None
    after: Version | None
    folders: tuple[int, ...]
    """The permissions that the folders which lead to it had before, from the top down."""
    in_bare_folder: bool
    """It is below a folder that was there before, though that snapshot has no file in it."""


class _Notes(NamedTuple):
    """What git does not store. A snapshot has it as its commit's message."""

    left: dict[str, str]
    """By path, why it was left out."""
    unusual: dict[str, int]
    """By path, the permissions that are not the usual."""
    bare: list[str]
    """The outermost folders that have no file in the snapshot."""


@attrs.frozen
class Closing:
    """What the snapshot at a turn's end needs, to leave out the changes that are not the turn's."""

    before: str
    """The ref of the snapshot at its start."""
    changed_by_others: Callable[[Iterable[str]], Iterable[str]]


class Snapshots:
    """One workspace's snapshots. Hold `store.locked()` while using it."""

    def __init__(self, home: Path, workspace: Path, max_file: int, max_total: int) -> None:
        name = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]
        self.store = SnapshotStore(home / "undo" / f"{name}.git", workspace)
        self._git, self._home, self._workspace = self.store.git, home, workspace
        self._max_file, self._max_total = max_file, max_total
        self._attributes = self.store.folder / "info" / "attributes"
        self._unmeasured = max_total
        """Bytes copied since the stores were last measured. The first `tidy` always measures."""

    @property
    def exists(self) -> bool:
        """Whether the repository has been made."""
        return self._attributes.exists()

    @property
    def _usual(self) -> int:
        """The permissions of a plain new file, such as this one."""
        return self._attributes.stat().st_mode & 0o666

    async def take(self, ref: str, hidden: Sequence[Path], closing: Closing | None = None) -> None:
        """Store the workspace under `ref`, without what is `hidden`."""
        if not self.exists:
            await self._git("init", "--quiet", "--bare", "--template=")
            self._attributes.parent.mkdir(exist_ok=True)
            self._attributes.write_text(_AS_THEY_ARE)
        (self.store.folder / ref).parent.mkdir(parents=True, exist_ok=True)  # So that `forget` looks here.
        os.utime(self.store.folder)
        inside = [path for path in hidden if path.is_relative_to(self._workspace)]
        secret = [str(path.relative_to(self._workspace)) for path in inside]
        if secret:  # They may not have been hidden when an earlier snapshot was taken.
            await self._remove(await self._list("--", *(f":(literal,icase){path}" for path in secret)))
        visible = ["--", ".", *(f":(exclude,literal,icase){path}" for path in secret)]

        left = dict.fromkeys((path for path in secret if os.path.lexists(self._workspace / path)), "hidden")
        fields = _split(await self._git("diff-files", "--name-status", "-z"))
        states = dict(zip(fields[1::2], fields[::2], strict=True))
        await self._remove([path for path, state in states.items() if state != "M"])
        changed = [path for path, state in states.items() if state == "M"]
        new, bare = await self._untracked(visible)
        new = await self._new_files(visible) if bare else new
        wanted = await in_thread(self._choose, [*changed, *new], left)
        await self._remove([path for path in changed if path in left])
        await pack(self.store, self._workspace, wanted)
        record, touched = self.store.permissions, [*states, *wanted]
        unusual = await in_thread(find_unusual, record, self._workspace, self._usual, touched)
        if wanted:
            await self._git("update-index", "--add", "--remove", "-z", "--stdin", given=_join(wanted))
            bare = bare and (await self._untracked(visible))[1]
        ignored = await self._list("--others", "--ignored", "--exclude-standard", "--directory", *visible)
        holders = {f"{parent}/" for path in ignored for parent in Path(path).parents}
        left |= {path.rstrip("/"): "ignored" for path in ignored if path not in holders}
        tree = (await self._git("write-tree")).decode().strip()
        if closing:
            paths = _split(await self._git("diff-tree", "-r", "-z", "--name-only", closing.before, tree))
            others = await in_thread(list, closing.changed_by_others(paths))
            left |= dict.fromkeys(others, "changed by someone else during the turn")
        commit = await self._git("commit-tree", tree, given=json.dumps(_Notes(left, unusual, bare)).encode())
        await self._git("update-ref", ref, commit.decode().strip())

    async def compare(self, before: str, after: str) -> tuple[list[Change], dict[str, str]]:
        """Return what changed between two snapshots, and by path why the rest is not covered."""
        first, last = await self._notes(before), await self._notes(after)
        left, was, now = first.left | last.left, first.unusual, last.unusual
        usual, bare = self._usual, set(first.bare)
        fields = _split(await self._git("diff-tree", "-r", "-z", before, after))
        sides = {path: line[1:].split()[:4] for line, path in zip(fields[::2], fields[1::2], strict=True)}
        if others := {path for path, _ in was.items() ^ now.items()} - sides.keys():  # As after a `chmod`.
            for entry in _split(await self._git("ls-tree", "-r", "-z", after)):
                mode, _, blob, path = entry.replace("\t", " ", 1).split(" ", 3)
                if path in others:
                    sides[path] = [mode, mode, blob, blob]

        def version(path: str, mode: str, blob: str, unusual: Mapping[str, int]) -> Version | None:
            permissions = permissions_of(path, unusual, usual, program=mode == PROGRAM)
            return Version(mode, blob, permissions) if int(mode) else None

        changes = [
            Change(
                path,
                version(path, old_mode, old, was),
                version(path, new_mode, new, now),
                tuple(permissions_of(folder, was, usual, program=True) for folder in folders_of(path)),
                not bare.isdisjoint(folders_of(path)),
            )
            for path, (old_mode, new_mode, old, new) in sides.items()
            if not _left_as(path, left)
        ]
        return changes, left

    async def patch(self, before: str, after: str, left: Container[str]) -> str:
        """Return a unified diff, without the paths in `left`."""
        paths = _split(await self._git("diff-tree", "-r", "-z", "--name-only", before, after))
        skipped = {f":(exclude,literal){place}" for path in paths if (place := _left_as(path, left))}
        return (await self._git("diff-tree", "-p", before, after, "--", *skipped)).decode(errors="replace")

    async def read(self, versions: Iterable[Version]) -> dict[str, bytes]:
        """Return the contents of these versions, by blob."""
        blobs = list({version.blob for version in versions})
        asked = "".join(f"{blob}\n" for blob in blobs).encode()
        output, at, contents = await self._git("cat-file", "--batch=%(objectsize)", given=asked), 0, {}
        for blob in blobs:
            start = output.index(b"\n", at) + 1
            if not (size := output[at : start - 1]).isdigit():
                raise SnaffleError(f"The snapshots in {self.store.folder} are damaged. Delete that folder.")
            at = start + int(size) + 1
            contents[blob] = output[start : at - 1]
        return contents

    async def tidy(self, turns: int) -> None:
        """Keep the last `turns` turns. Over the size limit, drop other workspaces and then older turns."""
        refs = await self.store.refs()
        if len(refs) > 2.5 * turns:  # With some slack, so that not every turn pays for pruning.
            await self.store.drop(refs[: -2 * turns])
            refs = refs[-2 * turns :]
        if self._unmeasured < self._max_total / 10:
            return
        self._unmeasured = 0
        others = [store for store in stores(self._home) if store.folder != self.store.folder]
        others.sort(key=lambda store: store.folder.stat().st_mtime)
        while await in_thread(_size, self.store.folder.parent) > self._max_total:
            if others:
                await others.pop(0).remove()
            elif refs:
                half = (len(refs) + 1) // 2
                await self.store.drop(refs[:half])
                refs = refs[half:]
            else:
                return await self.store.remove()

    async def _notes(self, ref: str) -> _Notes:
        return _Notes(*json.loads((await self._git("cat-file", "commit", ref)).partition(b"\n\n")[2]))

    async def _untracked(self, visible: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the files that the index lacks, and the outermost folders in which it has nothing."""
        paths = await self._list("--others", "--exclude-standard", "--directory", *visible)
        return [path for path in paths if path[-1] != "/"], [path[:-1] for path in paths if path[-1] == "/"]

    async def _new_files(self, visible: Sequence[str]) -> list[str]:
        """Git lists a nested repository as one folder, unless the index has a file in it. So it gets one."""
        nested: list[str] = []
        while True:
            paths = await self._list("--others", "--exclude-standard", *visible)
            if not (found := [path for path in paths if path.endswith("/") and path not in nested]):
                break
            nested += found
            entries = (f"100644 {'1' * 40}\t{folder}.snaffle-placeholder" for folder in found)
            await self._git("update-index", "-z", "--index-info", given=_join(entries))
        await self._remove([f"{folder}.snaffle-placeholder" for folder in nested])
        return paths

    def _choose(self, paths: Sequence[str], left: dict[str, str]) -> dict[str, int]:
        """Return the sizes of the paths that can be copied, and note the others in `left`."""
        if len(paths) > MAX_FILES:
            raise SnaffleError(f"the workspace has over {MAX_FILES} files that no .gitignore names")
        wanted = {}
        for path in paths:
            try:
                info = os.lstat(file := f"{self._workspace}/{path}")
            except OSError:
                left[path] = "unreadable"
                continue
            if info.st_size > self._max_file:
                left[path] = "too large"
            elif stat.S_ISLNK(info.st_mode) or (stat.S_ISREG(info.st_mode) and os.access(file, os.R_OK)):
                wanted[path] = info.st_size
            else:
                left[path.rstrip("/")] = "unreadable"
        if (total := sum(max(size, _BLOCK) for size in wanted.values())) > self._max_total:
            raise SnaffleError("the workspace is larger than max_total_mb of the row undo")
        self._unmeasured += total
        return wanted

    async def _list(self, *options: str) -> list[str]:
        return _split(await self._git("ls-files", "-z", *options))

    async def _remove(self, paths: Sequence[str]) -> None:
        if paths:
            await self._git("update-index", "--force-remove", "-z", "--stdin", given=_join(paths))


def _left_as(path: str, left: Container[str]) -> str | None:
    """Return the entry that covers a path. If one snapshot left it out, it only looks made or deleted."""
    return next((place for place in (path, *folders_of(path)) if place in left), None)


def _split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _join(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # Another process may be pruning.
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total
