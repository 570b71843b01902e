"""Keeps a kernel's plugins equal to what the profile and the patch files say."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import trio

from snaffle.kernel import ConfigError, Kernel, NotReady, Plugin, Target, suggest
from snaffle.kernel.tree.change import Change, Mount, wait_ready
from snaffle.kernel.tree.events import Changed, ChangeFailed
from snaffle.kernel.tree.files import Files, Stamp, stamp
from snaffle.kernel.tree.layers import Contents, Layers
from snaffle.kernel.tree.merge import enabled
from snaffle.kernel.tree.programs import Program
from snaffle.kernel.tree.rows import Row
from snaffle.kernel.tree.sources import Sources
from snaffle.kernel.tree.targets import PreparedRow, note_row, prepare, prepare_process, with_isolation

if TYPE_CHECKING:  # It imports the YAML library, which a tree with no patch file does without.
    from snaffle.kernel.tree.editing import Edit


class Tree:
    """Loads the plugins that config names, and changes them all or not at all when the config changes.

        async with open_kernel() as kernel:
            tree = Tree(kernel, patches=["app.yml"])
            await tree.apply()

    The rows start as `profile`. Then come `home_patch`, which need not exist and is where `edit` saves, the
    `patches` files, and `overrides`, which is a patch as Python data. A setup that takes longer than
    `setup_timeout` seconds fails its change. `stand_in` makes the plugin that runs a row with `process`.
    """

    def __init__(
        self,
        kernel: Kernel,
        profile: Iterable[Row] = (),
        patches: Iterable[Path | str] = (),
        overrides: Iterable[Mapping[str, Any]] = (),
        home_patch: Path | None = None,
        *,
        setup_timeout: float = 60.0,
        stand_in: Callable[[Program], Target] | None = None,
    ) -> None:
        self.home_patch = home_patch.absolute() if home_patch else None
        self.rows: tuple[Row, ...] = ()
        """What is in force, disabled rows too. Each group is followed by the rows in it."""
        self.proposed: tuple[Row, ...] = ()
        """The rows of the latest change or `check`, whether it is under way, was applied or failed."""
        self.failure: ChangeFailed | None = None
        """Set while the files say something other than what is in force."""
        self._kernel, self._timeout, self._stand_in = kernel, setup_timeout, stand_in
        self._files = Files()
        self._layers = Layers(profile, self.home_patch, patches, overrides, self._files)
        self._sources = Sources(self._files)
        self._mounts: dict[str, Mount] = {}
        self._earlier: list[Plugin] | None = None
        """The host's plugins that were there before the rows. None until the first `apply` succeeds."""
        self._replacing: trio.Event | None = None
        """Set when the change that is under way ends, if that change has withdrawn anything."""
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

    def source_of(self, id: str) -> Path | None:
        """Return the file that an enabled row's plugin is in, if that is known."""
        spec = self._mounts[id].spec
        if spec.program:
            return next(iter(spec.program.texts), None)
        file = getattr(inspect.getmodule(spec.target), "__file__", None)
        return Path(file) if file else None

    def edited(self) -> dict[Path, Stamp]:
        """Return the files that have changed since the last `apply`, each with a stamp of its state now."""
        return self._files.changed()

    def read(self) -> tuple[Row, ...]:
        """Return the rows that the files give now. Nothing is imported."""
        return self._layers.rows(self._layers.contents())

    def check(self) -> None:
        """Raise what `apply` would raise before it changed anything. Plugins are imported, but not run."""
        self._files.changed()
        self._prepare(self.read())

    async def apply(self, *, held: Collection[Path] = ()) -> None:
        """Read the files again, and apply the difference, or raise and leave things as they were.

        Files in `held`, named as `edited` names them, are taken to say what is in force.
        """
        await self._submit(partial(self._apply, held=held))

    async def ready(self) -> None:
        """Raise `NotReady` if a row waits for a service that cannot come, or the error of one that failed."""
        with self._naming_swaps(self.rows):
            await wait_ready(list(self._mounts.values()))

    async def settled(self) -> None:
        """Wait for the changes that are under way."""
        if self._lock.locked():
            async with self._lock:
                pass

    async def wait_for_replacements(self) -> None:
        """Like `settled`, but only while a change has withdrawn a listener, service or other registration.

        A change that only adds rows is not waited for, however slow their setups are.
        """
        while self._replacing is not None:
            await self._replacing.wait()

    async def reload(self, id: str) -> None:
        """Like `apply`, but also restart this row. A plugin that is a file is imported again."""
        await self._submit(partial(self._reload, id))

    async def edit(
        self,
        id: str,
        *,
        disabled: bool | None = None,
        config: Mapping[str, Any] | None = None,
        unset: Iterable[Sequence[Hashable]] = (),
        name: str | None = None,
    ) -> None:
        """Change a row, and save that in the home patch once it has been applied.

        `config` merges as in a patch. `unset` has the ways to config keys to take out of the home patch,
        such as `[("headers", "x-team")]`. With the `name` of a plugin, a missing row is inserted.
        A file whose last save failed does not hold the change back.
        """
        from snaffle.kernel.tree.editing import Edit

        edit = Edit(id, disabled, config or {}, [tuple(keys) for keys in unset], name)
        await self._submit(partial(self._edit, edit))

    async def _submit(self, change: Callable[[], Any]) -> None:
        """Run a change in a task of the kernel's: the caller may be one of the plugins that it restarts."""

        async def in_turn() -> None:
            async with self._lock:
                try:
                    await change()
                finally:
                    if self._replacing is not None:
                        self._replacing.set()
                        self._replacing = None

        await self._kernel.submit("config change", in_turn).result()

    async def _apply(self, held: Collection[Path]) -> None:
        with self._following_files():
            await self._change(self._layers.contents(held), held=held)

    async def _reload(self, id: str) -> None:
        async def restart(held: Collection[Path]) -> None:
            await self._change(self._layers.contents(held), id, held=held)

        if id not in self._mounts:
            raise ConfigError(f'No enabled row has the id "{id}".{suggest(id, self._mounts)}')
        with self._following_files():
            await self._despite_failure(restart, but=self.source_of(id))

    @contextmanager
    def _following_files(self) -> Iterator[None]:
        self._files.update(self._files.changed())  # One attempt for each edit, however early it fails.
        try:
            yield
        except Exception as error:
            self.failure = ChangeFailed(error)
            self._kernel.emit(self.failure)
            raise

    @contextmanager
    def _naming_swaps(self, rows: Sequence[Row]) -> Iterator[None]:
        """A service that is missing has most likely gone with a plugin that a patch took out."""
        try:
            yield
        except NotReady as error:
            for news in self._layers.taken_out(rows):
                error.add_note(f"{news} If that provided the service, another plugin must now.")
            raise

    async def _despite_failure(
        self, change: Callable[[Collection[Path]], Awaitable[None]], but: Path | None = None
    ) -> None:
        """Try a change with the files as saved, since it may mend a failure, and else as in force."""
        try:
            return await change(())
        except Exception:
            if not self.failure:
                raise
        await change(self._files.keys() - {but})

    async def _edit(self, edit: "Edit") -> None:
        from snaffle.kernel.tree.editing import replace_file

        layers, home = self._layers, self.home_patch
        if home is None:
            raise ConfigError("This tree has no home patch to save changes in.")
        self._files.changed()

        async def make(held: Collection[Path]) -> None:
            contents, before = layers.contents(held), layers.read(home)
            after = edit.rewrite(home, before, layers.rows(contents | {home: before}))
            current = layers.rows(contents)
            contents[home] = edit.rewrite(home, contents[home], current) if held else after
            edit.check_effect(current, layers.rows(contents))

            def save() -> None:
                replace_file(home, before, after)
                self._files[home] = stamp(home)

            await self._change(contents, save=save, held=held)

        try:
            await self._despite_failure(make)
        except Exception as error:
            self._kernel.emit(ChangeFailed(error))
            raise

    async def _change(
        self,
        contents: Contents,
        restart: str | None = None,
        save: Callable[[], None] | None = None,
        held: Collection[Path] = (),
    ) -> None:
        rows, old, booting = self._layers.rows(contents), self._mounts, self._earlier is None
        earlier = self._kernel.plugins() if self._earlier is None else self._earlier
        forced = [module] if restart in old and (module := old[restart].spec.module) else []
        with self._kernel.hold(only_lost=not booting):
            change = None
            try:
                with self._sources.refreshed(forced, held):
                    await self._check_programs(specs := self._prepare(rows, held), restart)
                    change = Change(self._kernel, old, specs, earlier, restart, self._timeout)
                    if change.withdraws_anything():
                        self._replacing = trio.Event()
                    try:
                        await change.make()
                        with self._naming_swaps(rows):
                            await change.verify(may_wait=booting)
                        if save:
                            save()
                    except Exception:
                        await change.stop_new()
                        raise
            except Exception:
                if change:
                    await change.restore_old()
                raise
            self.rows, self._mounts, self._earlier = rows, change.mounts, earlier
            self._layers.in_force = contents
            await change.commit()
        self._sources.keep_only(mount.spec.module for mount in self._mounts.values() if mount.spec.module)
        mended = self.failure and not held
        if mended:
            self.failure = None
        if not booting and ((changed := change.difference()) != Changed() or mended):
            self._kernel.emit(changed)

    def _prepare(self, rows: Sequence[Row], held: Collection[Path] = ()) -> list[PreparedRow]:
        self.proposed = tuple(rows)
        specs: dict[str, PreparedRow] = {}
        for row in enabled(rows):
            known = mount.spec if (mount := self._mounts.get(row.id)) else None
            specs[row.id] = (
                prepare_process(row, self._stand_in, self._files, known, held)
                if row.process
                else prepare(row, self._sources, self._files, known)
            )
        return with_isolation(specs)

    async def _check_programs(self, specs: Sequence[PreparedRow], restart: str | None) -> None:
        """Before any row stops, have a spare process check the code and config of each new program."""
        if not (self._stand_in and any(spec.program for spec in specs)):
            return
        kept = {
            spec.row.id for spec in specs if (was := self._mounts.get(spec.row.id)) and was.spec.same_as(spec)
        }
        if restart is None and len(kept) == len(self._mounts):  # No row is to stop.
            return
        for spec in specs:
            if spec.program and spec.row.id not in kept:
                spare = self._stand_in(attrs.evolve(spec.program, import_only=True))
                try:
                    await (await self._kernel.load(spare, name=spec.row.id)).unload()
                except Exception as error:
                    raise note_row(spec.row, error) from error.__cause__
