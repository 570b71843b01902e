"""The `read`, `write` and `edit` tools."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypedDict

import attrs
import msgspec

from snaffle.kernel import suggest
from snaffle.plugins.workspace.files import reading
from snaffle.plugins.workspace.files.diffs import unified
from snaffle.plugins.workspace.files.reading import MAX_FILE, OMISSION
from snaffle.plugins.workspace.files.seen import Seen, digest
from snaffle.plugins.workspace.files.text import Document, shown, split
from snaffle.services.cards import DiffCard, ReadCard
from snaffle.services.content import Image
from snaffle.services.fs import Fs
from snaffle.services.sandbox import Reads, Sandbox, Writes
from snaffle.services.tools import Call, Matcher, ToolError, Tools, current_call, tool
from snaffle.support.threads import in_thread

Arguments = dict[str, Any]
Revise = Callable[[Document], tuple[str, str]]
"""Returns the new text, and what to tell the model."""


class Change(TypedDict):
    path: str
    summary: str
    diff: str


@attrs.frozen
class Files:
    _fs: Fs
    _sandbox: Sandbox
    _seen: Seen = attrs.Factory(Seen)

    def path(self, call: Call) -> Path:
        return self._sandbox.locate(call, call.arguments["file_path"])

    async def read(self, call: Call, offset: int, limit: int | None, encoding: str | None) -> Any:
        with _explained(path := self.path(call)):
            if await self._fs.kind(path) == "folder":
                return reading.folder(path, await self._fs.list(path), offset, limit)
            if (data := await self._load(path)) is None:
                raise await self._missing(path)
        sight = self._seen.sight(call, path)
        encoding = encoding or (sight.encoding if sight and sight.digest == digest(data) else None)
        found = await in_thread(reading.file, path, data, encoding, offset, limit)
        self._seen.note(call, path, data, encoding)
        return found

    async def change(self, call: Call, revise: Revise, *, create: bool) -> Change:
        with _explained(path := self.path(call)):
            old, sight = await self._load(path), self._seen.sight(call, path)
            if old is None and not create:
                raise await self._missing(path)
            encoding = None
            if old is not None:
                if len(old) > MAX_FILE:
                    raise ToolError(f"{path} is over {MAX_FILE >> 20} MiB. Change it with bash.")
                if not sight:
                    raise ToolError(f"{path} has not been read. Read it before you change it.")
                if sight.digest != digest(old):
                    raise FileExistsError
                encoding = sight.encoding
            new, change = await in_thread(_revised, path, old, encoding, revise)
            if new != old:
                await self._fs.write(path, new, replacing=old)
        self._seen.note(call, path, new, encoding)
        return change

    def preview(self, revise: Revise, old: str, new: str) -> DiffCard:
        """Show the change to the file as it was read: any other state of it is refused."""
        path = self.path(call := current_call())
        if (sight := self._seen.sight(call, path)) and (data := self._seen.content(sight)) is not None:
            with contextlib.suppress(ToolError):
                return DiffCard(str(path), _revised(path, data, sight.encoding, revise)[1]["diff"])
        return DiffCard(str(path), unified(split(old), split(new)))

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
        beside = await self._fs.list(path.parent) if await self._fs.kind(path.parent) == "folder" else ()
        return ToolError(
            f"{path} does not exist.{suggest(path.name, [entry.name for entry in beside[:2000]])}"
        )


def apply(tools: Tools, fs: Fs, sandbox: Sandbox) -> None:
    files = Files(fs, sandbox)
    matchers: dict[str, Matcher] = {
        "file_path": lambda call, patterns: sandbox.match(call, call.arguments["file_path"], patterns)
    }

    def present_page(_: Arguments, page: Any = None) -> ReadCard | None:
        with contextlib.suppress(ToolError):
            path = str(files.path(current_call()))
            return (
                ReadCard(path, "\n".join(page["lines"]), page["first_line"])
                if type(page) is dict
                else ReadCard(path)
            )
        return None

    def present_change(_: Arguments, change: Change) -> DiffCard:
        return DiffCard(change["path"], change["diff"])

    @tool(
        parallel=True,
        idempotent=True,
        matchers=matchers,
        render=lambda _, found: found if isinstance(found, Image) else reading.render(found),
        present_call=present_page,
        present_result=present_page,
    )
    async def read(
        call: Call,
        file_path: str,
        offset: Annotated[int, msgspec.Meta(ge=0), "The first line."] = 1,
        limit: Annotated[Annotated[int, msgspec.Meta(ge=1)] | None, "How many lines."] = None,
        encoding: Annotated[str | None, "If not UTF-8."] = None,
    ) -> Any:
        """Read a text file as numbered lines, or an image, or list a folder."""
        return await files.read(call, offset, limit, encoding)

    @tool(
        matchers=matchers,
        render=lambda _, change: change["summary"],
        present_call=lambda given: files.preview(_writing(given["content"]), "", given["content"]),
        present_result=present_change,
    )
    async def write(call: Call, file_path: str, content: str) -> Change:
        """Create a file, or replace all of one that you have read."""
        if file_path.endswith("/"):
            raise ToolError(f"{file_path} names a folder. Write a file in it, and the folder is made too.")
        return await files.change(call, _writing(content), create=True)

    @tool(
        matchers=matchers,
        render=lambda _, change: change["summary"],
        present_call=lambda given: files.preview(
            _editing(given["old_string"], given["new_string"], given.get("replace_all", False)),
            given["old_string"] + "\n",
            given["new_string"] + "\n",
        ),
        present_result=present_change,
    )
    async def edit(
        call: Call, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> Change:
        """Replace exact text in a file that you have read. It must occur once, unless replace_all is set."""
        return await files.change(call, _editing(old_string, new_string, replace_all), create=False)

    sandbox.watch(read, lambda call: Reads(files.path(call)))
    for each in (write, edit):
        sandbox.watch(each, lambda call: Writes(files.path(call)))
    for each in (read, write, edit):
        tools.register(each)


def _writing(content: str) -> Revise:
    def revise(document: Document) -> tuple[str, str]:
        if document.text and (mark := OMISSION.search(content)) and mark[0] not in document.text:
            raise ToolError(
                f"{mark[0]} stands for text that you were not shown, which would be lost. Use edit."
            )
        return document.rewritten(content), f"Wrote {document.path}."

    return revise


def _editing(old: str, new: str, everywhere: bool) -> Revise:
    def revise(document: Document) -> tuple[str, str]:
        if not old:
            raise ToolError("old_string is empty. To replace a whole file, use write.")
        text, count = document.edited(old, new, everywhere)
        if text == document.text:
            raise ToolError("new_string is the same as old_string, so nothing would change.")
        return text, f"Edited {document.path}{f' in {count} places' if count > 1 else ''}."

    return revise


def _revised(path: Path, old: bytes | None, encoding: str | None, revise: Revise) -> tuple[bytes, Change]:
    document = Document.of(path, old or b"", encoding)
    if document.encoded() != (old or b""):
        raise ToolError(f"{path} would not keep its other bytes if it were saved as {document.encoding}.")
    text, summary = revise(document)
    diff = shown(unified(document.lines(), split(text)))
    return document.encoded(text), Change(path=str(path), summary=summary, diff=diff)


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
