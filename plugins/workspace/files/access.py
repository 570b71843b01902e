"""Reads and changes files for a session, and remembers what it has seen of them."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

import attrs

from snaffle.kernel import suggest
from snaffle.plugins.workspace.files import lookalikes, reading
from snaffle.plugins.workspace.files.diffs import unified
from snaffle.plugins.workspace.files.reading import MAX_FILE, Page
from snaffle.plugins.workspace.files.revisions import Edit, Write, revise
from snaffle.plugins.workspace.files.seen import Seen, digest
from snaffle.plugins.workspace.files.text import split
from snaffle.services.cards import DiffCard
from snaffle.services.content import Image
from snaffle.services.fs import Fs
from snaffle.services.sandbox import Sandbox
from snaffle.services.tools import Call, ToolError, current_call
from snaffle.support.threads import in_thread


class Changed(TypedDict):
    """The value of a `write` or an `edit`."""

    path: str
    summary: str
    diff: str


@attrs.frozen
class Files:
    """The work of the three tools. Each method finds its file in the call's `file_path`."""

    _fs: Fs
    _sandbox: Sandbox
    _mask: Callable[[str], str]
    _seen: Seen = attrs.Factory(Seen)

    def path(self, call: Call) -> Path:
        return self._sandbox.locate(call, call.arguments["file_path"])

    async def read(self, call: Call, offset: int, limit: int | None, encoding: str | None) -> Page | Image:
        with _explained(path := self.path(call)):
            if await self._fs.kind(path) == "folder":
                return reading.folder(path, await self._fs.list(path), offset, limit)
            if (data := await self._load(path)) is None:
                raise await self._missing(path)
        state, sight = digest(data), self._seen.sight(call, path)
        encoding = encoding or (sight.encoding if sight and sight.digest == state else None)
        found, unseen = await in_thread(reading.file, path, data, encoding, offset, limit, self._mask)
        # Another page may have been read meanwhile, in the same step.
        if (sight := self._seen.sight(call, path)) and (sight.digest, sight.encoding) == (state, encoding):
            unseen &= sight.unseen
        self._seen.note(call, path, data, encoding, unseen)
        return found

    async def change(self, call: Call, revision: Write | Edit) -> Changed:
        with _explained(path := self.path(call)):
            old, sight = await self._load(path), self._seen.sight(call, path)
            if old is None:
                if isinstance(revision, Edit):
                    raise await self._missing(path)
                sight = None
            elif len(old) > MAX_FILE:
                raise ToolError(f"{path} is over {MAX_FILE >> 20} MiB. Change it with bash.")
            elif not sight:
                raise ToolError(f"{path} has not been read. Call read on it first, and then change it.")
            elif sight.digest != digest(old):
                raise FileExistsError
            new = await in_thread(revise, path, old or b"", sight, revision, call.agent, self._mask)
            detached = new.data != old and await self._fs.write(path, new.data, replacing=old)
        self._seen.note(call, path, new.data, sight.encoding if sight else None, new.unseen)
        links = f" Its other hard links ({detached}) keep the old content." if detached else ""
        return Changed(path=str(path), summary=new.summary + links, diff=new.diff)

    def preview(self, revision: Write | Edit) -> DiffCard:
        """Show the change to the file as it was read: any other state of it is refused."""
        path = self.path(call := current_call())
        if (sight := self._seen.sight(call, path)) and (data := self._seen.content(sight)) is not None:
            with contextlib.suppress(ToolError):
                return DiffCard(str(path), revise(path, data, sight, revision, call.agent, self._mask).diff)
        if isinstance(revision, Write):
            return DiffCard(str(path), unified([], split(revision.new)))
        return DiffCard(str(path), unified(split(revision.old + "\n"), split(revision.new + "\n")))

    async def _load(self, path: Path) -> bytes | None:
        match await self._fs.kind(path):
            case None:
                return None
            case "folder":
                raise ToolError(f"{path} is a folder, not a file.")
            case "special":
                raise ToolError(f"{path} is a device, pipe or socket, not a regular file.")
        return await self._fs.read(path, MAX_FILE + 1)

    async def _missing(self, path: Path) -> ToolError:
        """Say which name was probably meant, in the deepest folder of the path that is there."""
        absent = path
        while not (kind := await self._fs.kind(absent.parent)):
            absent = absent.parent
        names = [entry.name for entry in await self._fs.list(absent.parent)] if kind == "folder" else []
        wanted = lookalikes.folded(absent.name)
        if alike := next((name for name in names if lookalikes.folded(name) == wanted), None):
            how = lookalikes.difference(absent.name, alike)
            return ToolError(f"{path} does not exist. A name in {absent.parent} only looks the same: {how}")
        meant = suggest(path.name, names[:2000] if absent == path else [])
        return ToolError(f"{path} does not exist.{meant or ' Call glob or grep to find the right file.'}")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise ToolError(f"{path} has changed since it was read. Read it again first.") from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ToolError(
                f"{path} has a link that loops, or that was not there when it was checked."
            ) from None
        raise ToolError(f"{path}: {error.strerror or error}.") from None
