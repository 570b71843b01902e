"""Keeps each session as a JSON Lines file in the home folder."""

import fcntl
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import trio

from snaffle.kernel import Context
from snaffle.services.content import text_of
from snaffle.services.host import Host
from snaffle.services.log import SessionEvent, SessionStart, UserMessage
from snaffle.services.store import NoSession, SessionBusy, SessionInfo, SessionStore, StoreError

_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(SessionEvent)


class FileWriter:
    def __init__(self, path: Path, flags: int) -> None:
        self._path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._fd)
            raise SessionBusy(f"Session {path.stem} is open in another process.") from None

    async def append(self, events: Sequence[SessionEvent], *, sync: bool) -> None:
        try:
            data = memoryview(_encoder.encode_lines(events))
            while data:
                data = data[os.write(self._fd, data) :]
            if sync:
                await trio.to_thread.run_sync(os.fsync, self._fd)
        except OSError as error:
            raise StoreError(f"Cannot write {self._path}: {error.strerror}.") from None

    async def aclose(self) -> None:
        os.close(self._fd)


class JsonlStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def create(self, session: str) -> FileWriter:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        return FileWriter(self._path(session), os.O_CREAT | os.O_EXCL)

    async def open(self, session: str) -> tuple[FileWriter, Sequence[SessionEvent]]:
        events = await self.read(session)
        return FileWriter(self._path(session), 0), events

    async def read(self, session: str) -> Sequence[SessionEvent]:
        try:
            return _decoder.decode_lines(self._path(session).read_bytes())
        except FileNotFoundError:
            raise NoSession(f"There is no session {session}.") from None

    async def list(self) -> Sequence[SessionInfo]:
        found = []
        for path in self._folder.glob("*.jsonl"):
            header, *events = await self.read(path.stem)
            assert isinstance(header, SessionStart)
            title = next((text_of(event.content) for event in events if isinstance(event, UserMessage)), "")
            found.append(SessionInfo(path.stem, title, header.workspace, path.stat().st_mtime, header.parent))
        return sorted(found, key=lambda info: -info.updated)

    async def delete(self, session: str) -> None:
        self._path(session).unlink()

    def _path(self, session: str) -> Path:
        return self._folder / f"{session}.jsonl"


def apply(ctx: Context, host: Host) -> None:
    ctx.provide(SessionStore, JsonlStore(host.home / "sessions"))
