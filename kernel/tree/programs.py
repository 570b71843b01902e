"""What the tree knows of a row with `process`: its file, its config and its options. It never imports one."""

import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import attrs

from snaffle.kernel import FieldError
from snaffle.kernel.tree.files import Files
from snaffle.kernel.tree.rows import Origin

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}


@attrs.frozen
class Process:
    """The options under a row's `process`."""

    python: Path | None = None
    """The interpreter. By default, the one that runs the host."""
    memory: str | None = attrs.field(default=None)
    """The most that it may allocate, such as 512MB."""
    sandbox: bool = False

    @memory.validator
    def _check_memory(self, *_: object) -> None:
        self.memory_bytes()

    def memory_bytes(self) -> int | None:
        """Return `memory` as a number."""
        if self.memory is None:
            return None
        size = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([KMG])I?B?", self.memory.strip().upper())
        if not size or not float(size[1]):
            raise FieldError("write a size with its unit, such as 512MB or 2GB.", ("memory",))
        return int(float(size[1]) * _UNITS[size[2]])


@attrs.frozen(eq=False)
class Program:
    """A plugin to run in a process of its own.

    Program(path, process=Process(sandbox=True), texts={path: approved_source})
    """

    source: Path | str
    """A resolved `.py` file, or the name of a module or an entry point."""
    attribute: str = ""
    """The function in it, if that is not `apply`."""
    config: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    process: Process = Process()
    texts: dict[Path, bytes] = attrs.field(factory=dict, repr=False)
    """What to run in place of these files. Each file that the plugin imports is added, so that a restart or
    a rollback runs the same code, whatever has been saved since."""
    origin: Origin = Origin("options")
    files: Files = attrs.field(factory=Files, repr=False)
    """Where to note those files, for whoever watches them."""
    import_only: bool = False
    """Have the process import it and check its config, but not set it up."""

    def is_current(self, held: Container[Path]) -> bool:
        """Say whether its files, but for `held`, still say what it runs."""
        try:
            return all(path in held or path.read_bytes() == text for path, text in self.texts.items())
        except OSError:
            return False
