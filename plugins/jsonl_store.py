"""Keeps each session as a JSON Lines file, `ID.jsonl`, in a folder that only its owner can read.

A listing reads only the start of each log. Where that does not give the title, `ID.title` does.
"""

import codecs
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import attrs
import msgspec
import trio

from snaffle.kernel import Context
from snaffle.services.host import Host
from snaffle.services.lines import summarise
from snaffle.services.store import (
    Lines,
    NoSession,
    Reach,
    SessionBusy,
    SessionInfo,
    SessionStore,
    StoreError,
    check_id,
    is_id,
)
from snaffle.support.file_locks import LockedFile
from snaffle.support.spool import CHUNK, Spool
from snaffle.support.threads import in_bare_thread, in_thread

POLL = 0.1
"""Seconds between a follower's looks at a log that another process may be writing."""

_HEAD = 2048
_LONGEST_HEADER = 64 * 1024
_LARGE = 256 * 1024
"""Bytes that are too many to read or write on the event loop."""
_OPENING = b'{"type":"'

_sync_data = getattr(os, "fdatasync", os.fsync)


@attrs.frozen
class Config:
    """Where the sessions are kept."""

    folder: Path | None = None
    """By default, `sessions` in the home folder."""


class FileWriter:
    """Holds a log's lock. It writes at an offset, so lines offered again land on their own remains."""

    ignores_cancellation = True

    def __init__(self, store: "JsonlStore", session: str, *, create: bool = False) -> None:
        self._store = store
        self._session = session
        self._path = store.path(session)
        self._file = LockedFile(self._path, create=create)
        self._fd = self._file.fd
        self._size = 0
        self._mend: bytes | None = b""
        """What the first write starts with, once any torn line is cut. None after that write."""
        self._folders: Sequence[Path] = (self._path.parent, *store.unsynced)
        self._lost: str | None = None
        self._synced = False
        """Nothing has been written since the last sync."""

    def is_empty(self) -> bool:
        """Say whether the log has no line yet."""
        return not _head(self._fd)

    def read(self) -> Lines:
        """Return the lines, and go on from their end."""
        lines, last = Spool(self._path.parent), b""
        with open(self._fd, "rb", closefd=False) as file:
            while data := file.read(CHUNK) + file.readline():
                *whole, last = (data if lines else data.removeprefix(codecs.BOM_UTF8)).split(b"\n")
                lines.extend(whole)
                if lines.due:
                    lines.spill()
            self._size = file.tell()
        if _torn(last):
            self._size = self._size - len(last) if lines else 0
        else:
            lines.extend([last])
            self._mend = b"\n"
        return lines

    async def append(self, lines: Lines, *, sync: bool, title: str | None = None) -> None:
        """Write the lines to the file. A sync or a large write goes to a thread."""
        if self._file.closed:
            raise StoreError(f"Session {self._session} is closed.")
        if self._lost:
            raise StoreError(self._lost)
        try:
            if sync and self._synced and not lines and title is None:
                return
            self._synced = False
            if (sync and title is not None) or sum(map(len, lines)) > _LARGE:
                end = await in_bare_thread(lambda: self._write(lines, sync, title))
            else:
                end = self._write(lines, sync, title)
            if sync:
                await in_bare_thread(self._sync)
        except OSError as error:
            raise StoreError(f"Cannot write {self._path}: {error.strerror}.") from None
        self._size, self._mend = end, None  # Only now, as the lines of an append that raises come again.
        if (woken := self._store.followed.pop(self._session, None)) is not None:
            woken.set()

    async def aclose(self) -> None:
        """Free the lock."""
        self._file.close()

    def _write(self, lines: Lines, sync: bool, title: str | None) -> int:
        data, end = b"\n".join([*lines, b""]), self._size
        if self._mend is not None:
            # Not done on opening: a log that turns out to be damaged must stay as it is.
            os.ftruncate(self._fd, end)
            data = self._mend + data
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self._fd, rest, end)
            rest, end = rest[written:], end + written
        if title is not None:
            self._keep_title(title, sync)
        return end

    def _sync(self) -> None:
        try:
            _sync_data(self._fd)
        except OSError as error:
            # The system may have dropped earlier writes, and would not say so a second time.
            self._lost = f"Cannot write {self._path}: {error.strerror}. Open the session again."
            raise
        for folder in self._folders:
            # Some file systems cannot sync a folder, and we may not be allowed to read the home's parent.
            with contextlib.suppress(OSError), _opened(folder) as fd:
                os.fsync(fd)
        self._folders = self._store.unsynced = ()
        self._synced = True

    def _keep_title(self, title: str, sync: bool) -> None:
        note = self._path.with_suffix(".title")
        if note.exists() or summarise(self._session, _head(self._fd), 0).title != title:
            draft = note.with_suffix(".draft")
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(title.encode())
                if sync:
                    file.flush()
                    _sync_data(file.fileno())
            draft.replace(note)
            self._folders = (*self._folders, note.parent)


