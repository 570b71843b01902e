"""Applies a patch or a plugin file when it is saved.

It polls. A tree has few files, and `stat` sees what change notifications miss: a folder that does not exist
yet, a link that is pointed elsewhere, and a file on a network or container mount.
"""

import inspect
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import trio

from snaffle.kernel import Context
from snaffle.kernel.tree import Changed, ChangeFailed, Tree
from snaffle.services.agents import PreStep
from snaffle.services.host import Notice
from snaffle.support.tracebacks import describe

INTERVAL = 0.1


def apply(ctx: Context, tree: Tree) -> None:
    shown: set[str] | None = None
    """The errors of the save that is being applied, which can be tried twice."""

    async def applied(held: Set[Path]) -> bool:
        try:
            await tree.apply(held=held)
        except Exception:  # `on_failed` says so, also if this plugin is restarted meanwhile.
            return False
        return True

    async def revive(saved: Set[Path]) -> None:
        """Saving the file of a plugin that has crashed restarts it, even if nothing in it has changed."""
        for id, plugin in tree.plugins.items():
            file = plugin.error and getattr(inspect.getmodule(plugin.target), "__file__", None)
            if file and Path(file) in saved:
                with suppress(Exception):
                    await tree.reload(id)

    async def watch() -> None:
        nonlocal shown
        before = None
        broken: Set[Path] = set()
        while True:
            await trio.sleep(INTERVAL)
            edited = tree.edited()
            # An editor may empty or move a file on the way to saving it, so wait until it is still.
            if edited and edited == before:
                shown = set()
                earlier = broken - edited.keys() if tree.failure else set()
                # Together first, as this save may mend the earlier ones. If not, they do not hold it back.
                if await applied(set()):
                    broken = set()
                else:
                    broken = earlier if earlier and await applied(earlier) else earlier | edited.keys()
                shown = None
                await revive(edited.keys() - broken)
            before = edited

    def on_changed(change: Changed) -> None:
        groups = {"Loaded": change.added, "Reloaded": change.reloaded, "Unloaded": change.removed}
        news = " ".join(f"{verb} {', '.join(ids)}." for verb, ids in groups.items() if ids)
        ctx.emit(Notice(news or "The files are back to what is running."))

    def on_failed(failed: ChangeFailed) -> None:
        # An edit that was refused before it was saved is its caller's to show.
        if failed is tree.failure and (error := describe(failed.error)) not in (shown or ()):
            if shown is not None:
                shown.add(error)
            told = any(failure.error is failed.error for failure in ctx.kernel.errors)
            cause = "" if told else f"\n{error}"
            ctx.emit(Notice(f"The change was not applied, and the old version stays.{cause}", "error"))

    ctx.on(Changed, on_changed)
    ctx.on(ChangeFailed, on_failed)
    ctx.on(PreStep, lambda _: tree.settled())  # No step is offered half of the tools.
    ctx.spawn(watch)
