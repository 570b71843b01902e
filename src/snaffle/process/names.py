"""Classes cross by name, and exceptions as text. A name never makes the other side import anything."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from snaffle.kernel import ungroup
from snaffle.kernel.errors import USED_ASYNCIO, message_of, used_asyncio
from snaffle.services.content import well_formed
from snaffle.support.tracebacks import places

_MOST_BASES = 20


class Name(msgspec.Struct, frozen=True):
    """Where a class is defined. A file beside a plugin has another module name in each process."""

    module: str
    file: str | None
    qualname: str

    @classmethod
    def of(cls, kind: Any) -> "Name":
        """Return the name of a class."""
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        file = file and os.path.realpath(file)
        return cls(
            "" if file and kind.__module__.startswith(("_snaffle_", "__main__")) else kind.__module__,
            file,
            kind.__qualname__,
        )

    @property
    def full(self) -> str:
        """The module and the class."""
        return f"{self.module}.{self.qualname}"

    @property
    def short(self) -> str:
        """What to call it in a message."""
        return self.qualname.rpartition(".")[2]

    def classes(self) -> Iterator[type]:
        """Find it among the modules that this process has imported, the latest first."""
        base = os.path.basename(self.file or "")
        for name, module in reversed([*sys.modules.items()]):
            members = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
            file = members.get("__file__") or ""
            if name == self.module or (base and file.endswith(base) and os.path.realpath(file) == self.file):
                found: Any = module
                for part in self.qualname.split("."):
                    found = getattr(found, "__dict__", {}).get(part)
                if isinstance(found, type) and found.__module__ == name:
                    yield found


class Raised(msgspec.Struct, frozen=True):
    """An exception on its way to the other process."""

    classes: list[Name]
    """Its own class, and then the bases."""
    message: str
    notes: list[str]

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        """Describe an exception, with the lines of the plugin that it passed through."""
        error = ungroup(error)
        if isinstance(original := vars(type(error)).get("_raised"), Raised):  # It is only passing through.
            return original
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else [error]
        notes = [*map(str, getattr(error, "__notes__", ())), *(at for each in members for at in places(each))]
        if isinstance(error, SyntaxError):
            notes.append(f"  {error.filename}:{error.lineno}: {(error.text or '').strip()}")
        if used_asyncio(error) and USED_ASYNCIO not in notes:
            notes.append(USED_ASYNCIO)
        classes = [Name.of(base) for base in type(error).__mro__[:-2]]
        return cls(classes, well_formed("; ".join(map(message_of, members))), [*map(well_formed, notes)])

    def rebuild(self) -> Exception:
        """Return an exception that reads the same, and that the same `except` catches if its class is here.

        It has the message, and none of the original's attributes.
        """
        found = (kind for name in self.classes[:_MOST_BASES] for kind in name.classes())
        special = (SyntaxError, BaseExceptionGroup, StopIteration, StopAsyncIteration)
        usable = [kind for kind in found if issubclass(kind, Exception) and not issubclass(kind, special)]
        title = self.classes[0].short[:100] if self.classes else ""
        members = {"__module__": "builtins", "__str__": BaseException.__str__, "_raised": self}
        error = Exception()
        for base in [*usable, Exception]:
            with contextlib.suppress(TypeError, ValueError, AttributeError):  # It is final, or frozen.
                kind: Any = type(title or "Exception", (base,), members)
                (made := kind.__new__(kind)).args = (self.message,)
                made.__notes__, error = list(self.notes), made
                break
        return error
