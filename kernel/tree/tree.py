"""Keeps a kernel's plugins equal to what the profile and the patch files say."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import trio

from snaffle.kernel.errors import ConfigError, suggest
from snaffle.kernel.events import Emit
from snaffle.kernel.kernel import Kernel
from snaffle.kernel.plugin import Plugin
from snaffle.kernel.tree.change import Change, Mount, wait_ready
from snaffle.kernel.tree.files import Files, Stamp, stamp
from snaffle.kernel.tree.merge import enabled, merge
from snaffle.kernel.tree.rows import Origin, Patch, Row
from snaffle.kernel.tree.sources import Sources
from snaffle.kernel.tree.targets import Spec, isolated, prepare


@attrs.frozen
class Changed(Emit, name="config/changed"):
    """A change after boot has been applied. These are ids of rows: none if it only undid a broken edit."""

    added: tuple[str, ...] = ()
    reloaded: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


@attrs.frozen
class ChangeFailed(Emit, name="config/failed"):
    """A change was refused or rolled back."""

    error: Exception


class Tree:
    """`overrides` are patch operations as Python data, applied last. `home_patch` need not exist."""

    def __init__(
        self,
        kernel: Kernel,
        profile: Iterable[Row],
        patches: Iterable[Path | str] = (),
        overrides: Iterable[Mapping[str, Any]] = (),
        home_patch: Path | None = None,
        *,
        setup_timeout: float = 60.0,
    ) -> None:
        self.home_patch = home_patch.absolute() if home_patch else None
        self.rows: tuple[Row, ...] = ()
        """What is in force, disabled rows too. Each group is followed by the rows in it."""
        self.failure: ChangeFailed | None = None
        """Set while the files say something other than what is in force."""
        self._kernel, self._profile, self._timeout = kernel, tuple(profile), setup_timeout
        self._patches = [Path(path).expanduser().absolute() for path in patches]
        self._overrides = Patch(list(overrides), Origin("options"))
        self._parsed: dict[Path, tuple[bytes, Patch]] = {}
        self._files = Files()
        self._sources = Sources(self._files)
        self._mounts: dict[str, Mount] = {}
        self._earlier: list[Plugin] | None = None
        """The host's plugins that were there before the rows. None until the first `apply` succeeds."""
        self._lock = trio.StrictFIFOLock()
        kernel.defer(self._sources.close)

    @property
    def plugins(self) -> dict[str, Plugin]:
        """The plugin of each enabled row, by id. A row that changes gets a new one."""
        return {id: mount.plugin for id, mount in self._mounts.items()}

    def user_rows(self) -> list[Row]:
        """Return the enabled rows that a patch file inserted or renamed."""
        return [row for row in enabled(self.rows) if row.name and row.origin.at("name").folder]

    def files(self) -> frozenset[Path]:
        """Return the patches and plugin sources, as named. Some may not exist, but would be loaded if so."""
        modules = [self._mounts[row.id].spec.module for row in self.user_rows()]
        installed = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        return frozenset([*self._files, *installed])

    def edited(self) -> dict[Path, Stamp]:
        """Return the files that have changed since the last `apply`, each with a stamp of its state now."""
        return self._files.changed()

    def read(self) -> tuple[Row, ...]:
        """Return the rows that the files give now. Nothing is imported."""
        return self._merge(self._read_home())

    def check(self) -> None:
        """Raise what `apply` would raise before it changed anything. Plugins are imported, but not run."""
        self._prepare(self.read())

    async def apply(self) -> None:
        """Read the files again, and apply the difference, or raise and leave things as they were."""
        await self._submit(self._apply)

    async def ready(self) -> None:
        """Raise `NotReady` if a row waits for a service that cannot come, or the error of one that failed."""
        await wait_ready(list(self._mounts.values()))

    async def settled(self) -> None:
        """Wait for the changes that are under way."""
        if self._lock.locked():
            async with self._lock:
                pass

    async def reload(self, id: str) -> None:
        """Like `apply`, but also restart this row. A plugin that is a file is imported again."""
        await self._submit(partial(self._apply, restart=id))

    async def edit(
        self,
        id: str,
        *,
        disabled: bool | None = None,
        config: Mapping[str, Any] | None = None,
        unset: Iterable[Sequence[Hashable]] = (),
    ) -> None:
        """Change a row, and save that in the home patch once it has been applied.

        `config` merges as in a patch. `unset` has the ways to config keys to take out of the home patch,
        such as `[("headers", "x-team")]`.
        """
        await self._submit(partial(self._edit, id, disabled, config or {}, [tuple(keys) for keys in unset]))

    async def _submit(self, change: Callable[[], Any]) -> None:
        """Run a change in a task of the kernel's: the caller may be one of the plugins that it restarts."""

        async def in_turn() -> None:
            async with self._lock:
                await change()

        await self._kernel.submit("config change", in_turn).result()

    async def _apply(self, restart: str | None = None) -> None:
        if restart is not None and restart not in self._mounts:
            raise ConfigError(f'No enabled row has the id "{restart}".{suggest(restart, self._mounts)}')
        self._files.update(self._files.changed())  # One attempt for each edit, however early it fails.
        try:
            await self._change(self.read(), restart)
        except Exception as error:
            self.failure = ChangeFailed(error)
            self._kernel.emit(self.failure)
            raise

    async def _edit(self, id: str, disabled: bool | None, config: Mapping[str, Any], unset: Any) -> None:
        from snaffle.kernel.tree.editing import Edit

        if self.home_patch is None:
            raise ConfigError("This tree has no home patch to save changes in.")
        edit, before = Edit(id, disabled, config, unset), self._read_home()
        try:
            current = self._merge(before)
            after = edit.rewrite(self.home_patch, before, current)
            rows = self._merge(after)
            edit.check_effect(current, rows)
            await self._change(rows, save=partial(self._save_home, before, after))
        except Exception as error:
            self._kernel.emit(ChangeFailed(error))
            raise

    async def _change(
        self, rows: tuple[Row, ...], restart: str | None = None, save: Callable[[], None] | None = None
    ) -> None:
        old, booting = self._mounts, self._earlier is None
        earlier = self._kernel.plugins() if self._earlier is None else self._earlier
        forced = [module] if restart in old and (module := old[restart].spec.module) else []
        with self._kernel.hold():
            change = None
            try:
                with self._sources.refreshed(forced):
                    change = Change(self._kernel, old, self._prepare(rows), self._timeout)
                    try:
                        await change.make(restart)
                        self._reorder(earlier, change.mounts)
                        await change.verify(may_wait=booting)
                        if save:
                            save()
                    except Exception:
                        await change.stop_new()
                        raise
            except Exception:
                if change:
                    await change.restore_old()
                    self._reorder(earlier, old)
                raise
            self.rows, self._mounts, self._earlier = rows, change.mounts, earlier
            await change.commit()
        self._sources.keep_only(mount.spec.module for mount in self._mounts.values() if mount.spec.module)
        failure, self.failure = self.failure, None
        if not booting and ((changed := _difference(old, self._mounts)) != Changed() or failure):
            self._kernel.emit(changed)

    def _prepare(self, rows: Sequence[Row]) -> list[Spec]:
        specs: dict[str, Spec] = {}
        members: dict[str | None, list[Spec]] = {}
        for row in enabled(rows):
            known = self._mounts.get(row.id)
            specs[row.id] = spec = prepare(row, self._sources, self._files, known.spec if known else None)
            place: str | None = row.id
            while place:
                members.setdefault(place, []).append(spec)
                place = specs[place].row.group
        return [
            attrs.evolve(spec, isolate=isolated(spec.row, members[id])) if spec.row.isolate else spec
            for id, spec in specs.items()
        ]

    def _reorder(self, earlier: list[Plugin], mounts: Mapping[str, Mount]) -> None:
        """Give listeners the order of a fresh boot, in which the host's later plugins follow the rows."""
        siblings: dict[Plugin | None, list[Plugin]] = {}
        rows = [mount.plugin for mount in mounts.values()]
        for plugin in dict.fromkeys([*earlier, *rows, *self._kernel.plugins()]):
            siblings.setdefault(plugin.parent, []).append(plugin)
        for parent in {plugin.parent for plugin in rows}:
            self._kernel.reorder(siblings[parent])

    def _merge(self, home: bytes) -> tuple[Row, ...]:
        contents = [(self.home_patch, home)] if self.home_patch else []
        contents += [(path, self._read(path)) for path in self._patches]
        patches = [self._parse(path, content) for path, content in contents if content]
        return merge(self._profile, [*patches, self._overrides])

    def _parse(self, path: Path, content: bytes) -> Patch:
        from snaffle.kernel.tree.reading import parse

        if path not in self._parsed or self._parsed[path][0] != content:
            self._parsed[path] = content, parse(path, content)
        return self._parsed[path][1]

    def _read_home(self) -> bytes:
        return self._read(self.home_patch, missing_ok=True) if self.home_patch else b""

    def _read(self, path: Path, *, missing_ok: bool = False) -> bytes:
        self._files.note(path)
        try:
            with path.open("rb") as file:
                return file.read(1 << 20)  # Past the limit, so that an endless file is refused too.
        except FileNotFoundError:
            if missing_ok:
                return b""
            nearby = sorted(other.name for other in path.parent.glob("*.y*ml"))
            raise ConfigError(f"{path}: there is no such patch file.{suggest(path.name, nearby)}") from None
        except OSError as error:
            raise ConfigError(f"{path}: cannot read this patch file: {error.strerror}.") from None

    def _save_home(self, before: bytes, after: bytes) -> None:
        from snaffle.kernel.tree.editing import replace_file

        assert self.home_patch
        replace_file(self.home_patch, before, after)
        self._files[self.home_patch] = stamp(self.home_patch)


def _difference(old: Mapping[str, Mount], new: Mapping[str, Mount]) -> Changed:
    return Changed(
        added=tuple(id for id in new if id not in old),
        reloaded=tuple(id for id in new if id in old and new[id].plugin is not old[id].plugin),
        removed=tuple(id for id in old if id not in new),
    )
