"""One process of a plugin: how it is started, what it prints, and why it ended."""

import codecs
import contextlib
import os
import re
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

import attrs
import trio

from snaffle.kernel import ConfigError, Context, SnaffleError
from snaffle.kernel.tree import Program
from snaffle.plugins.workspace.shell import process
from snaffle.process.link import GRACE, Link
from snaffle.services.agents import Agent
from snaffle.services.credentials import Credentials, MaskedStream
from snaffle.services.host import Notice, RunsOutside
from snaffle.services.sandbox import Runs, Sandbox
from snaffle.services.shell import Command, Shell, Sink
from snaffle.services.tools import Call

KEPT = 4000
"""Characters of a process's output that are shown at once, and that are kept to say why it ended."""

Launch = Callable[[int, Sink], Awaitable[int]]
"""Runs the process with a descriptor as its stdin, and returns its status. Cancelling it kills them all."""

_PACKAGE = Path(__file__).parents[1]
_CRASH = re.compile(r'  File "(.+)", line (\d+) in ')


def unconfined(ctx: Context, program: Program) -> Launch:
    """Return the way to run a plugin with the host's own rights, folder and environment."""
    argv, environment = _command(program), _environment_of(program)
    if environment:
        ctx.on(RunsOutside, lambda event: event.paths.append(environment))

    async def launch(stdin: int, output: Sink) -> int:
        return await process.run(argv, Path(), os.environ, output, None, reaper=True, stdin=stdin)

    return launch


def confined(program: Program, shell: Shell | None, sandbox: Sandbox | None, agent: Agent | None) -> Launch:
    """Return the way to run a plugin as the shell runs a command."""
    # Through `env`, as the shell takes no program of its own from the workspace, where this one may be.
    argv = ["env", *_command(program)]
    folders = [Path(sys.prefix), _environment_of(program), _PACKAGE, *_PACKAGE.iterdir()]
    if isinstance(program.source, Path) and program.origin.at("name").folder:
        folders.append(program.source.parent)
    shown = sorted({folder.resolve() for folder in folders if folder and folder.is_dir()})

    def refused(why: str) -> SnaffleError:
        return program.origin.at("process", "sandbox").error(f"the plugin cannot be confined, as {why}.")

    async def launch(stdin: int, output: Sink) -> int:
        if not (shell and sandbox):
            raise refused('the rows "shell" and "sandbox" of the default profile are not there')
        call: Call = Call("", "", "{}", agent, None, None)
        async with sandbox.confined(call, Runs()) as confinement:
            if confinement is None:
                raise refused(await shell.cannot_confine() or 'the sandbox\'s mode is "full"')
            confinement = attrs.evolve(confinement, shown=shown)
            command = Command(argv, sandbox.workspace(call), confinement=confinement, stdin=stdin)
            return await shell.run(command, output)

    return launch


def _command(program: Program) -> list[str]:
    python = program.process.python
    if python and not (python.is_file() and os.access(python, os.X_OK)):
        problem = f"there is no program at {python}. Name an interpreter, such as ./.venv/bin/python."
        raise program.origin.at("process", "python").error(problem)
    memory, tag = program.process.memory_bytes() or 0, sys.implementation.cache_tag if python else ""
    boot = [str(_PACKAGE / "process" / "boot.py"), str(memory), tag, *map(os.path.abspath, sys.path)]
    return [os.path.abspath(python) if python else sys.executable, "-P", "-u", *boot]


def _environment_of(program: Program) -> Path | None:
    """Return the virtual environment of the plugin's own interpreter, or else that file."""
    if not (python := program.process.python):
        return None
    folder = python.absolute().parent.parent
    return folder if (folder / "pyvenv.cfg").is_file() else python.absolute()


class Running:
    """A plugin's process, from its start until all that it started has gone."""

    def __init__(self, ctx: Context, launch: Launch, memory: str | None) -> None:
        self._ctx, self._launch, self._memory = ctx, launch, memory
        self._ours, self._theirs = socket.socketpair()
        self._scope = trio.CancelScope(shield=True)
        credentials = ctx.find(Credentials)
        self._masked = credentials.mask_stream() if credentials else MaskedStream()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._line = self._tail = ""
        self._why = ""
        self.link = Link(self._ours.fileno(), self.kill)
        self.started = False
        """Its owner sets this once it has been told all that it needs."""
        self.ended = trio.Event()
        self.refusal: ConfigError | None = None
        """Why it could not be started at all."""

    @property
    def ready(self) -> bool:
        """Whether it takes calls."""
        return self.started and not self._why

    @property
    def fate(self) -> str:
        """Why it ended, as a sentence. Empty until that is known."""
        return self._why and f"The process of {self._ctx.name} {self._why}."

    def kill(self, why: str) -> None:
        """End it now, with all that it has started. `why` goes on from "The process"."""
        self._why = self._why or why
        self._scope.cancel()

    def out_of_memory(self) -> None:
        """End it for a `MemoryError`, after which little can be relied on."""
        self.kill(f"ran out of memory{f' (its cap is {self._memory})' if self._memory else ''}")

    async def run(self) -> None:
        """Run it until it ends. If this is cancelled, it is asked to end, and is killed soon after."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._ask_to_end)
                nursery.start_soon(self.link.run)
                await self._wait()
                nursery.cancel_scope.cancel()
        finally:
            self.kill("has ended")
            self.link.close(f"{self.fate} The call's outcome is unknown: check before repeating it.")
            self._ours.close()
            self._theirs.close()
            self.ended.set()

    async def _wait(self) -> None:
        try:
            with self._scope:
                status = await self._launch(self._theirs.fileno(), self._print)
                self._print(b"\n")
                self._explain(status)
        except (SnaffleError, OSError) as error:
            self.refusal = error if isinstance(error, ConfigError) else None
            self.kill(f"could not go on: {str(error).removesuffix('.')}")

    async def _ask_to_end(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with contextlib.suppress(OSError):
                self._ours.shutdown(socket.SHUT_WR)
            self._scope.relative_deadline = GRACE if self.ready else 0

    def _explain(self, status: int) -> None:
        lines = self._tail.strip().splitlines()
        if "MemoryError" in self._tail[-200:]:
            self.out_of_memory()
        elif status - 128 in signal.valid_signals():
            crash = self._tail.rpartition("Fatal Python error")[2] if "Fatal Python" in self._tail else ""
            ours = (os.path.dirname(os.__file__), str(_PACKAGE))
            frames = (at for at in _CRASH.finditer(crash) if not at[1].startswith(ours))
            place = next((f" at {at[1]}:{at[2]}" for at in frames), "")
            cap = f". Its cap on memory is {self._memory}" if self._memory else ""
            self.kill(
                f"died of {signal.Signals(status - 128).name if status < 160 else 'a signal'}{place}{cap}"
            )
        else:
            self.kill(f"exited with status {status}{f' ({lines[-1][-300:]})' if lines and status else ''}")

    def _print(self, chunk: bytes) -> None:
        """Show whole lines to the user. Only a notice is masked and made safe for a terminal."""
        text = self._masked.feed(self._decoder.decode(chunk))
        self._tail = (self._tail + text)[-2 * KEPT :]
        lines, _, self._line = (self._line + text)[-KEPT:].rpartition("\n")
        if lines.strip() and "Fatal Python error" not in self._tail:  # `fate` will say that in one line.
            self._ctx.emit(Notice(f"{self._ctx.name}: {lines.rstrip()}"))
