"""The results file: one line for each task that has ended.

A task's session is named after the batch and the task. The batch's name is random, so a new results file
starts afresh. Until a result holds that name, the lock file does.
"""

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from snaffle.batch.tasks import Task
from snaffle.cluster.turn import TIMED_OUT
from snaffle.kernel import ConfigError, SnaffleError
from snaffle.kernel.atomic import write_atomically
from snaffle.services.agents import Reply
from snaffle.services.content import well_formed
from snaffle.services.log import EndReason, Usage

_SESSION = re.compile(r"batch-([0-9a-f]{12})-.+")
_OPENING = b'{"id":'


class Result(msgspec.Struct):
    """What a rerun or a summary needs of a line. Those from earlier releases lack some keys."""

    session: str
    reason: EndReason | Literal["timeout"]
    id: str | int | None = None
    model: str | None = None
    prompt: str = ""
    text: str = ""
    output: Any = None
    usage: Usage = Usage()
    cost: float | None = None
    duration: float | None = None
    workspace: str | None = None
    verdict: Literal["pass", "fail", "error"] | None = None
    verdict_detail: str = ""
    criteria: str | None = None

    @property
    def final(self) -> bool:
        """False if a rerun goes on with the task."""
        return self.reason not in ("error", "stopped", "interrupted", "paused")

    def is_judged(self, task: Task) -> bool:
        """Say whether the verdict stands, for the task as it now is."""
        return self.criteria == task.criteria and self.verdict != "error"


def row_of(task: Task, session: str, reply: Reply, model: str | None, duration: float) -> dict[str, Any]:
    """Return a task's line, as yet with no verdict."""
    row: dict[str, Any] = {
        "id": task.id,
        "prompt": task.prompt,
        "repeat": task.repeat,
        "text": reply.text,
        "reason": "timeout" if (reply.reason, reply.detail) == ("stopped", TIMED_OUT) else reply.reason,
        "detail": well_formed(reply.detail),
        "model": model,
        "steps": reply.steps,
        "usage": msgspec.structs.asdict(reply.usage),
        "cost": reply.cost,
        "duration": round(duration, 3),
        "session": session,
    }
    if reply.pending:
        row["pending"] = reply.pending
    if task.output_schema is not None and reply.reason == "completed":
        row["output"] = msgspec.json.decode(reply.text)
    return row


class Results:
    """A results file that this process has locked. `open_results` makes one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.old = path.with_name(f"{path.name}.old")
        self.ended: dict[str, Result] = {}
        """By session."""
        self.batch = ""
        self.resumed = False
        """True if an earlier run began this batch."""
        self._lines: dict[str, bytes] = {}

    def session(self, task: Task) -> str:
        """Return the id of the task's session in this batch."""
        return f"batch-{self.batch}-{task.name}"

    def start(self, tasks: Sequence[Task]) -> tuple[list[Task], int]:
        """Return the tasks to run, and how many were edited, whose results move to the `old` file.

        A task that only needs a new verdict is among those to run, and keeps its result.
        """
        current = {self.session(task) for task in tasks}
        ids = {str(task.id) for task in tasks if task.id is not None}
        edited = []
        for session, result in list(self.ended.items()):
            if session in current:
                if not result.final:
                    del self.ended[session], self._lines[session]
            elif result.id is not None and str(result.id) in ids:
                del self.ended[session]
                edited.append(self._lines.pop(session))
        if edited:
            with _explained(self.old):
                earlier = self.old.read_bytes() if self.old.exists() else b""
            self._save(self.old, [earlier, *edited])
        self.rewrite(tasks)
        ended = ((task, self.ended.get(self.session(task))) for task in tasks)
        return [task for task, result in ended if not (result and result.is_judged(task))], len(edited)

    def row(self, task: Task) -> dict[str, Any] | None:
        """Return all of the task's line, if it has one."""
        line = self._lines.get(self.session(task))
        return msgspec.json.decode(line) if line else None

    def add(self, row: dict[str, Any]) -> Result:
        """Append a line, in place of any for its task. If a crash loses it, the log still has it."""
        line = msgspec.json.encode(row) + b"\n"
        result = msgspec.json.decode(line, type=Result)
        with _explained(self.path), open(self.path, "ab") as file:
            file.write(line)
        self.ended[result.session], self._lines[result.session] = result, line
        return result

    def rewrite(self, tasks: Sequence[Task]) -> None:
        """Save the lines in the tasks' order, and then the results of tasks that have left the file."""
        order = {self.session(task): place for place, task in enumerate(tasks)}
        sessions = sorted(self._lines, key=lambda session: order.get(session, len(order)))
        self._save(self.path, [self._lines[session] for session in sessions])
        with _explained(self.path):
            folder = os.open(self.path.parent, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
                os.fsync(folder)
            os.close(folder)

    def read(self) -> None:
        """Take in the lines on disk, but for a last one that a crash has torn."""
        data = self.path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        for number, line in enumerate(data.splitlines(keepends=True), 1):
            try:
                result = msgspec.json.decode(line, type=Result)
            except (ValueError, RecursionError):
                start = line.partition(b"\0")[0][: len(_OPENING)]
                torn = not line.endswith(b"\n") and _OPENING.startswith(start) and not _is_json(line)
                if torn or not line.strip():
                    continue
                result = Result("", "error")
            if not (named := _SESSION.fullmatch(result.session)) or self.batch not in ("", named[1]):
                advice = "Delete that line, or name" if _SESSION.search(data.decode("latin-1")) else "Name"
                raise ConfigError(
                    f"{self.path}:{number}: this is not a result of this batch."
                    f" {advice} another file with --results."
                )
            self.batch = named[1]
            self.ended[result.session], self._lines[result.session] = result, line.rstrip() + b"\n"

    def _save(self, path: Path, lines: Sequence[bytes]) -> None:
        def keep_mode(draft: int) -> None:
            with contextlib.suppress(OSError):
                os.fchmod(draft, stat.S_IMODE(self.path.stat().st_mode))

        with _explained(path):
            write_atomically(path.resolve(), b"".join(lines), mode=0o666, before_replace=keep_mode)


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[Results]:
    """Lock and read a results file, which need not exist yet."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"The results need a regular file, which {path} is not.")
    results = Results(path.resolve())
    note = results.path.with_name(f".{results.path.name}.lock")

    def tidy() -> None:
        with contextlib.suppress(OSError):
            if results.ended or not note.stat().st_size:
                note.unlink()

    with contextlib.ExitStack() as stack:
        with _explained(path):
            lock = stack.enter_context(open(note, "a+"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.fstat(lock.fileno()).st_nlink:
                    raise BlockingIOError
            except BlockingIOError:
                raise ConfigError(f"Another batch is writing {path}.") from None
            stack.callback(tidy)
            noted = note.read_text()
            if path.exists():
                results.read()
                results.batch = results.batch or noted
            results.resumed = bool(results.batch)
            results.batch = results.batch or os.urandom(6).hex()
            if results.batch != noted:
                lock.truncate(0)
                lock.write(results.batch)
                lock.flush()
                os.fsync(lock.fileno())
        yield results


def is_results(path: Path) -> bool:
    """Say whether a file starts with a batch's result."""
    with contextlib.suppress(OSError, ValueError, RecursionError), open(path, "rb") as file:
        return bool(_SESSION.fullmatch(msgspec.json.decode(file.readline(2**24), type=Result).session))
    return False


def _is_json(line: bytes) -> bool:
    try:
        return bool(msgspec.json.decode(line))
    except (ValueError, RecursionError):
        return False


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnaffleError(f"Cannot write {path}: {error.strerror}.") from None
