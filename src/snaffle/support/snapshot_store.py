"""The git repositories that hold snapshots of workspaces, for undo. Deleting a session clears its own."""

import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import trio

from snaffle.kernel import SnaffleError
from snaffle.support.file_locks import LockedFile
from snaffle.support.threads import in_thread

_SETTINGS = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "MALLOC_TOP_PAD_": str(2**22),  # Or glibc gives zlib's buffers back to the system after every file.
    **{f"GIT_{who}_{what}": "snaffle" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}
"""Git gets no other environment but the PATH, so the user's config, hooks and filters play no part."""


class SnapshotStore:
    """One workspace's repository, in the home folder. Its refs are `refs/sessions/SESSION/NAME`."""

    def __init__(self, folder: Path, workspace: Path | None = None) -> None:
        self.folder, self._workspace = folder, workspace
        self.permissions = folder / "info" / "permissions"
        """The record that goes with the index, of what git does not store."""

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Hold the repository against other sessions and processes."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        while True:
            try:
                lock = LockedFile(self.folder.with_suffix(".lock"), create=True)
                break
            except BlockingIOError:
                await trio.sleep(0.01)
        with contextlib.closing(lock):
            (self.folder / "index.lock").unlink(missing_ok=True)  # A git that was killed leaves it.
            yield

    async def git(self, *arguments: str, given: bytes = b"") -> bytes:
        """Run git on this repository, and return its output. Raises `SnaffleError` if it fails."""
        if not (program := shutil.which("git")):
            raise SnaffleError("git is not installed")
        env = {**_SETTINGS, "PATH": os.defpath, "GIT_DIR": str(self.folder)}
        if self._workspace and arguments[0] != "init":
            env["GIT_WORK_TREE"] = str(self._workspace)
        done = await trio.run_process(
            [os.path.abspath(program), "-c", "core.quotePath=false", "-c", "core.compression=1", *arguments],
            stdin=given,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            env=env,
            cwd=self._workspace or self.folder,
            start_new_session=True,  # Ctrl-C is for the turn.
        )
        if done.returncode:
            raise SnaffleError(f"git failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    async def refs(self) -> list[str]:
        """Return the names of all snapshots, the oldest first."""
        listing = await self.git("for-each-ref", "--sort=committerdate", "--format=%(refname)")
        return listing.decode().split()

    async def drop(self, refs: Iterable[str]) -> None:
        """Delete snapshots, and whatever only they held."""
        await self.git("update-ref", "--stdin", given="".join(f"delete {ref}\n" for ref in refs).encode())
        await self.git("repack", "-a", "-d", "-n", "--quiet", "--window=0", "--no-write-bitmap-index")
        await self.git("prune", "--expire=now")

    async def remove(self) -> None:
        """Delete the whole repository."""
        if self.folder.exists():
            await in_thread(shutil.rmtree, self.folder)


def stores(home: Path) -> list[SnapshotStore]:
    """Return every workspace's store."""
    return [SnapshotStore(folder) for folder in (home / "undo").glob("*.git")]


def refs_of(session: str) -> str:
    """Return what the names of a session's snapshots start with. Not every id is a valid name for a ref."""
    return f"refs/sessions/{session.encode().hex()[:250]}/"


async def forget(home: Path, sessions: Iterable[str]) -> None:
    """Delete these sessions' snapshots for good."""
    prefixes = tuple(map(refs_of, sessions))
    for store in stores(home):
        if not any((store.folder / prefix).exists() for prefix in prefixes):
            continue
        async with store.locked():
            refs = await store.refs()
            if (own := [ref for ref in refs if ref.startswith(prefixes)]) == refs:
                await store.remove()
            else:
                for latest in (store.folder / "index", store.permissions):  # They are the latest snapshot's.
                    latest.unlink(missing_ok=True)
                await store.drop(own)
