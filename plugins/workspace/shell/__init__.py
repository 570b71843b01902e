"""Provides `shell` with this machine's processes, confined by bubblewrap."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from pathlib import Path

import attrs

from snaffle.kernel import Context, SnaffleError
from snaffle.services.credentials import Credentials
from snaffle.services.host import Host
from snaffle.services.shell import Command, Confinement, NotInstalled, Shell, Sink
from snaffle.support.reaper import reaped
from snaffle.support.threads import in_thread

_UNATTENDED = {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0"}
# Go, uv and npm refuse to run with a read-only cache.
_PRIVATE_TMP = {
    "TMPDIR": "/tmp",
    "GOCACHE": "/tmp/.cache/go",
    "UV_CACHE_DIR": "/tmp/.cache/uv",
    "npm_config_cache": "/tmp/.cache/npm",
}


class LocalShell:
    def __init__(self, ctx: Context, host: Host, credentials: Credentials) -> None:
        self._ctx, self._host, self._credentials = ctx, host, credentials
        self._temps: dict[str, Path] = {}
        self._root: tempfile.TemporaryDirectory[str] | None = None
        self._obstacle: list[str | None] = []
        """The answer to `cannot_confine`, once there is one."""
        ctx.defer(self._remove_temps)

    async def run(self, command: Command, output: Sink, errors: Sink | None = None) -> int:
        with self._ctx.call("command"), contextlib.ExitStack() as stack:
            try:
                return await self._run(stack, command, output, errors)
            except OSError as error:
                if error.errno == errno.E2BIG:
                    raise SnaffleError("The command is too long to run. Put its text in a file.") from None
                raise SnaffleError(f"Cannot run {command.argv[0]} in {command.workspace}: {error}") from None

    async def cannot_confine(self) -> str | None:
        if not self._obstacle:
            self._obstacle = [await self._probe()]
        return self._obstacle[0]

    async def _run(
        self, stack: contextlib.ExitStack, command: Command, output: Sink, errors: Sink | None
    ) -> int:
        from snaffle.plugins.workspace.shell import bubblewrap, process

        if any("\0" in word for word in command.argv):
            raise SnaffleError("A command cannot hold a NUL character.")
        workspace, cwd = command.workspace, command.cwd or command.workspace
        argv = [self._find(command.argv[0], workspace), *command.argv[1:]]
        environment = self._credentials.environment() | _UNATTENDED | {"PWD": str(cwd)}
        if not (confinement := command.confinement):
            argv = reaped(argv) if command.forks else argv
            return await process.run(argv, cwd, environment, output, errors, reaper=command.forks)
        temp = None if confinement.temp is None else self._temp(confinement.temp)
        if self._root:
            hidden = [*confinement.hidden, Path(self._root.name).resolve()]
            confinement = attrs.evolve(confinement, hidden=hidden)
        plan = bubblewrap.Plan(stack, workspace, confinement, temp)
        argv = [self._find("bwrap", workspace), *plan.arguments(cwd), *argv]
        environment |= _PRIVATE_TMP if temp else {}
        return await process.run(argv, Path("/"), environment, output, errors, descriptors=plan.descriptors)

    async def _probe(self) -> str | None:
        from snaffle.plugins.workspace.shell.seccomp import MACHINES

        if sys.platform != "linux" or os.uname().machine not in MACHINES:
            return "it needs Linux on x86-64 or ARM64"
        said = bytearray()
        try:
            trial = Command(["true"], Path("/var"), confinement=Confinement())
            status = await self.run(trial, said.extend)
        except NotInstalled:
            return "bubblewrap is not installed"
        except SnaffleError as error:
            return str(error)
        return f"bubblewrap does not work here ({said.decode(errors='replace').strip()})" if status else None

    def _find(self, program: str, workspace: Path) -> str:
        """An activated virtual environment puts a folder of the workspace first on the PATH."""
        writable = {workspace, self._host.workspace} - {Path("/")}
        fault = "is not installed"
        for folder in filter(os.path.isabs, os.get_exec_path()):
            if found := shutil.which(program, path=folder):
                places = (Path(found), Path(found).resolve(), Path(folder).resolve() / program)
                if writable.isdisjoint(parent for place in places for parent in place.parents):
                    return found
                fault = f"is only at {found}, in the workspace, where it is not trusted"
        raise NotInstalled(f"{program} {fault}.")

    def _temp(self, name: str) -> Path:
        self._root = self._root or tempfile.TemporaryDirectory(prefix="snaffle-", ignore_cleanup_errors=True)
        temp = self._temps.setdefault(name, Path(self._root.name, str(len(self._temps))))
        temp.mkdir(0o700, exist_ok=True)
        return temp

    async def _remove_temps(self) -> None:
        if self._root:
            await in_thread(self._root.cleanup)


def apply(ctx: Context, host: Host, credentials: Credentials) -> None:
    ctx.provide(Shell, LocalShell(ctx, host, credentials))
