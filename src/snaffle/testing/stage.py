"""Where the checker runs a plugin. This has the bare kernel, and `harness_stage` has the harness."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import attrs

from snaffle.kernel import Kernel, Target, open_kernel
from snaffle.kernel.tree import Program, Tree

EXERCISE = "run the exercise"


@attrs.frozen(kw_only=True)
class Setting:
    """What is loaded around the plugin, and the caller's own way to use it."""

    plugins: Sequence[Target]
    patches: Sequence[str | os.PathLike[str]]
    overrides: Sequence[Mapping[str, Any]]
    exercise: Callable[[Any], Awaitable[object]] | None


@attrs.frozen
class Stage:
    """A running kernel, with the ways to use the plugin in it."""

    kernel: Kernel
    tree: Tree
    actions: Mapping[str, Callable[[], Awaitable[object]]]
    """By what to call each in a report."""
    after_action: Callable[[], Awaitable[None]] | None = None
    """Closes what an action has left open on purpose."""
    mask: Callable[[str], str] = str
    """Takes secrets out of a problem's text."""


def _stand_in(program: Program) -> Target:
    from snaffle.process.local import LocalProcesses  # It imports the agent's modules.

    return LocalProcesses().stand_in(program)


@asynccontextmanager
async def open_kernel_stage(setting: Setting, folder: Path) -> AsyncIterator[Stage]:
    """Run a kernel with the setting's plugins and nothing else."""
    async with open_kernel() as kernel:
        tree = Tree(
            kernel, patches=map(Path, setting.patches), overrides=setting.overrides, stand_in=_stand_in
        )
        kernel.provide(Tree, tree)
        await tree.apply()
        for plugin in setting.plugins:
            await kernel.load(plugin)
        exercise = setting.exercise
        yield Stage(kernel, tree, {EXERCISE: lambda: exercise(kernel)} if exercise else {})
