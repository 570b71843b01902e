"""Fresh copies of a workspace, one for each task."""

import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import trio

from snaffle.services.sandbox import covering
from snaffle.support.threads import in_thread


async def copy_workspace(source: Path, target: Path, hidden: Sequence[Path], own: Collection[Path]) -> None:
    """Copy `source`, without what is `hidden` and the batch's `own` files. A copy that is there is kept."""

    def wanted(entry: Path) -> bool:
        trio.from_thread.check_cancelled()
        if entry in own or covering(entry, hidden, source):
            return False
        if entry.name == ".git" and entry.is_file():
            # A worktree names its repository here. Commits in the copy must not reach the original.
            folder = entry.read_text(errors="replace").removeprefix("gitdir:").strip()
            return not os.path.isabs(folder) and (entry.parent / folder).resolve().is_relative_to(source)
        return True

    def copy(folder: Path, into: Path) -> None:
        into.mkdir()
        for entry in filter(wanted, folder.iterdir()):
            if entry.is_symlink():
                (into / entry.name).symlink_to(relinked(entry))
            elif entry.is_dir():
                copy(entry, into / entry.name)
            elif entry.is_file():  # Sockets and pipes hold nothing to copy.
                shutil.copy2(entry, into / entry.name)

    def relinked(link: Path) -> Path:
        """A link into the workspace leads into the copy, and one out of it leads where it did."""
        place = Path(os.path.normpath(link.parent / link.readlink()))
        return Path(os.path.relpath(place, link.parent)) if place.is_relative_to(source) else place

    def copy_whole() -> None:
        draft = target.with_name(f"{target.name}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.rmtree(draft, ignore_errors=True)
            copy(source, draft)
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    if not target.exists():
        await in_thread(copy_whole)
