"""The other end of `tests.forks`. It imports Snaffle and the modules in its arguments, and then forks.

Each message on its stdin, a socket, carries a link and three streams. The link brings what to run, and takes
back the program's process id and then its exit status.
"""

import atexit
import contextlib
import gc
import importlib
import io
import os
import pickle
import runpy
import signal
import socket
import sys
import types

MODULES = [
    "snaffle.aio",
    "snaffle.cli.batch",
    "snaffle.cli.run",
    "snaffle.cli.sessions",
    "snaffle.kernel.converter",
    "snaffle.kernel.tree.reading",
    "snaffle.plugins.models.wire.chat",
    "snaffle.plugins.models.wire.toolset",
    "docstring_parser",
    "httpcore2",
    "jsonschema_rs",
    "psycopg",
    "ruamel.yaml",
]


def preload():
    gc.disable()
    atexit.register(spare, shared := {})
    from snaffle.profiles import PROFILES

    for name in [*MODULES, *(row.name for row in PROFILES["default"] if not row.disabled), *sys.argv[1:]]:
        with contextlib.suppress(ImportError):  # A program that needs a missing extra will say so.
            importlib.import_module(name)
    if site := sys.modules.get("snaffle.plugins.web.site"):
        for name in site._templates().list_templates():
            site._templates().get_template(name)
    shared.update(sys.modules, cycle=shared)  # A frozen cycle is never freed.
    gc.freeze()  # A collection would write to every page, and so copy it.
    gc.enable()


def spare(shared):
    """Hide these modules from the interpreter's exit, which would copy every page to take them apart."""
    for name in shared.keys() - {"__main__", "builtins", "sys"}:
        sys.modules.pop(name, None)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve():
    """Return only in a program's process, with its request and its streams."""
    signal.signal(signal.SIGCHLD, reap)
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.detach()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request = fork_and_report(*descriptors)
            signal.signal(signal.SIGINT, on_interrupt)
            return request, descriptors[1:]
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_and_report(link, *streams):
    """Return the request in a new process. This one stays behind as its parent, to wait for it."""
    with socket.socket(fileno=link) as link:
        with link.makefile("rb") as file:
            request = pickle.load(file)
        if (pid := os.fork()) == 0:
            return request
        try:
            for stream in streams:
                os.close(stream)
            link.sendall(pid.to_bytes(4))
            link.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
        finally:
            os._exit(0)


def take_streams(streams):
    """Set the standard streams up as a new interpreter would."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        old, file = getattr(sys, name), open(number, "wb" if number else "rb", closefd=False)  # noqa: SIM115
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", name == "stderr" or file.isatty())
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def become(arguments, folder, environment, new_session):
    if new_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[:], sys.path[:0] = ["-m", *rest], [os.getcwd()]
            runpy._run_module_as_main(module)
        case ["-c", source, *rest]:
            sys.argv[:], sys.path[:0] = ["-c", *rest], [""]
            exec(source, vars(main))
        case [script, *_]:
            sys.argv[:], sys.path[:0] = arguments, [os.path.dirname(os.path.realpath(script))]
            runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]  # This folder.
    preload()
    request, streams = serve()
    take_streams(streams)
    become(*request)
