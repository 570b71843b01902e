"""Finds the code that a row names, and checks it with its config. No `apply` runs."""

import importlib
import logging
import os
import re
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import msgspec

from snaffle.kernel import (
    FieldError,
    Key,
    PluginError,
    Target,
    convert,
    key_name,
    manifest_of,
    structure_config,
    suggest,
)
from snaffle.kernel.tree.files import Files, Stamp, stamp
from snaffle.kernel.tree.programs import Process, Program
from snaffle.kernel.tree.rows import Origin, Row
from snaffle.kernel.tree.sources import Sources
from snaffle.kernel.tree.variables import expand

ENTRY_POINTS = "snaffle.plugins"
_FOREIGN_KEY = re.compile(r'this plugin takes no config.*|unknown key "[^"]*"\.( Expected .*)?')
"""A key that is like none of the plugin's. One with a "Did you mean" may be a typo, and stays an error."""
_SKIPPED = (
    '%s: %s has no key "%s", so that is skipped. If it is for another plugin, add "for: PATH" to its entry.'
)


class Found(msgspec.Struct, frozen=True):
    """The code that a row's name led to."""

    name: tuple[str, Path | str]
    """The name, with its variables read, and where it was written."""
    module: ModuleType
    target: Target
    file: Path | None
    """As it was named. None for an installed module."""
    stamp: Stamp

    def is_current(self, files: Files) -> bool:
        """Say whether the name would lead to the same code now."""
        loaded = sys.modules.get(self.module.__name__) is self.module
        return loaded and (self.file is None or files.latest(self.file) == self.stamp)


class PreparedRow(msgspec.Struct, frozen=True, eq=False):
    """A row that is ready to mount."""

    row: Row
    module: ModuleType | None
    target: Target
    fingerprint: object
    config: object
    found: Found | None = None
    isolate: frozenset[Key] = frozenset()
    program: Program | None = None
    """What `target` runs in a process of its own, if the row has `process`."""

    def __repr__(self) -> str:  # Its config may hold a secret.
        return f"<PreparedRow {self.row.id}>"

    def same_as(self, other: "PreparedRow") -> bool:
        """Say whether there is no need to replace one with the other."""
        return self is other or (
            (self.module, self.target, self.fingerprint, self.isolate)
            == (other.module, other.target, other.fingerprint, other.isolate)
        )


def prepare(row: Row, sources: Sources, files: Files, known: PreparedRow | None) -> PreparedRow:
    """Import and check a row. `known` is what it came to last time, which saves checking it again."""
    if not row.name:
        return PreparedRow(row, None, _group, None, None)
    if known and known.row is row and known.found and known.found.is_current(files):
        return known
    found = _find(row, sources, files, known.found if known else None)
    module, target = found.module, found.target
    raw = expand(dict(row.config), row.origin.at("config"))
    fingerprint = _fingerprint(raw)
    if known and (known.module, known.target, known.fingerprint) == (module, target, fingerprint):
        return PreparedRow(row, module, target, fingerprint, known.config, found)
    try:
        config = structure_config(row.id, manifest_of(target).config_type, raw or None)
    except FieldError as error:
        place, named = row.origin.at("config", *error.keys), row.origin.at("name")
        if place in row.unsure and len(error.keys) == 1 and _FOREIGN_KEY.fullmatch(error.problem):
            if not known:
                logging.getLogger("snaffle").warning(_SKIPPED, place, row.name, *error.keys)
            rest = {key: value for key, value in row.config.items() if key not in error.keys}
            return prepare(attrs.evolve(row, config=rest), sources, files, known)
        shared_id = (
            f" This row is {row.name} ({named}). If the config is meant for another plugin with the id"
            f' "{row.id}", add "for: PATH" to its entry, with that plugin\'s path.'
        )
        in_two_files = place.folder and named.folder and place.source != named.source
        raise place.error(f"{error}{shared_id if in_two_files else ''}") from None
    except PluginError as error:
        raise PluginError(f"{row.origin.at('name')}: {error}") from None
    except Exception as error:
        raise note_row(row, error) from error.__cause__
    return PreparedRow(row, module, target, fingerprint, config, found)


def prepare_process(
    row: Row,
    stand_in: Callable[[Program], Target] | None,
    files: Files,
    known: PreparedRow | None,
    held: Container[Path],
) -> PreparedRow:
    """Check what can be checked of a row with `process`. Its process will import it and check its config."""
    origin = row.origin.at("process")
    if stand_in is None:
        raise origin.error("this tree cannot start processes. Give it a stand_in, as docs/runtimes.md shows.")
    try:
        process = Process() if row.process is True else convert(expand(row.process, origin), Process)
    except FieldError as error:
        raise origin.at(*error.keys).error(str(FieldError(error.problem, error.keys, "process"))) from None
    place, attribute = _locate(row, files)
    source = place.resolve() if isinstance(place, Path) else place
    config = expand(dict(row.config), row.origin.at("config"))
    fingerprint = source, attribute, process, _fingerprint(config)
    if known and known.program and known.fingerprint == fingerprint and known.program.is_current(held):
        return msgspec.structs.replace(known, row=row, isolate=frozenset())
    program = Program(source, attribute, config or None, process, origin=row.origin, files=files)
    return PreparedRow(row, None, stand_in(program), fingerprint, None, program=program)


