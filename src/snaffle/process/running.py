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

from snaffle.kernel import ConfigError, Context, Handle, SnaffleError
from snaffle.kernel.tree import Program, Tree
from snaffle.plugins.workspace.shell import LocalShell, process
from snaffle.process.link import GRACE, Link
from snaffle.services.agents import Agent
from snaffle.services.credentials import Credentials, MaskedStream
from snaffle.services.host import Host, Notice, RunsOutside
from snaffle.services.modes import ModeChanged
from snaffle.services.sandbox import Runs, Sandbox
from snaffle.services.shell import Command, Shell, Sink
from snaffle.services.tools import Call

KEPT = 4000
"""Characters of a process's output that are shown at once, and that are kept to say why it ended."""

Launch = Callable[[int, Sink], Awaitable[int]]
"""Runs the process with a descriptor as its stdin, and returns its status. Cancelling it kills them all."""

_PACKAGE = Path(__file__).parents[1]
_CRASH = re.compile(r'  File "(.+)", line (\d+) in ')


def launcher(ctx: Context, program: Program, agent: Agent | None, module: str) -> Launch:
    """Return the way to run the `main` of one of our modules, in the process that `program` asks for."""
    argv = _command(program, module)
    return _confined(ctx, program, argv, agent) if program.process.sandbox else _free(ctx, program, argv)


def is_read_only(ctx: Context, agent: Agent | None) -> bool:
    """Say whether the sandbox now keeps this agent's commands from writing."""
    return bool(agent and (sandbox := ctx.find(Sandbox)) and sandbox.mode(agent) == "read-only")


def on_new_rights(ctx: Context, agent: Agent | None, kill: Callable[[str], None]) -> Handle:
    """Call `kill` whenever the agent's commands gain or lose the right to write. A sandbox cannot change."""
    was = is_read_only(ctx, agent)

    def look(_: ModeChanged) -> None:
        nonlocal was
        if was != is_read_only(ctx, agent):
            was = not was
            kill("was stopped, as the session's mode has changed")

    return ctx.on(ModeChanged, look)


def _free(ctx: Context, program: Program, argv: list[str]) -> Launch:
    """Run it with the host's own rights, folder and environment."""
    if environment := _environment_of(program):
        ctx.on(RunsOutside, lambda event: event.paths.append(environment))

    async def launch(stdin: int, output: Sink) -> int:
        return await process.run(argv, Path(), os.environ, output, None, reaper=True, stdin=stdin)

    return launch


def _confined(ctx: Context, program: Program, argv: list[str], agent: Agent | None) -> Launch:
    """Run it as the shell runs a command."""
    shell, sandbox = _shell_and_sandbox(ctx)
    # Through `env`, as the shell takes no program of its own from the workspace, where this one may be.
    argv = ["env", *argv]
    folders = [Path(sys.prefix), _environment_of(program), _PACKAGE, *_PACKAGE.iterdir()]
    if isinstance(program.source, Path) and program.origin.at("name").folder:
        folders.append(program.source.parent)
    shown = sorted({folder.resolve() for folder in folders if folder and folder.is_dir()})

    def refused(why: str) -> SnaffleError:
        return program.origin.at("process", "sandbox").error(f"the plugin cannot be confined, as {why}.")

    async def launch(stdin: int, output: Sink) -> int:
        if not (shell and sandbox):
            raise refused('the rows "shell" and "sandbox" are not both active')
        call: Call = Call("", "", "{}", agent, None, None)
        async with sandbox.confined(call, Runs(always_confined=True)) as confinement:
            if confinement is None:
                raise refused(await shell.cannot_confine() or "the sandbox does not confine it")
            confinement = attrs.evolve(confinement, shown=shown)
            command = Command(argv, sandbox.workspace(call), confinement=confinement, stdin=stdin)
            return await shell.run(command, output)

    return launch


def _shell_and_sandbox(ctx: Context) -> tuple[Shell | None, Sandbox | None]:
    """Under a profile that has neither row, the process gets the default ones to itself.

    A row that is there but not active is never stood in for, as its config may be stricter.
    """
    shell, sandbox, tree = ctx.find(Shell), ctx.find(Sandbox), ctx.find(Tree)
    host, credentials = ctx.find(Host), ctx.find(Credentials)
    if shell or sandbox or not (tree and host and credentials):
        return shell, sandbox
    if any(row.id in ("shell", "sandbox") for row in tree.proposed):
        return None, None
    from snaffle.plugins.workspace.fs import LocalFs
    from snaffle.plugins.workspace.sandbox.policy import Config, Policy

    own = LocalShell(ctx, host, credentials)
    return own, Policy(ctx, Config(), host, LocalFs(), own, own.temps, tree)


def _command(program: Program, module: str) -> list[str]:
    python = program.process.python
    if python and not (python.is_file() and os.access(python, os.X_OK)):
        problem = f"there is no program at {python}. Name an interpreter, such as ./.venv/bin/python."
        raise program.origin.at("process", "python").error(problem)
    memory, tag = program.process.memory_bytes() or 0, sys.implementation.cache_tag if python else ""
    boot = [str(_PACKAGE / "process" / "boot.py"), module, str(memory), tag, *map(os.path.abspath, sys.path)]
    return [os.path.abspath(python) if python else sys.executable, "-P", "-u", *boot]


def _environment_of(program: Program) -> Path | None:
    """Return the virtual environment of the plugin's own interpreter, or else that file."""
    if not (python := program.process.python):
        return None
    folder = python.absolute().parent.parent
    return folder if (folder / "pyvenv.cfg").is_file() else python.absolute()


class Running:
    """A plugin's process, from its start until all that it started has gone."""

    def __init__(self, ctx: Context, launch: Launch, memory: str | None, *, quiet: bool = False) -> None:
        self._ctx, self._launch, self._memory, self._quiet = ctx, launch, memory, quiet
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
        crashed = "Fatal Python error" in self._tail  # `fate` will say that in one line.
        if lines.strip() and not (crashed or self._quiet):
            self._ctx.emit(Notice(f"{self._ctx.name}: {lines.rstrip()}"))
