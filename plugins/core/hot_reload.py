"""Hot reload in a harness: watches the tree's files, and tells the user what each save did."""

from snaffle.kernel import Context
from snaffle.kernel.tree import Changed, ChangeFailed, Tree, watch
from snaffle.services.agents import PreStep
from snaffle.services.host import Notice
from snaffle.support.tracebacks import describe


def apply(ctx: Context, tree: Tree) -> None:
    """Apply saves, report them as notices, and keep a step from seeing a plugin half replaced."""

    def report(change: Changed | ChangeFailed) -> None:
        if isinstance(change, Changed):
            ctx.emit(Notice(str(change)))
        elif any(failure.error is change.error for failure in ctx.kernel.errors):  # It has been shown.
            ctx.emit(Notice(str(change), "error"))
        else:
            ctx.emit(Notice(f"{change}\n{describe(change.error)}", "error"))

    watch(ctx, tree, report)
    ctx.on(PreStep, lambda _: tree.wait_for_replacements())
