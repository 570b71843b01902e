"""Hot reload: applies a patch or a plugin's file when it is saved.

It polls. A tree has few files, and `stat` sees what change notifications miss: a folder that does not exist
yet, a link that is pointed elsewhere, and a file on a network or container mount.
"""

import logging
import traceback
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path

import trio

from snaffle.kernel import Context, SnaffleError
from snaffle.kernel.tree.events import Changed, ChangeFailed
from snaffle.kernel.tree.tree import Tree

INTERVAL = 0.1
"""Seconds between looks at the files."""


def log_change(change: Changed | ChangeFailed) -> None:
    """Tell the `snaffle` logger. Unless logging is configured, Python prints only the failures, on stderr."""
    logger = logging.getLogger("snaffle")
    if isinstance(change, Changed):
        logger.info("%s", change)
    elif isinstance(change.error, SnaffleError):
        logger.error("%s\n%s", change, _message(change.error))
    else:
        logger.error("%s", change, exc_info=change.error)


def watch(ctx: Context, tree: Tree, report: Callable[[Changed | ChangeFailed], None] = log_change) -> None:
    """Apply each save of the tree's files from now on, for as long as `ctx` lasts.

        await tree.apply()
        watch(kernel, tree)

    `report` is told of each change, and once of each error in a save. After an error the old rows run on.
    """
    watcher = _Watcher(tree, report)
    ctx.on(Changed, report)
    ctx.on(ChangeFailed, watcher.on_failed)
    ctx.spawn(watcher.poll)


class _Watcher:
    def __init__(self, tree: Tree, report: Callable[[ChangeFailed], None]) -> None:
        self._tree, self._report = tree, report
        self._broken: Set[Path] = set()
        """The files whose latest save could not be applied."""
        self._reported: set[str] | None = None
        """The errors of the save that is being applied, which may be tried twice. None between saves."""

    async def poll(self) -> None:
        before = None
        while True:
            await trio.sleep(INTERVAL)
            edited = self._tree.edited()
            # An editor may empty or move a file on the way to saving it, so wait until it is still.
            if edited and edited == before:
                await self._apply_save(edited.keys())
                await self._restart_crashed(edited.keys() - self._broken)
            before = edited

    def on_failed(self, failed: ChangeFailed) -> None:
        # An edit that was refused before it was saved is its caller's to show.
        if failed is self._tree.failure and (error := _message(failed.error)) not in (self._reported or ()):
            if self._reported is not None:
                self._reported.add(error)
            self._report(failed)

    async def _apply_save(self, saved: Set[Path]) -> None:
        """Try it with the broken files, as it may mend them. If not, they do not hold it back."""
        self._reported = set()
        earlier = self._broken - saved if self._tree.failure else set()
        if await self._try_apply(held=set()):
            self._broken = set()
        elif earlier and await self._try_apply(held=earlier):
            self._broken = earlier
        else:
            self._broken = earlier | saved
        self._reported = None

    async def _try_apply(self, held: Set[Path]) -> bool:
        try:
            await self._tree.apply(held=held)
        except Exception:  # `on_failed` reports it, also if the watching plugin is restarted meanwhile.
            return False
        return True

    async def _restart_crashed(self, saved: Set[Path]) -> None:
        """Saving the file of a plugin that has crashed restarts it, even if nothing in it has changed."""
        for id, plugin in self._tree.plugins.items():
            if plugin.error and self._tree.source_of(id) in saved:
                with suppress(Exception):
                    await self._tree.reload(id)


def _message(error: Exception) -> str:
    if isinstance(error, SnaffleError):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    return "".join(traceback.format_exception_only(error))
