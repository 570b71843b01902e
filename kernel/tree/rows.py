"""Rows, patches, and where each of their values was written."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import attrs
import msgspec

from snaffle.kernel import ConfigError


@attrs.frozen
class Origin:
    """Where a value was written, for messages and for relative paths. It prints as `FILE:LINE`."""

    source: Path | str
    """A patch file's absolute path, or "profile" or "options"."""
    line: int | None = None
    inner: Mapping[Hashable, Origin] = attrs.field(factory=dict, eq=False, repr=False)
    """The origins of the values inside this one, by key or index."""

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else str(self.source)

    @property
    def folder(self) -> Path | None:
        """What paths are relative to, if this is in a file."""
        return self.source.parent if isinstance(self.source, Path) else None

    def at(self, *keys: Hashable) -> Origin:
        """Return the origin of a value inside this one, or of the nearest around it that is known."""
        origin = self
        for key in keys:
            if key not in origin.inner:
                return Origin(origin.source, origin.line)
            origin = origin.inner[key]
        return origin

    def error(self, message: str) -> ConfigError:
        """Return an error to raise, whose message starts with this place."""
        return ConfigError(f"{self}: {message}")


@attrs.frozen
class Row:
    """One plugin in the tree, or a group of rows."""

    id: str
    name: str
    """A module, an entry point or a path. Empty for a group."""
    config: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    """As written: `${VAR}` is read only when the plugin is about to get it."""
    disabled: bool = False
    group: str | None = None
    """The id of the group that it is in."""
    isolate: tuple[str, ...] = ()
    """The services of which this row, and the rows in it, have their own instance."""
    origin: Origin = Origin("profile")
    """`origin.at("name")` and `origin.at("config", "key")` say where each value was set."""
    process: bool | Mapping[str, Any] = False
    """Whether it runs in a process of its own, or the options of that process, as written."""
    spare_id: str | None = None
    """The id that a profile's row moves to if a patch inserts another plugin under its own."""
    unsure: frozenset[Origin] = attrs.field(default=frozenset(), repr=False)
    """Where the home patch set config keys without `for`, and so perhaps for another plugin with this id."""


class Patch(msgspec.Struct, frozen=True):
    """A list of operations, as yet unchecked."""

    operations: Any
    origin: Origin

    def __repr__(self) -> str:  # Its values may be secrets.
        return f"<Patch {self.origin}>"
