"""Opens a kernel, which joins the state machine to the objects that plugins are handed."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial

import msgspec
import trio

from snaffle.kernel.context import Context, Kernel, view_for
from snaffle.kernel.errors import SnaffleError, Unloaded
from snaffle.kernel.lifecycle import Lifecycle
from snaffle.kernel.manifest import Manifest, Target, entry_point
from snaffle.kernel.plugin import Plugin, StateChanged
from snaffle.kernel.runtimes.sides import using_runtimes
from snaffle.kernel.state import REMOVE, REMOVED, Scope


class Setup(msgspec.Struct, frozen=True):
    """One setup of a plugin, about to be run. The `runner` of `open_kernel` decides how."""

    ctx: Context
    target: Target
    manifest: Manifest
    arguments: Mapping[str, object]
    """The value of each of `apply`'s parameters, by name."""

    def run(self) -> object:
        """Call `apply` with its arguments, on its runtime, and return its value, which may be awaitable."""
        if self.manifest.runtime == "asyncio":
            from snaffle.kernel.runtimes.hosting import run_on_asyncio

            return run_on_asyncio(self.ctx, entry_point(self.target), self.manifest, self.arguments)
        return entry_point(self.target)(**self.arguments)


@asynccontextmanager
async def open_kernel(
    *, timeout: float = 5.0, runner: Callable[[Setup], object] = Setup.run
) -> AsyncIterator[Kernel]:
    """Run a kernel. However the block ends, every plugin is then unloaded, dependents first.

    `timeout` is the seconds that each cleanup may take, and that cancelled tasks get to end in. `runner`,
    sync or async, is called in place of each plugin's `apply`, to wrap that or to run it elsewhere.
    """
    if not trio.lowlevel.in_trio_task():
        raise SnaffleError("This runs on trio. In an asyncio program, import it from snaffle.aio.")
    life = Lifecycle(timeout, Context, partial(_set_up, runner), StateChanged)
    root = life.root
    root.scope = scope = Scope(life, root)
    scope.context = kernel = Kernel(life, scope)
    Plugin(life, root)
    trio.lowlevel.spawn_system_task(life.drive, name="snaffle kernel", context=root.variables)
    async with using_runtimes():
        try:
            with life.host_scope:
                yield kernel
        except BaseException as error:
            if scope.error is None:
                scope.error = error if isinstance(error, Exception) else Unloaded("The host was interrupted.")
            raise
        finally:
            root.request = REMOVE
            life.advance(root)
            with trio.CancelScope(shield=True):
                while root.state is not REMOVED:
                    await root.wait()
                await trio.lowlevel.checkpoint()  # The driver sees the root gone, and ends.
            if life.host_error is not None:  # Whatever the block raised came of being interrupted.
                raise life.host_error


@trio.lowlevel.disable_ki_protection  # Ctrl-C must reach a setup that spins.
def _set_up(runner: Callable[[Setup], object], life: Lifecycle, scope: Scope) -> object:
    node, manifest, ctx = scope.node, scope.node.manifest, scope.context
    arguments: dict[str, object] = {}
    for name in manifest.contexts:
        arguments[name] = ctx
    for name in manifest.nurseries:
        arguments[name] = life.nursery_of(scope).hand_out()
    if manifest.config_type is not None:
        arguments["config"] = node.config
    for index, provision in enumerate(scope.uses):
        arguments[manifest.needs[index].parameter] = view_for(ctx, provision.value) if provision else None
    return runner(Setup(ctx, node.target, manifest, arguments))