class JsonlStore:
    """A `SessionStore` in a folder, which is made when the first session is."""

    reach: Reach = "machine"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.followed: dict[str, trio.Event] = {}
        self.unsynced: Sequence[Path] = ()
        """The folders above this one that have a new entry."""

    def path(self, session: str) -> Path:
        """Return the file of a session's log."""
        return self.folder / f"{check_id(session)}.jsonl"

    async def create(self, session: str) -> FileWriter:
        """Start an empty log."""
        try:
            if not self.folder.is_dir():
                self.unsynced = [
                    path.parent for path in (self.folder, *self.folder.parents) if not path.exists()
                ]
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
            # Not O_EXCL: a crash may have left the file with no header, and then the id is still free.
            writer = FileWriter(self, session, create=True)
        except BlockingIOError:
            raise SessionBusy(f"There is already a session {session}.") from None
        except OSError as error:
            raise StoreError(f"Cannot make a session in {self.folder}: {error.strerror}.") from None
        if not writer.is_empty():
            await writer.aclose()
            raise SessionBusy(f"There is already a session {session}.")
        return writer

    async def open(self, session: str) -> tuple[FileWriter, Lines]:
        """Lock a log, and then read it."""
        with self._explained(session):
            writer = FileWriter(self, session)
            try:
                if lines := await in_thread(writer.read):
                    return writer, lines
                raise FileNotFoundError
            except BaseException:
                await writer.aclose()
                raise

    async def read(self, session: str) -> Lines:
        """Return the whole lines so far."""
        with self._explained(session), _opened(self.path(session)) as fd:
            if lines := _split(await _read_from(fd, 0))[0]:
                return lines
            raise FileNotFoundError

    async def follow(self, session: str, after: int, deliver: Callable[[Lines], Awaitable[None]]) -> NoReturn:
        """Deliver the lines past `after`: ours at once, and other processes' within `POLL`."""
        with contextlib.ExitStack() as stack:
            with self._explained(session):
                fd, offset = stack.enter_context(_opened(self.path(session))), 0
            stack.callback(self.followed.pop, session, None)
            while os.fstat(fd).st_nlink:
                woken = self.followed.setdefault(session, trio.Event())
                with self._explained(session):
                    lines, size = _split(await _read_from(fd, offset))
                offset += size
                if not offset:
                    break
                lines = [line for line in lines if line.strip()]
                lines, after = lines[after:], max(after - len(lines), 0)
                if lines:
                    await deliver(lines)
                with trio.move_on_after(POLL):
                    await woken.wait()
        raise NoSession(f"There is no session {session}.")

    async def list(self) -> Sequence[SessionInfo]:
        """List the sessions, newest first."""
        return await in_thread(self._list)

    async def delete(self, session: str) -> None:
        """Delete the log and the files beside it."""
        with self._explained(session), contextlib.closing(LockedFile(self.path(session))):
            for suffix in (".title", ".draft", ".jsonl"):
                self.path(session).with_suffix(suffix).unlink(missing_ok=True)

    def _list(self) -> Sequence[SessionInfo]:
        try:
            names = set(os.listdir(folder := str(self.folder)))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StoreError(f"Cannot list {self.folder}: {error.strerror}.") from None
        logs = [name[:-6] for name in names if name.endswith(".jsonl") and is_id(name[:-6])]
        found = [_info(f"{folder}/{session}", session, f"{session}.title" in names) for session in logs]
        return sorted(filter(None, found), key=lambda info: -info.updated)

    @contextlib.contextmanager
    def _explained(self, session: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise NoSession(f"There is no session {session}.") from None
        except BlockingIOError:
            raise SessionBusy(f"Session {session} is open elsewhere. Close it there, or fork it.") from None
        except OSError as error:
            raise StoreError(f"Cannot open {self.path(session)}: {error.strerror}.") from None


def _info(stem: str, session: str, titled: bool) -> SessionInfo | None:
    try:
        fd = os.open(f"{stem}.jsonl", os.O_RDONLY | os.O_NONBLOCK)
        try:
            head, status = _head(fd), os.fstat(fd)
            title = Path(f"{stem}.title").read_text("utf-8", "replace") if titled else None
            info = summarise(session, head, status.st_mtime, title or None) if head else None
            if info and not (info.title or info.problem) and status.st_size > _HEAD:
                # The log was copied without its title, or its writer died between the two.
                return summarise(session, _head(fd, _LARGE), status.st_mtime)
            return info
        finally:
            os.close(fd)
    except FileNotFoundError:
        return None
    except OSError as error:
        return SessionInfo(session, "", "", 0, problem=f"Cannot open {stem}.jsonl: {error.strerror}.")


def _head(fd: int, size: int = _HEAD) -> Lines:
    """Return the first few lines."""
    data = os.pread(fd, size, 0)
    if len(data) < size:
        return _split(data)[0]
    if b"\n" not in data:
        data = os.pread(fd, _LONGEST_HEADER, 0)
    return data.removeprefix(codecs.BOM_UTF8).split(b"\n")[:-1] or _split(data)[0]


def _split(data: bytes) -> tuple[Lines, int]:
    """Return the lines, without a last one that is being written or never will be, and their size."""
    lines = data.removeprefix(codecs.BOM_UTF8).split(b"\n")
    if _torn(last := lines[-1]):
        del lines[-1]
        return lines, len(data) - len(last) if lines else 0
    return lines, len(data)


def _torn(last: bytes) -> bool:
    """An editor may drop the final newline, and a power cut may leave zeros. Other text is damage."""
    if not _OPENING.startswith(last.partition(b"\0")[0][: len(_OPENING)]):
        return False
    try:
        msgspec.json.decode(last, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        # A whole event with more text after it has lost its line end, and no crash does that.
        return b"\0" in last or "trailing characters" not in str(error)
    return False


async def _read_from(fd: int, offset: int) -> bytes:
    if (size := os.fstat(fd).st_size - offset) <= _LARGE:
        await trio.lowlevel.checkpoint()
        return os.pread(fd, max(size, 0), offset)
    with open(fd, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return await in_thread(file.readall)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def apply(ctx: Context, host: Host, config: Config) -> None:
    """Provide the `SessionStore`."""
    ctx.provide(SessionStore, JsonlStore(config.folder or host.home / "sessions"))
