"""The layers that a tree's rows are made of: a profile, patch files, and a patch as Python data."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from snaffle.kernel import ConfigError, suggest
from snaffle.kernel.tree.files import Files
from snaffle.kernel.tree.merge import enabled, merge
from snaffle.kernel.tree.rows import Origin, Patch, Row

Contents = dict[Path, bytes]
"""What each patch file says, in the order of the layers."""


class Layers:
    """Reads the patch files and merges them, doing neither again for what has not changed."""

    def __init__(
        self,
        profile: Iterable[Row],
        home: Path | None,
        patches: Iterable[Path | str],
        overrides: Iterable[Mapping[str, Any]],
        files: Files,
    ) -> None:
        self._profile, self._home, self._files = tuple(profile), home, files
        self._patches = [Path(os.path.expanduser(path)).absolute() for path in patches]
        self._overrides = Patch(list(overrides), Origin("options"))
        self._parsed: dict[Path, tuple[bytes, Patch]] = {}
        self._merged: tuple[object, tuple[Row, ...]] = None, ()
        """The inputs and the rows of the last merge, which saving a plugin's file need not repeat."""
        self.in_force: Contents = {}
        """What each patch said when the tree's rows last changed."""

    def contents(self, held: Collection[Path] = ()) -> Contents:
        """Read the patches, but for those `held`. One that is named twice counts once, at its last place."""
        paths = [*([self._home] if self._home else []), *self._patches]
        return {
            path: self.in_force[path] if path in held and self.in_force else self.read(path)
            for index, path in enumerate(paths, 1)
            if path not in paths[index:]
        }

    def rows(self, contents: Contents) -> tuple[Row, ...]:
        """Return the rows that all the layers give if the patches say this."""
        inputs = list(contents.items()), dict(os.environ)  # A row's `disabled` may read a variable.
        if inputs != self._merged[0]:
            patches = [self._parse(path, content) for path, content in contents.items() if content]
            self._merged = inputs, merge(self._profile, [*patches, self._overrides], self._home)
        return self._merged[1]

    def taken_out(self, rows: Iterable[Row]) -> Iterator[str]:
        """Say, of each of the profile's plugins that is not among `rows`, which line took it out."""
        now = {row.id: row for row in rows}
        for old in enabled(self._profile):
            if (row := now.get(old.spare_id or "") or now[old.id]).disabled or row.name != old.name:
                verb, key = ("disables", "disabled") if row.disabled else ("replaces", "name")
                yield f'{row.origin.at(key)} {verb} {old.name}, on the row "{row.id}".'

    def read(self, path: Path) -> bytes:
        """Return what one patch file says now, or raise `ConfigError`."""
        if path.suffix == ".py":
            raise ConfigError(
                f"{path} is a plugin, and a patch is the YAML file that loads one. Write beside it:"
                f"\n- insert:\n    - id: {path.stem}\n      name: ./{path.name}"
            )
        if path in self._parsed and path.is_fifo():  # As from `--patch <(...)`, which can be read only once.
            return self._parsed[path][0]
        self._files.note(path)
        try:
            with path.open("rb") as file:
                return file.read(1 << 20)  # Past the limit, so that an endless file is refused too.
        except FileNotFoundError:
            if path not in self._patches:  # The home patch.
                return b""
            nearby = sorted(other.name for other in path.parent.glob("*.y*ml"))
            raise ConfigError(f"{path}: there is no such patch file.{suggest(path.name, nearby)}") from None
        except OSError as error:
            raise ConfigError(f"{path}: cannot read this patch file: {error.strerror}.") from None

    def _parse(self, path: Path, content: bytes) -> Patch:
        from snaffle.kernel.tree.reading import parse

        if path not in self._parsed or self._parsed[path][0] != content:
            self._parsed[path] = content, parse(path, content)
        return self._parsed[path][1]
