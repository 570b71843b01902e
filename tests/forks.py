"""Starts a Python program as a fork of an interpreter that has already imported Snaffle.

`Popen` and `run` are those of `subprocess`. The program is a process of its own, with the given streams,
folder and environment, and it exits as any other. It only skips the imports, which are most of a short run.

Use `subprocess` itself where the start is what a test is about: what is imported and from where, or whether
two runs agree though their hash seeds differ. With SNAFFLE_NO_FORKS=1, every program starts that way.
"""

import atexit
import contextlib
import functools
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from subprocess import Popen as _Afresh

_CHECKER = ("pytest", "snaffle.testing.checker", "snaffle.testing.harness_stage")
_INTERACTIVE = ("genai_prices.data", "markdown_it", "pygments.lexers", "snaffle.plugins.workspace.undo")
PRELOADS = {
    "--temporal": ("snaffle.cli.worker", "snaffle.cluster.temporal"),
    "chat": (*_INTERACTIVE, "snaffle.cli.chat.screen"),
    "check": _CHECKER,
    "mcp": ("snaffle.plugins.mcp.serving", "snaffle.plugins.mcp.transports"),
    "pytest": _CHECKER,
    "web": (*_INTERACTIVE, "snaffle.plugins.web"),
}
"""More to import before forking, for a command line that has this word."""

_READ_AT_START = re.compile(r"PYTHON(?!UNBUFFERED|DONTWRITEBYTECODE)|LC_|LANG|TZ|LD_")
_FORKABLE = {"stdin", "stdout", "stderr", "cwd", "env", "text", "encoding", "start_new_session"}
_starting = threading.Lock()


def _start_up_settings(environment):
    return tuple(sorted(item for item in environment.items() if _READ_AT_START.match(item[0])))


_USUAL = _start_up_settings(os.environ)


@functools.cache
def _server(modules):
    """Return the socket of a fork server, which ends when this process does."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, Path(__file__).with_name("fork_server.py"), *modules]
    with theirs:
        server = _Afresh(command, stdin=theirs, stdout=subprocess.DEVNULL, env=dict(_USUAL))
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


class Popen(_Afresh):
    """Runs `[sys.executable, ...]`. If a fork could not honour the options, it starts afresh."""

    _link = None

    def __init__(self, args, **options):
        environment = dict(os.environ if options.get("env") is None else options["env"])
        self._forks = (
            args[0] == sys.executable
            and (args[1] in ("-m", "-c") or not str(args[1]).startswith("-"))
            and all(name in _FORKABLE for name, value in options.items() if value)
            and _start_up_settings(environment) == _USUAL
            and not os.environ.get("SNAFFLE_NO_FORKS")
        )
        folder = os.path.abspath(options.get("cwd") or ".")
        self._request = [*map(os.fspath, args[1:])], folder, environment, options.get("start_new_session")
        super().__init__(args, **options)

    def _execute_child(self, *arguments):
        if not self._forks:
            return super()._execute_child(*arguments)
        stdin, _, _, stdout, _, stderr = pipes = arguments[10:16]
        streams = [own if given == -1 else given for own, given in enumerate((stdin, stdout, stderr))]
        link, theirs = socket.socketpair()
        more = next((modules for word, modules in PRELOADS.items() if word in self.args), ())
        with _starting, theirs:
            socket.send_fds(_server(more), [b"."], [theirs.fileno(), *streams])
        self._close_pipe_fds(*pipes)
        link.sendall(pickle.dumps(self._request))
        self._link = link
        self.pid = self._receive()

    def _receive(self):
        number = self._link.recv(4)
        assert number, "the fork server has ended"
        return int.from_bytes(number, signed=True)

    def poll(self):
        return self._status(0) if self._forks else super().poll()

    def wait(self, timeout=None):
        if not self._forks:
            return super().wait(timeout)
        if self._status(timeout and max(timeout, 0)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status(self, timeout):
        if self.returncode is None:
            self._link.settimeout(timeout)
            with contextlib.suppress(BlockingIOError, TimeoutError):
                self.returncode = self._receive()
                self._link.close()
        return self.returncode


def run(args, *, input=None, capture_output=False, timeout=120, check=False, **options):
    if capture_output:
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with Popen(args, **options) as process:
        try:
            output, errors = process.communicate(input, timeout)
        finally:
            process.kill()
    done = subprocess.CompletedProcess(args, process.returncode, output, errors)
    if check:
        done.check_returncode()
    return done
