"""The terminals of background jobs, and typing into them."""

import contextlib
import os
import re
from collections.abc import Iterator

import attrs
import trio

from snaffle.kernel import suggest
from snaffle.services.jobs import Job, Jobs
from snaffle.services.tools import Call, ToolError
from snaffle.support.screen import as_shown

MAX_INPUT = 4000
"""Bytes. A terminal cuts a longer line short."""
PATIENCE = 10
"""Seconds to wait for a prompt, if the call gives no timeout."""
_QUIET = 0.2
"""Seconds without output, after which an unfinished line is taken for a prompt."""
_KEYS = {"^C": b"\x03", "^D": b"\x04"}
_EDITING_KEY = re.compile(r"[\x00-\x09\x0b-\x1f\x7f]")


@attrs.frozen
class Terminal:
    """The input of a running job."""

    keyboard: int
    """A descriptor to write to."""
    rights: int
    """How much the job may do. Only a call that may do as much can type into it."""


class Terminals:
    """Keeps the terminals of the jobs that are running."""

    def __init__(self, jobs: Jobs | None) -> None:
        self._jobs = jobs
        self._open: dict[Call, Terminal] = {}

    @contextlib.contextmanager
    def opened(self, call: Call, rights: int) -> Iterator[int]:
        """Give the descriptor from which the job of this call reads what is typed."""
        theirs, ours = os.pipe()
        os.set_blocking(ours, False)
        self._open[call] = Terminal(ours, rights)
        try:
            yield theirs
        finally:
            del self._open[call]
            os.close(theirs)
            os.close(ours)

    def jobs(self, call: Call) -> dict[str, Job]:
        """Return the caller's jobs that were started with a terminal, by id."""
        own = self._jobs.of(call.agent) if self._jobs else ()
        return {
            job.id: job for job in own if job.call.tool is call.tool and job.call.arguments.get("terminal")
        }

    async def type(self, call: Call, id: str, text: str, rights: int, seconds: float) -> str:
        """Type a line or a key, and return what the job shows until its next prompt."""
        if not (job := (known := self.jobs(call)).get(id)):
            raise ToolError(f'There is no job "{id[:100]}" with a terminal.{suggest(id[:100], known)}')
        keys, output = _keys(text), job.call.trace.output
        while job.state == "running" and job.call not in self._open:
            await trio.sleep(0.01)
        if job.state != "running":
            raise ToolError(f"{id} has ended, so nothing was typed. Read its result with job_output.")
        if (terminal := self._open[job.call]).rights > rights:
            raise ToolError(f"{id} was started in a mode that allows more than this one. Start a new job.")
        first, before = output.read()
        start = first + before.rfind("\n") + 1
        try:
            os.write(terminal.keyboard, keys)
        except BlockingIOError:
            raise ToolError(f"{id} is not reading its input, so nothing was typed.") from None
        with trio.move_on_after(seconds) as waiting:
            await _until_prompt(job, first + len(before))
        shown = as_shown(output.read(start)[1])
        if job.state != "running":
            return f"{shown.rstrip()}\n[{id} has ended.]"
        return (
            f"{shown.rstrip()}\n[No prompt yet. Read on with job_output.]"
            if waiting.cancelled_caught
            else shown
        )


def _keys(text: str) -> bytes:
    """Keys that edit or complete a line would make it differ from the one that the policies have read."""
    if text in _KEYS:
        return _KEYS[text]
    if _EDITING_KEY.search(text):
        raise ToolError("Input cannot hold tabs or control characters. For a key, send ^C or ^D alone.")
    if len(keys := f"{text}\n".encode()) > MAX_INPUT:
        raise ToolError(f"Input has at most {MAX_INPUT} bytes. Put longer text in a file.")
    return keys


async def _until_prompt(job: Job, start: int) -> None:
    seen = ""
    while job.state == "running":
        with trio.move_on_after(_QUIET):
            await job.ended.wait()
        earlier, seen = seen, job.call.trace.output.read(start)[1]
        if seen == earlier and seen.rpartition("\n")[2].strip():
            return
