"""Takes snapshots of a workspace, compares them, and keeps their size within a limit."""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import attrs

from snaffle.kernel import SnaffleError
from snaffle.support.snapshot_store import SnapshotStore, stores
from snaffle.support.threads import in_thread

MAX_FILES = 250_000
"""New files in one snapshot."""
_BLOCK = 4096
_AS_THEY_ARE = "* -text -eol -filter -ident -working-tree-encoding !diff\n"
"""This outranks every .gitattributes in the workspace."""


@attrs.frozen
class Version:
    """One state of a file, as git names it."""

    mode: str
    blob: str


@attrs.frozen
class Change:
    """A file before and after a turn. None stands for no file."""

    path: str
    before: Version | None
    after: Version | None


class Snapshots:
    """One workspace's snapshots. Hold `store.locked()` while using it."""

    def __init__(self, home: Path, workspace: Path, max_file: int, max_total: int) -> None:
        name = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]
        self.store = SnapshotStore(home / "undo" / f"{name}.git", workspace)
        self._git, self._home, self._workspace = self.store.git, home, workspace
        self._max_file, self._max_total = max_file, max_total
        self._unmeasured = max_total
        """Bytes copied since the stores were last measured. The first `tidy` always measures."""

    @property
    def exists(self) -> bool:
        """Whether the repository has been made."""
        return (self.store.folder / "info" / "attributes").exists()

    async def take(self, ref: str, hidden: Sequence[Path]) -> None:
        """Store the workspace under `ref`. The commit's message lists what was left out, and why."""
        if not self.exists:
            await self._git("init", "--quiet", "--bare", "--template=")
            (self.store.folder / "info").mkdir(exist_ok=True)
            (self.store.folder / "info" / "attributes").write_text(_AS_THEY_ARE)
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
        wanted = await in_thread(self._choose, [*changed, *await self._new_files(visible)], left)
        await self._remove([path for path in changed if path in left])
        if wanted:
            await self._git("update-index", "--add", "--remove", "-z", "--stdin", given=_join(wanted))
        ignored = await self._list("--others", "--ignored", "--exclude-standard", "--directory", *visible)
        holders = {f"{parent}/" for path in ignored for parent in Path(path).parents}
        left |= {path.rstrip("/"): "ignored" for path in ignored if path not in holders}
        tree = (await self._git("write-tree")).decode().strip()
        commit = await self._git("commit-tree", tree, given=json.dumps(left).encode())
        await self._git("update-ref", ref, commit.decode().strip())

    async def compare(self, before: str, after: str) -> tuple[list[Change], dict[str, str]]:
        """Return what changed between two snapshots, and by path why the rest is not covered."""
        left: dict[str, str] = {}
        for ref in (before, after):
            left |= json.loads((await self._git("cat-file", "commit", ref)).partition(b"\n\n")[2])
        fields = _split(await self._git("diff-tree", "-r", "-z", before, after))
        changes = []
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            if not _left_as(path, left):
                old_mode, new_mode, old, new, _ = line[1:].split()
                changes.append(Change(path, _version(old_mode, old), _version(new_mode, new)))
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

    def _choose(self, paths: Sequence[str], left: dict[str, str]) -> list[str]:
        """Return the paths that can be copied, and note the others in `left`."""
        if len(paths) > MAX_FILES:
            raise SnaffleError(f"the workspace has over {MAX_FILES} files that no .gitignore names")
        wanted, total = [], 0
        for path in paths:
            try:
                info = os.lstat(file := os.path.join(self._workspace, path))
            except OSError:
                left[path] = "unreadable"
                continue
            if info.st_size > self._max_file:
                left[path] = "too large"
            elif stat.S_ISLNK(info.st_mode) or (stat.S_ISREG(info.st_mode) and os.access(file, os.R_OK)):
                wanted.append(path)
                total += max(info.st_size, _BLOCK)
            else:
                left[path.rstrip("/")] = "unreadable"
        if total > self._max_total:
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
    return next((place for place in (path, *map(str, Path(path).parents)) if place in left), None)


def _version(mode: str, blob: str) -> Version | None:
    return Version(mode, blob) if int(mode) else None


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
