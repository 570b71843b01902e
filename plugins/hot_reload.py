"""Applies a patch or a plugin file when it is saved.

It polls. A tree has few files, and `stat` sees what change notifications miss: a folder that does not exist
yet, a link that is pointed elsewhere, and a file on a network or container mount.
"""

from contextlib import suppress

import trio

from snaffle.kernel import Context
from snaffle.kernel.tree import Changed, ChangeFailed, Tree
from snaffle.services.agents import PreStep
from snaffle.services.blame import describe
from snaffle.services.host import Notice

INTERVAL = 0.1


def apply(ctx: Context, tree: Tree) -> None:
    async def watch() -> None:
        before = None
        while True:
            await trio.sleep(INTERVAL)
            edited = tree.edited()
            # An editor may empty or move a file on the way to saving it, so wait until it is still.
            if edited and edited == before:
                with suppress(Exception):  # `on_failed` says so, also if this plugin is restarted meanwhile.
                    await tree.apply()
            before = edited

    def on_changed(change: Changed) -> None:
        groups = {"Loaded": change.added, "Reloaded": change.reloaded, "Unloaded": change.removed}
        news = " ".join(f"{verb} {', '.join(ids)}." for verb, ids in groups.items() if ids)
        ctx.emit(Notice(news or "The files are back to what is running."))

    def on_failed(failed: ChangeFailed) -> None:
        if failed is tree.failure:  # An edit that was refused before it was saved is its caller's to show.
            told = any(failure.error is failed.error for failure in ctx.kernel.errors)
            cause = "" if told else f"\n{describe(failed.error)}"
            ctx.emit(Notice(f"The change was not applied, and the old version stays.{cause}", "error"))

    ctx.on(Changed, on_changed)
    ctx.on(ChangeFailed, on_failed)
    ctx.on(PreStep, lambda _: tree.settled())  # No step is offered half of the tools.
    ctx.spawn(watch)
