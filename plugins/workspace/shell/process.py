"""Runs one process, passes its output on, and leaves nothing of it behind."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import trio

from snaffle.services.shell import Sink
from snaffle.support.reaper import reaped
from snaffle.support.threads import in_thread

LINGER = 5
"""Seconds to wait for the pipes to close, in case something that could not be killed holds them."""
_PIPE, _WIDE_PIPE = 2**16, 2**20
"""Bytes that a pipe holds at first, and once a command has filled it. Each piece costs time to pass on."""


async def run(
    argv: Sequence[str],
    cwd: Path,
    environment: Mapping[str, str],
    output: Sink,
    errors: Sink | None,
    *,
    descriptors: Sequence[int] = (),
    reaper: bool = False,
    stdin: int | None = None,
    reports: tuple[BinaryIO, BinaryIO, Sink] | None = None,
) -> int:
    """Run a process, and return its exit status.

    With `reaper`, all that it starts is ended with it. Otherwise its process group is.
    `reports` is one more pipe to read: our end, the process's end, and what takes the bytes.
    """
    # Not trio.open_process, which starts it from a worker thread. Linux would take the end of that
    # thread for the death of the parent, and bubblewrap would kill the command.
    await trio.lowlevel.checkpoint()
    if reaper:
        argv, descriptors = reaped([*argv], stdin), [*descriptors, *([] if stdin is None else [stdin])]
    process = subprocess.Popen(
        argv,
        cwd=cwd,
        env=environment,
        stdin=subprocess.PIPE if reaper else subprocess.DEVNULL if stdin is None else stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if errors else subprocess.STDOUT,
        pass_fds=descriptors,
        start_new_session=True,  # With no terminal, it can neither prompt on the user's nor type into it.
    )
    pipes = [(process.stdout, output), (process.stderr, errors)]
    if reports:
        ours, theirs, sink = reports
        theirs.close()
        pipes.append((ours, sink))
    draining, failures = trio.CancelScope(shield=True), list[Exception]()

    async def relay(descriptor: int, sink: Sink) -> None:
        async with trio.lowlevel.FdStream(os.dup(descriptor)) as pipe:
            size = _PIPE
            while chunk := await pipe.receive_some(size):
                if len(chunk) == size == _PIPE and sys.platform == "linux":
                    size = _WIDE_PIPE
                    with contextlib.suppress(OSError):  # The user's allowance for pipes is used up.
                        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)
                try:
                    sink(bytes(chunk))
                except Exception as error:
                    failures.append(error)
                    sink = len
                    stop()

    async def drain() -> None:
        """The pipes close when the last process has gone, so this also waits for that."""
        with draining:
            async with trio.open_nursery() as relays:
                for pipe, sink in pipes:
                    if pipe and sink:
                        relays.start_soon(relay, pipe.fileno(), sink)

    async def wait() -> None:
        await in_thread(process.wait, abandon_on_cancel=True)

    def stop() -> None:
        if process.stdin:
            process.stdin.close()
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(drain)
            try:
                await wait()
            finally:
                stop()
                draining.relative_deadline = LINGER
                with trio.move_on_after(LINGER, shield=True):
                    if process.returncode is None:
                        await wait()
    finally:
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipe.close()
    if failures:
        raise failures[0]
    return 128 - process.returncode if process.returncode < 0 else process.returncode
