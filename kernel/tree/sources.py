"""Imports plugins from files, again when they change, without touching `sys.path`.

Each folder that holds a plugin becomes a package with a private name. So two files of one name do not
clash, and plugins in one folder share the modules beside them, with the service types that those define.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from snaffle.kernel.tree.files import Files, Stamp, is_settled


class _Loaded(msgspec.Struct):
    module: ModuleType
    unit: str
    path: Path | None
    """None for a folder with no `__init__.py`."""
    source: bytes | None = None
    imports: set[str] = set()
    """The units that it has imported."""
    stamp: Stamp = None
    """A stamp under which the file is known to hold `source`."""

    def differs(self, files: Files) -> bool:
        if self.path is None or ((now := files.latest(self.path)) and now == self.stamp):
            return False
        settled = is_settled(now)
        try:
            if self.path.read_bytes() != self.source:
                return True
        except OSError:
            return True
        self.stamp = now if settled else None
        return False


class Sources(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The modules that one tree has imported from files, and the import hook that finds them.

    `read` gives a file's text. The files in `pinned` count as there, even if they cannot be seen.
    """

    def __init__(
        self, files: Files, read: Callable[[Path], bytes] = Path.read_bytes, pinned: Container[Path] = ()
    ) -> None:
        self._files, self._read, self._pinned = files, read, pinned
        self._prefix = f"_snaffle_{id(self):x}_"
        self._folders: dict[str, Path] = {}
        self._packages: dict[Path, str] = {}
        """The reverse of `_folders`."""
        self._named: dict[str, Path] = {}
        """The files that rows name, which can have names that `import` could not spell."""
        self._loaded: dict[str, _Loaded] = {}

    def load(self, path: Path) -> ModuleType:
        """Import a `.py` file, or a package by its `__init__.py`. `path` is resolved."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        place = path.parent if path.name == "__init__.py" else path.with_suffix("")
        package = self._packages.setdefault(place.parent, f"{self._prefix}{len(self._packages)}")
        self._folders[package] = place.parent
        name = f"{package}.{place.name.replace('.', '/')}"
        if self._source_of(place) != path:  # There is a package of the same name beside it.
            name += "/py"
        self._named[name] = path
        return importlib.import_module(name)

    @contextmanager
    def refreshed(self, also: Sequence[ModuleType], held: Container[Path | None]) -> Iterator[None]:
        """Forget the modules that have changed, but for `held`, and their importers. An error undoes it."""
        before = dict(self._loaded)
        stale = {
            loaded.unit
            for loaded in before.values()
            if (loaded.differs(self._files) and loaded.path not in held) or loaded.module in also
        }
        uses = self._uses()
        while more := {user for user, used in uses if used in stale} - stale:
            stale |= more
        self._keep({name: loaded for name, loaded in before.items() if loaded.unit not in stale})
        try:
            yield
        except BaseException:
            self._keep(before)
            raise

    def keep_only(self, modules: Iterable[ModuleType]) -> None:
        """Drop every module that these do not use."""
        known = [self._loaded.get(module.__name__) for module in modules]
        used, uses = {loaded.unit for loaded in known if loaded}, self._uses()
        while more := {other for user, other in uses if user in used} - used:
            used |= more
        used |= {unit.partition(".")[0] for unit in used}
        self._keep({name: loaded for name, loaded in self._loaded.items() if loaded.unit in used})

    def close(self) -> None:
        """Drop every module, and remove the import hook."""
        self._keep({})
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Find a module for `import`, if its name is one of our private ones."""
        if not fullname.startswith(self._prefix):
            return None
        package, *parts = fullname.split(".")
        place = self._folders[package].joinpath(*parts)
        if parts and (source := self._named.get(fullname) or self._source_of(place)):
            return importlib.util.spec_from_file_location(
                fullname,
                source,
                loader=self,
                submodule_search_locations=[str(source.parent)] if source.name == "__init__.py" else None,
            )
        if parts and not place.is_dir():
            self._files.note(Path(f"{place}.py"))  # Writing it is what would mend the import.
            return None
        spec = importlib.machinery.ModuleSpec(fullname, self)
        spec.submodule_search_locations = [str(place)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Run a module for `import`, and remember its source."""
        file = getattr(module, "__file__", None)
        self._loaded[module.__name__] = loaded = _Loaded(
            module, _unit(module.__name__), Path(file) if file else None
        )
        if loaded.path:
            try:
                self._files.note(loaded.path)
                loaded.source = self._read(loaded.path)
                vars(module)["__source__"] = loaded.source  # For tracebacks, as the file may change.
                vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
                # Cached bytecode goes by size and whole seconds, so it would miss a quick second save.
                exec(compile(loaded.source, loaded.path, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del self._loaded[module.__name__]
                raise

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """The `import` statement of a plugin's files. It finds siblings, and notes who imports what."""
        importer, top = (globals or {}).get("__name__", ""), name.partition(".")[0]
        package = importer.partition(".")[0]
        if package not in self._folders or (not level and _is_installed(top)):
            return builtins.__import__(name, globals, locals, fromlist, level)
        if level:
            full = importlib.util.resolve_name("." * level + name, (globals or {})["__package__"])
        else:
            full = f"{package}.{name}"
        try:
            builtins.__import__(full, fromlist=fromlist)
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith(f"{package}."):
                raise
            missing = str(error.name).removeprefix(f"{package}.")
            raise ModuleNotFoundError(f"No module named {missing!r}", name=missing) from None
        if loaded := self._loaded.get(importer):
            loaded.imports |= {_unit(full), *(_unit(f"{full}.{item}") for item in fromlist or ())}
        return sys.modules[full if fromlist else f"{package}.{top}"]

    def _source_of(self, place: Path) -> Path | None:
        paths = place / "__init__.py", Path(f"{place}.py")
        return next((path for path in paths if path in self._pinned or os.path.isfile(path)), None)

    def _uses(self) -> set[tuple[str, str]]:
        return {(loaded.unit, other) for loaded in self._loaded.values() for other in loaded.imports}

    def _keep(self, wanted: dict[str, _Loaded]) -> None:
        """Make `sys.modules`, and each package's attributes, hold these modules and no other of ours."""
        current, self._loaded = self._loaded, wanted
        for name, loaded in current.items():
            if wanted.get(name) is not loaded:
                sys.modules.pop(name, None)
                parent, _, child = name.rpartition(".")
                if parent in wanted and vars(wanted[parent].module).get(child) is loaded.module:
                    delattr(wanted[parent].module, child)
        for name, loaded in wanted.items():
            if current.get(name) is not loaded:
                sys.modules[name] = loaded.module
                parent, _, child = name.rpartition(".")
                if parent in wanted:
                    vars(wanted[parent].module).setdefault(child, loaded.module)


def _unit(name: str) -> str:
    """Name the file or package beside the plugin that a module is part of. A package reloads as a whole."""
    return ".".join(name.split(".")[:2])


def _is_installed(name: str) -> bool:
    """What is installed comes first, so a stray file beside a plugin cannot stand in for a library."""
    return name in sys.modules or importlib.util.find_spec(name) is not None