def with_isolation(specs: dict[str, PreparedRow]) -> list[PreparedRow]:
    """Give each row that has `isolate` the keys that it names. `specs` has all enabled rows, by id."""
    members: dict[str, list[PreparedRow]] = {id: [] for id, spec in specs.items() if spec.row.isolate}
    for spec in specs.values() if members else ():
        place: str | None = spec.row.id
        while place:
            members.get(place, []).append(spec)
            place = specs[place].row.group
    for id, inside in members.items():
        specs[id] = msgspec.structs.replace(specs[id], isolate=_isolated_keys(specs[id].row, inside))
    return list(specs.values())


def _isolated_keys(row: Row, members: Iterable[PreparedRow]) -> frozenset[Key]:
    """Find the services that `row.isolate` names, among the types that its members need or import."""
    types: dict[str, set[Key]] = {}
    for spec in members:
        needs = [need.key for need in manifest_of(spec.target).needs]
        classes: list[Key] = [
            value for value in vars(spec.module or _group).values() if isinstance(value, type)
        ]
        for key in [*needs, *classes]:
            types.setdefault(key_name(key), set()).add(key)
    for index, name in enumerate(row.isolate):
        if types and name not in types:
            problem = f'no enabled plugin in "{row.id}" needs or imports a service called "{name}".'
            raise row.origin.at("isolate", index).error(problem + suggest(name, types))
    return frozenset(key for name in row.isolate for key in types.get(name, ()))


def note_row(row: Row, error: BaseException) -> BaseException:
    """Return a plugin's own exception, with a note that says which row it came from."""
    note = f'In the row "{row.id}" ({row.origin.at("name")}).'
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
    return error


def _group() -> None:
    """A group is a plugin that does nothing. The tree mounts its rows as its children."""


def _find(row: Row, sources: Sources, files: Files, known: Found | None) -> Found:
    origin = row.origin.at("name")
    name = expand(row.name, origin) if "$" in row.name else row.name
    if known and known.name == (name, origin.source) and known.is_current(files):
        return known
    place, attribute = _locate(row, files)
    file = place.absolute() if isinstance(place, Path) else None
    file_stamp = stamp(file) if file else None
    try:
        module, target = load(file.resolve() if file else place, attribute, row.name, origin, sources)
    except Exception as error:
        raise (error if str(error).startswith(f"{origin}: ") else note_row(row, error)) from error.__cause__
    return Found((name, origin.source), module, target, file, file_stamp)


def _locate(row: Row, files: Files) -> tuple[Path | str, str]:
    """Split a row's name into a file or a module, and the function in that."""
    origin = row.origin.at("name")
    name = expand(row.name, origin)
    split = re.fullmatch(r"(.+):([\w.]+)", name)
    place, attribute = split.groups() if split else (str(name), "")
    if not ("/" in place or os.sep in place or place.endswith(".py") or place in (".", "..")):
        return place, attribute
    given = (origin.folder or Path()) / os.path.expanduser(place)
    given = given / "__init__.py" if given.is_dir() else given
    files.note(given)  # Unresolved, so that pointing a link elsewhere is a change.
    if not given.is_file() or given.suffix != ".py":
        nearby = sorted(path.name for path in given.parent.glob("*.py"))
        looked = "" if getattr(name, "template", None) else f" (looked for {given})"
        problem = f'"{row.name}" is not a .py file or a package folder{looked}.'
        raise origin.error(problem + suggest(given.name, nearby))
    return given, attribute


def load(
    place: Path | str, attribute: str, name: str, origin: Origin, sources: Sources
) -> tuple[ModuleType, Target]:
    """Import a resolved file, a module or an entry point. Errors call it `name`, as written at `origin`."""
    if isinstance(place, str) and "." not in place and (entry := _entry_points().get(place)):
        place, attribute = entry.module, attribute or entry.attr
    try:
        if isinstance(place, str) and not all(place.split(".")):
            raise ModuleNotFoundError(name=place)
        module = importlib.import_module(place) if isinstance(place, str) else sources.load(place)
    except SystemExit:
        advice = 'Put the script\'s part under: if __name__ == "__main__".'
        raise PluginError(
            f'{origin}: "{name}" tried to end the process when it was imported. {advice}'
        ) from None
    except ModuleNotFoundError as error:
        if isinstance(place, str) and f"{place}.".startswith(f"{error.name}."):
            problem = f'"{name}" is neither an installed module nor an entry point.'
            raise origin.error(problem + _advice(place, origin.folder or Path())) from None
        raise
    target: Any = module
    for part in attribute.split(".") if attribute else ():
        if not hasattr(target, part):
            public = [key for key in dir(target) if not key.startswith("_")]
            raise origin.error(f'"{name}": there is no "{part}" in it.{suggest(part, public)}')
        target = getattr(target, part)
    if not (callable(target) or isinstance(target, ModuleType)):
        raise origin.error(f'"{name}" is a {type(target).__name__}, and a plugin is a module or a function.')
    return module, target


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}


def _advice(name: str, folder: Path) -> str:
    import pkgutil

    for path in (f"{name}.py", name):
        if (folder / path).exists():
            return f' For the one beside the patch, write "./{path}".'
    parent = name.rpartition(".")[0]
    if search := getattr(sys.modules.get(parent), "__path__", None):
        return suggest(name, [found.name for found in pkgutil.iter_modules(search, f"{parent}.")])
    return suggest(name, _entry_points()) + ' A path starts with "./".'


def _fingerprint(raw: object) -> object:
    """Tell apart what `==` does not: 1 from true, the order of keys, and one relative path in two folders."""
    if isinstance(raw, Mapping):
        return dict, [(key, _fingerprint(value)) for key, value in raw.items()]
    if isinstance(raw, list):
        return [_fingerprint(item) for item in raw]
    return type(raw), repr(raw) if isinstance(raw, float) else raw, getattr(raw, "folder", None)
