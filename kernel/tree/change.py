"""Takes the mounted plugins from one set of rows to another, and back if that fails."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
import trio

from snaffle.kernel import Kernel, NotReady, Plugin, State, Stuck
from snaffle.kernel.tree.events import Changed
from snaffle.kernel.tree.targets import PreparedRow, note_row


class Mount(msgspec.Struct, frozen=True):
    """A row that is running: what it was made from, and its plugin."""

    spec: PreparedRow
    plugin: Plugin


class Change:
    """A changed row gets a new `Plugin`, and the old one is kept aside until the change is sure.

    The old one remembers which gates it kept. So if it is put back and its setup now fails, they stay shut.
    """

    def __init__(
        self,
        kernel: Kernel,
        old: Mapping[str, Mount],
        specs: Sequence[PreparedRow],
        earlier: Sequence[Plugin],
        restart: str | None,
        timeout: float,
    ) -> None:
        self._kernel, self._old, self._specs, self._timeout = kernel, old, specs, timeout
        self._earlier = earlier
        """The host's plugins that were there before any row."""
        self._were_active = {mount.plugin for mount in old.values() if mount.plugin.active}
        self._had_failed = {plugin for plugin in kernel.inactive() if plugin.error}
        self._started: list[Plugin] = []
        self._kept: dict[str | None, Plugin] = {}
        for spec in specs:
            row, mount = spec.row, old.get(spec.row.id)
            in_place = (
                mount and mount.spec.row.group == row.group and (not row.group or row.group in self._kept)
            )
            if mount and in_place and row.id != restart and mount.spec.same_as(spec):
                self._kept[row.id] = mount.plugin
        self._outgoing = [mount for id, mount in old.items() if id not in self._kept]
        self.mounts: dict[str, Mount] = {}
        """The rows after the change, by id."""

    def withdraws_anything(self) -> bool:
        """Say whether a plugin that this change will stop has registered something that others may use."""
        going = [each for mount in self._outgoing for each in (mount.plugin, *mount.plugin.descendants())]
        return any(kind not in ("running", "cleanup") for plugin in going for kind, _ in plugin.holdings())

    async def make(self) -> None:
        """Stop the rows that differ, then start their successors, so that two never provide one service."""
        # An old group stays until the end, empty, as the place to put its rows back in.
        await self._stop(mount.plugin for mount in self._outgoing if mount.spec.row.name)
        with self._kernel.hold():  # Until a new row is mounted, the kernel cannot know that it is a policy.
            for spec in self._specs:
                plugin = self._kept.get(spec.row.id) or await self._start(spec)
                self.mounts[spec.row.id] = Mount(spec, plugin)
        self._reorder(self.mounts)

    async def verify(self, *, may_wait: bool) -> None:
        """Raise unless each new row, and each that was active, is active. At boot they may still wait."""
        with trio.move_on_after(self._timeout):
            await self._kernel.settle()
        concerned, troubled = {*self._started, *self._were_active}, _with_ancestors(self._kernel.inactive())
        mounts = [
            mount
            for mount in self.mounts.values()
            if (mount.plugin in troubled or not mount.plugin.active) and mount.plugin in concerned
        ]
        for mount in reversed(mounts):  # A row comes before the group that it is in.
            row = mount.spec.row
            for plugin in [mount.plugin, *mount.plugin.descendants()] if row.name else ():
                if plugin.error and plugin not in self._had_failed:
                    raise note_row(row, plugin.error)
                if plugin.state is State.STARTING:
                    slow = f"the setup of {plugin.name} did not end within {self._timeout:g} s."
                    raise Stuck(f"{row.origin.at('name')}: {slow} Give work that goes on to ctx.spawn().")
        if not may_wait:
            with trio.move_on_after(self._timeout):  # Some other plugin's setup may never end.
                return await wait_ready(mounts)
            if late := next((mount for mount in mounts if not mount.plugin.active), None):
                raise NotReady(f"{late.spec.row.origin.at('name')}: {late.plugin.explain()}")

    async def commit(self) -> None:
        """Remove what was kept for a rollback."""
        await self._stop(mount.plugin for mount in self._outgoing)

    async def stop_new(self) -> None:
        """Unload the rows that this change started, as the first half of a rollback."""
        await self._stop(self._started)

    async def restore_old(self) -> None:
        """Bring back the old rows, and the dependents that failed on the new ones."""
        outgoing = {mount.plugin for mount in self._outgoing if mount.spec.row.name}
        for plugin in (mount.plugin for mount in self._old.values()):
            if (plugin in outgoing and not plugin.active) or (plugin.error and plugin in self._were_active):
                # The kernel reports a failure here, and the change's own error is the one to raise.
                with suppress(Exception), trio.move_on_after(self._timeout):
                    await plugin.reload()
        with trio.move_on_after(self._timeout):
            await self._kernel.settle()
        self._reorder(self._old)

    def difference(self) -> Changed:
        """Say which rows the change has added, reloaded and removed."""
        fresh = [id for id in self.mounts if id not in self._kept]
        return Changed(
            added=tuple(id for id in fresh if id not in self._old),
            reloaded=tuple(id for id in fresh if id in self._old),
            removed=tuple(id for id in self._old if id not in self.mounts),
        )

    def _reorder(self, mounts: Mapping[str, Mount]) -> None:
        """Give listeners the order of a fresh boot, in which the host's later plugins follow the rows."""
        groups: dict[str | None, list[Plugin]] = {}
        for mount in mounts.values():
            groups.setdefault(mount.spec.row.group, []).append(mount.plugin)
        for rows in groups.values():
            parent = rows[0].parent or self._kernel.root
            first = [plugin for plugin in self._earlier if plugin.parent is parent]
            self._kernel.reorder(list(dict.fromkeys([*first, *rows, *parent.children])))

    async def _start(self, spec: PreparedRow) -> Plugin:
        parent = self.mounts[spec.row.group].plugin.ctx if spec.row.group else self._kernel
        if parent is None:
            raise NotReady(f'The group "{spec.row.group}" has been unloaded. Reload it.')
        plugin = parent.plugin(spec.target, spec.config, name=spec.row.id, isolate=spec.isolate)
        self._started.append(plugin)
        if not spec.row.name:
            await plugin.ready()
        return plugin

    async def _stop(self, plugins: Iterable[Plugin]) -> None:
        going = [plugin for plugin in plugins if plugin.state is not State.REMOVED]
        for plugin in going:  # All at once, so that none restarts for the loss of another.
            plugin.undo()
        for plugin in going:
            with suppress(Stuck):  # The kernel has reported it, and the plugin is gone all the same.
                await plugin.unload()


def _with_ancestors(plugins: list[Plugin]) -> set[Plugin]:
    found = set(plugins)
    for plugin in plugins:
        if (parent := plugin.parent) and parent not in found:
            found.add(parent)
            plugins.append(parent)
    return found


async def wait_ready(mounts: Iterable[Mount]) -> None:
    """Wait until each row is active, or raise an error that names the first which cannot be."""
    await trio.lowlevel.checkpoint()
    for mount in mounts:
        try:
            if not mount.plugin.active:
                await mount.plugin.ready()
            # What a plugin in a process needs is known only once that has started, so a child waits for it.
            for child in mount.plugin.children if mount.spec.program else ():
                await child.ready()
        except Exception as error:
            if error is mount.plugin.error:
                raise note_row(mount.spec.row, error) from error.__cause__
            raise NotReady(f"{mount.spec.row.origin.at('name')}: {error}") from None
