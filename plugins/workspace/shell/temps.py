"""The private /tmp of each session, which is kept in a folder of this process's own."""

import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from snaffle.support.threads import in_thread

TMP = Path("/tmp")
_PREFIX = "snaffle-tmp-"


class Temps:
    """Implements `PrivateTmp`. `confines` says whether commands get a sandbox at all."""

    def __init__(self, confines: Callable[[], bool]) -> None:
        self._confines = confines
        self._folders: dict[str, tempfile.TemporaryDirectory[str]] = {}
        self._stack = contextlib.ExitStack()
        self.root: Path | None = None
        """The folder that holds them all, once there is one."""

    def folder(self, name: str) -> Path:
        """Return the folder that is the /tmp of this name, and make it if need be."""
        if name not in self._folders:
            self.root = self.root or self._make_root()
            self.root.mkdir(0o700, exist_ok=True)
            self._folders[name] = tempfile.TemporaryDirectory("", "", self.root, ignore_cleanup_errors=True)
        (folder := Path(self._folders[name].name)).mkdir(0o700, parents=True, exist_ok=True)
        return folder

    def locate(self, name: str, path: Path, workspace: Path) -> Path:
        """Return where a command's path is on this machine."""
        if not path.is_relative_to(TMP) or self.holds(name, path):
            return path
        shared = [top_folder(each) for each in (workspace, *toolchains()) if each.is_relative_to(TMP)]
        if any(map(path.is_relative_to, shared)):
            return path
        return self.folder(name) / path.relative_to(TMP) if self._confines() else path

    def holds(self, name: str, path: Path) -> bool:
        """Say whether `path` is in the /tmp of this name."""
        return name in self._folders and path.is_relative_to(self._folders[name].name)

    async def free(self, name: str) -> None:
        """Delete the /tmp of this name."""
        if folder := self._folders.pop(name, None):
            await in_thread(folder.cleanup)

    async def aclose(self) -> None:
        """Delete them all."""
        for name in list(self._folders):
            await self.free(name)
        await in_thread(self._stack.close)

    def _make_root(self) -> Path:
        """Its lock shows that it is in use. It is named only once it is locked."""
        draft = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}")).resolve()
        self._stack.callback(os.close, descriptor := os.open(draft, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        root = draft.rename(draft.with_name(draft.name[1:]))
        self._stack.callback(shutil.rmtree, root, ignore_errors=True)
        threading.Thread(target=_remove_abandoned, args=[root.parent], daemon=True).start()
        return root


def toolchains() -> list[Path]:
    """Return the folders of the real /tmp that commands need: those on the PATH, and Snaffle's Python."""
    entries = (*os.get_exec_path(), sys.base_prefix)
    folders = {Path(os.path.realpath(entry)) for entry in entries if os.path.isabs(entry)}
    return [
        folder.parent if folder.name == "bin" and folder.parent != TMP else folder
        for folder in folders
        if TMP in folder.parents and folder.is_dir()
    ]


def top_folder(path: Path) -> Path:
    """Return /tmp/NAME for a path below /tmp, and any other path as it is."""
    return Path(*path.parts[:3]) if TMP in path.parents else path


def _remove_abandoned(parent: Path) -> None:
    """Remove what Snaffles that were killed have left."""
    for root in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(
                os.close, descriptor := os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            )
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_uid == os.getuid():
                shutil.rmtree(root, ignore_errors=True)
