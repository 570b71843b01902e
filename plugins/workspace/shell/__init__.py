"""Provides `shell` with this machine's processes, confined by bubblewrap."""

import contextlib
import errno
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import attrs
import trio

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.workspace.shell.temps import Temps
from snaffle.services.credentials import Credentials
from snaffle.services.host import Host
from snaffle.services.shell import Command, Confinement, NotInstalled, PrivateTmp, Shell, Sink
from snaffle.support.threads import in_thread

_UNATTENDED = {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0"}
# Go, uv and npm refuse to run with a read-only cache.
_PRIVATE_TMP = {
    "TMPDIR": "/tmp",
    "GOCACHE": "/tmp/.cache/go",
    "UV_CACHE_DIR": "/tmp/.cache/uv",
    "npm_config_cache": "/tmp/.cache/npm",
}
_BLOCKED = re.compile("Operation not permitted|Permission denied|[Nn]o permissions|namespace")
_REMEDY = (
    ". On Ubuntu 24.04 and later, AppArmor blocks it until /usr/bin/bwrap has a profile that allows `userns`."
    " Docker blocks it unless the container has `--security-opt seccomp=unconfined --security-opt"
    " apparmor=unconfined --security-opt systempaths=unconfined`. docs/sandbox.md has the steps"
)


class LocalShell:
    """Implements `Shell` with this machine's processes."""

    def __init__(self, ctx: Context, host: Host, credentials: Credentials) -> None:
        self._ctx, self._host, self._credentials = ctx, host, credentials
        self._obstacle: list[str | None] = []
        """The answer to `cannot_confine`, once there is one."""
        self.temps = Temps(lambda: not self._find_obstacle())
        ctx.defer(self.temps.aclose)

    async def run(self, command: Command, output: Sink, errors: Sink | None = None) -> int:
        """Run a command under bubblewrap if it has a confinement, and otherwise under the reaper."""
        if any("\0" in word for word in command.argv):
            raise SnaffleError("A command cannot hold a NUL character.")
        with self._ctx.call("command"):
            try:
                command = self._on_terminal(command) if command.terminal else command
                if command.confinement:
                    return await self._run_confined(command, command.confinement, output, errors)
                return await self._run_freely(command, output, errors)
            except OSError as error:
                if error.errno == errno.E2BIG:
                    raise SnaffleError("The command is too long to run. Put its text in a file.") from None
                raise SnaffleError(f"Cannot run {command.argv[0]} in {command.workspace}: {error}") from None

    async def cannot_confine(self) -> str | None:
        """Try a sandbox once, and say what went wrong."""
        return self._obstacle[0] if self._obstacle else await in_thread(self._find_obstacle)

    def _on_terminal(self, command: Command) -> Command:
        """The program goes as text, since a sandbox may not see Snaffle's files."""
        source = Path(__file__).with_name("terminal.py").read_text()
        python = [os.path.realpath(sys.executable), "-I", "-S", "-c", source]
        program = self._find(command.argv[0], command.workspace)
        return attrs.evolve(command, argv=[*python, program, *command.argv[1:]])

    async def _run_freely(self, command: Command, output: Sink, errors: Sink | None) -> int:
        from snaffle.plugins.workspace.shell import process

        cwd = command.cwd or command.workspace
        argv = [self._find(command.argv[0], command.workspace), *command.argv[1:]]
        environment = self._environment(cwd, network=True)
        return await process.run(
            argv, cwd, environment, output, errors, reaper=command.forks, stdin=command.stdin
        )

    async def _run_confined(
        self, command: Command, confinement: Confinement, output: Sink, errors: Sink | None
    ) -> int:
        from snaffle.plugins.workspace.shell import process

        temp = None if confinement.temp is None else self.temps.folder(confinement.temp)
        if self.temps.root:
            confinement = attrs.evolve(confinement, hidden=[*confinement.hidden, self.temps.root])
        environment = self._environment(command.cwd or command.workspace, network=False)
        environment |= _PRIVATE_TMP if temp else {}
        stack, (ours, theirs) = contextlib.ExitStack(), os.pipe()
        with open(ours, "rb") as reading, open(theirs, "wb") as writing:
            try:
                argv, descriptors = await in_thread(
                    self._prepare, stack, command, confinement, temp, environment, theirs
                )
                reports = reading, writing, _paths_to(confinement.on_folder)
                return await process.run(
                    argv,
                    Path("/"),
                    environment,
                    output,
                    errors,
                    descriptors=descriptors,
                    reports=reports,
                    stdin=command.stdin,
                )
            finally:
                with trio.CancelScope(shield=True):
                    await in_thread(stack.close)

    def _prepare(
        self,
        stack: contextlib.ExitStack,
        command: Command,
        confinement: Confinement,
        temp: Path | None,
        environment: dict[str, str],
        reports: int,
    ) -> tuple[list[str], list[int]]:
        """Return the command line that runs a command in its sandbox, and the descriptors that it needs."""
        from snaffle.plugins.workspace.shell.bubblewrap import Plan

        workspace, cwd, git = command.workspace, command.cwd or command.workspace, ""
        program, bwrap = self._find(command.argv[0], workspace), self._find("bwrap", workspace)
        if confinement.git_folders:
            with contextlib.suppress(NotInstalled):
                git = self._find("git", workspace)
        plan = Plan(stack, workspace, confinement, temp)
        arguments = plan.with_warden(cwd, environment, git, reports) if command.forks else plan.alone(cwd)
        return [bwrap, *arguments, program, *command.argv[1:]], plan.descriptors

    def _environment(self, cwd: Path, *, network: bool) -> dict[str, str]:
        return self._credentials.environment(network=network) | _UNATTENDED | {"PWD": str(cwd)}

    def _find_obstacle(self) -> str | None:
        self._obstacle = self._obstacle or [self._probe()]
        return self._obstacle[0]

    def _probe(self) -> str | None:
        from snaffle.plugins.workspace.shell.seccomp import MACHINES

        if sys.platform != "linux" or os.uname().machine not in MACHINES:
            return "it needs Linux on x86-64 or ARM64"
        trial = Command(["bash", "-c", "command -p mkdir /dev/shm/trial"], Path("/var"))
        try:
            with contextlib.ExitStack() as stack, open(os.devnull, "wb") as reports:
                argv, passed = self._prepare(
                    stack, trial, Confinement(on_folder=id), None, {}, reports.fileno()
                )
                ran = subprocess.run(
                    argv, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=passed, check=False
                )
        except NotInstalled:
            return "bubblewrap is not installed"
        except OSError as error:
            return f"bubblewrap cannot be started ({error})"
        if not ran.returncode:
            return None
        said = ran.stderr.decode(errors="replace").strip()
        return f"bubblewrap does not work here ({said}){_REMEDY if _BLOCKED.search(said) else ''}"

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


def _paths_to(take: Callable[[Path], object] | None) -> Sink:
    """Return a sink for paths that each end in a NUL."""
    pending = b""

    def sink(chunk: bytes) -> None:
        nonlocal pending
        *paths, pending = (pending + chunk).split(b"\0")
        for path in paths:
            if take:
                take(Path(os.fsdecode(path)))

    return sink


def apply(ctx: Context, host: Host, credentials: Credentials) -> None:
    """Provide `Shell`, and the `PrivateTmp` of its sandboxes."""
    shell = LocalShell(ctx, host, credentials)
    ctx.provide(PrivateTmp, shell.temps)
    ctx.provide(Shell, shell)
