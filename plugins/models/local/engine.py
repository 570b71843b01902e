"""Keeps one model loaded in a worker process.

A process, because native inference cannot be interrupted, logs to the terminal, and may run out of
memory. A process can be ended at once, has its own stderr, and dies alone.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from typing import IO

import msgspec
import trio

from snaffle.kernel import Context
from snaffle.plugins.models.local.progress import DownloadProgress
from snaffle.plugins.models.local.protocol import (
    Called,
    Done,
    Downloaded,
    Failed,
    Loaded,
    Overflow,
    Piece,
    Report,
    Status,
)
from snaffle.services.host import Notice
from snaffle.services.llm import ContextOverflow, ModelError

# -P keeps the current folder off the import path: a cloned repository must not be able to run code.
WORKER = (sys.executable, "-P", "-m", "snaffle.plugins.models.local.worker")
_GRACE = 2.0
_REPORT: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


class _Worker:
    def __init__(self, model: str, process: trio.Process, log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.model = model
        self.process = process
        self._stdin, self._stdout = process.stdin, process.stdout
        self._log = log
        self._unread = b""

    @classmethod
    async def start(cls, model: str, quantization: str | None) -> "_Worker":
        log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        process = await trio.lowlevel.open_process(
            [*WORKER, model, quantization or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,  # Ctrl-C goes to the harness, which decides what ends.
        )
        return cls(model, process, log)

    async def send(self, line: bytes) -> None:
        with suppress(trio.BrokenResourceError):  # `receive` finds out why.
            await self._stdin.send_all(line + b"\n")

    async def receive(self) -> Report:
        while b"\n" not in self._unread:
            if not (data := await self._stdout.receive_some()):
                return Failed(self._cause(await self.process.wait()))
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return _REPORT.decode(line)

    async def stop(self) -> None:
        with trio.CancelScope(shield=True), self._log:
            self.process.terminate()  # A download removes its partial file.
            with trio.move_on_after(_GRACE):
                await self.process.wait()
            self.process.kill()
            await self.process.wait()
            await self._stdin.aclose()
            await self._stdout.aclose()

    def _cause(self, status: int) -> str:
        if status == -9:
            return "its process was killed, most likely for lack of memory. Try a smaller model."
        start = self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 400))
        words = self._log.read().decode(errors="replace").split()
        last_words = " ".join(words[1:] if start else words)  # Half of a secret could not be masked.
        return f"its process ended with status {status}. {last_words}".strip()


class Engine:
    """Keeps one worker process with one model loaded, and gives it requests in turn."""

    def __init__(
        self, ctx: Context, quantization: str | None, on_context: Callable[[str, int], None]
    ) -> None:
        self._ctx = ctx
        self._quantization = quantization
        self._on_context = on_context
        self._turn = trio.StrictFIFOLock()
        self._worker: _Worker | None = None

    async def ask(self, model: str, body: bytes, on_piece: Callable[[Piece | Called], None]) -> Done:
        """Get one reply. Requests take turns, and one that is cancelled takes the worker with it."""
        async with self._turn:
            try:
                worker = self._worker
                if worker is None or worker.model != model or worker.process.poll() is not None:
                    worker = await self._load(model)
                await worker.send(body)
                while isinstance(report := await worker.receive(), Piece | Called):
                    on_piece(report)
                if not isinstance(report, Done | Overflow):
                    raise _failure(model, report)
            except BaseException:
                await self.stop()
                raise
        if isinstance(report, Overflow):
            size = f" of {report.context:,} tokens" if report.context else ""
            raise ContextOverflow(f"local/{model}: the conversation is longer than its context{size}.")
        return report

    async def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await worker.stop()

    async def _load(self, model: str) -> _Worker:
        await self.stop()
        worker = self._worker = await _Worker.start(model, self._quantization)
        with closing(DownloadProgress(self._tell)) as progress:
            while True:
                match await worker.receive():
                    case Status(text):
                        progress.close()
                        self._tell(text)
                    case Downloaded(done, total):
                        progress.show(done, total)
                    case Loaded(context):
                        if context:
                            self._on_context(model, context)
                        return worker
                    case report:
                        raise _failure(model, report)

    def _tell(self, text: str) -> None:
        self._ctx.emit(Notice(text))


def _failure(model: str, report: Report) -> ModelError:
    return ModelError(f"local/{model}: {report.reason if isinstance(report, Failed) else report}")
