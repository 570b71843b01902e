"""A server that is a program: starts it, keeps the end of what it prints, and leaves nothing of it behind."""

import codecs
import contextlib
import hashlib
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

import trio
from trio.lowlevel import FdStream

from snaffle.plugins.mcp.entry import Server, as_text
from snaffle.plugins.mcp.pipes import Broken, Streams, open_pipes
from snaffle.services.credentials import Credentials
from snaffle.services.host import Host
from snaffle.support.reaper import reaped

GRACE = 1.0
"""Seconds for each of: its input closing, SIGTERM and SIGKILL."""
KEPT = 2000
"""Characters of its latest output."""
ANCESTORS = "SNAFFLE_MCP_ANCESTORS"


class _Tail:
    """The end of what a server has printed on either stream, masked before it is cut."""

    def __init__(self, credentials: Credentials) -> None:
        self._text = ""
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {
            name: (decoder("replace"), credentials.mask_stream()) for name in ("stdout", "stderr")
        }

    def add(self, stream: str, chunk: bytes | bytearray) -> None:
        decoder, masked = self._streams[stream]
        self._text = (self._text + masked.feed(decoder.decode(chunk)))[-KEPT:]

    def end(self) -> str:
        return (self._text + "".join(masked.flush() for _, masked in self._streams.values())).strip()


@contextlib.asynccontextmanager
async def open_process(server: Server, credentials: Credentials, host: Host) -> AsyncIterator[Streams]:
    """Whatever this raises has the end of the program's output as a note."""
    tail = _Tail(credentials)
    try:
        async with _running(*_launch(server, credentials, host), tail) as (process, source, sink):
            with trio.CancelScope() as alive:
                async with open_pipes(
                    source, sink, lambda line: tail.add("stdout", line + b"\n"), alive.cancel
                ) as pipes:
                    yield pipes
        if alive.cancelled_caught:
            raise Broken(f"It exited with status {process.returncode}.")
    except Exception as error:
        if printed := tail.end():
            error.add_note(f"The end of its output:\n{printed}")
        if not server.cwd and str(_folder(server, host)) in printed:
            error.add_note('It runs in a folder of its own. Give it whole paths, or set its "cwd".')
        raise


def scripts(server: Server, host: Host) -> list[Path]:
    """Return the files that decide what runs: those that its command line names, and its `envFile`."""
    paths = [_folder(server, host) / word for word in _words(server, host)]
    paths += [server.envFile.absolute()] if server.envFile else []
    return [path for path in paths if os.path.isfile(path)]


def _folder(server: Server, host: Host) -> Path:
    """Not the workspace, where `npx` or `python -m` would run what a repository or a command put there."""
    return (server.cwd or host.home / "mcp").absolute()


def _words(server: Server, host: Host) -> list[str]:
    """Other clients do start a server in the workspace, so the paths that mean it are spelled out."""
    words = [os.path.expanduser(as_text(word)) for word in (server.command or "", *server.args)]
    relative = () if server.cwd else (".", "..")
    return [os.path.normpath(host.workspace / w) if w.partition("/")[0] in relative else w for w in words]


def _launch(server: Server, credentials: Credentials, host: Host) -> tuple[list[str], Path, dict[str, str]]:
    """Return the command line, the folder and the environment."""
    words, folder = _words(server, host), _folder(server, host)
    if not server.cwd:
        host.home.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    elif not folder.is_dir():
        raise Broken(f'Its "cwd", {folder}, is not a folder.')
    environment = credentials.environment() | {name: as_text(value) for name, value in server.env.items()}
    path = os.pathsep.join(filter(os.path.isabs, os.get_exec_path(environment)))
    if not (program := shutil.which(folder / words[0] if "/" in words[0] else words[0], path=path)):
        advice = ' Put its arguments under "args".' if " " in words[0] else " Give its whole path."
        raise Broken(f'There is no program "{words[0]}" that can be run.{advice}')
    mark = hashlib.sha256(ascii([server.command, server.args, server.env]).encode()).hexdigest()[:12]
    if mark in (ancestors := os.environ.get(ANCESTORS, "").split()):
        raise Broken("It is the command that started this process, and would go on starting itself.")
    environment[ANCESTORS] = " ".join([*ancestors, mark])
    return [str(program), *words[1:]], folder, environment


@contextlib.asynccontextmanager
async def _running(
    argv: list[str], folder: Path, environment: dict[str, str], tail: _Tail
) -> AsyncIterator[tuple[trio.Process, FdStream, FdStream]]:
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:

            def pipe(end: int) -> tuple[FdStream, int]:
                ends = os.pipe()
                theirs.callback(os.close, ends[1 - end])
                ours.callback((stream := FdStream(ends[end])).close)
                return stream, ends[1 - end]

            (sink, stdin), (source, stdout), (errors, stderr), (orders, lifeline) = map(pipe, (1, 0, 0, 1))
            process = await trio.lowlevel.open_process(
                reaped(argv, stdin),
                stdin=lifeline,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[stdin],
                cwd=folder,
                env=environment,
                start_new_session=True,  # With no terminal, it can neither write to the user's nor read it.
            )

        async def listen() -> None:
            with listening:
                async for chunk in errors:
                    tail.add("stderr", chunk)
                    await trio.sleep(len(chunk) / 10e6)  # A flood costs little.

        async def ended() -> bool:
            with trio.move_on_after(GRACE):
                await process.wait()
            return process.poll() is not None

        listening = trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            try:
                yield process, source, sink
            finally:
                with trio.CancelScope(shield=True):
                    sink.close()
                    if not await ended():
                        with contextlib.suppress(trio.BrokenResourceError):
                            await orders.send_all(b"!")
                        await ended()
                    orders.close()
                    await ended()
                listening.relative_deadline = GRACE / 2
