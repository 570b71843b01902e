"""The first process in a sandbox. It starts the command, and does for it what mounts cannot.

- `landlock` keeps the host's sockets and hidden files out of reach.
- `watch` notices when a protection drops. The warden then exits, which kills all else in the sandbox.
- `folders` makes and renames folders for the command, and lets harmless changes to git's config through.
- `sockets` gives the command Unix sockets of its own, where Landlock is too old for that.

This package is mounted in the sandbox under the name `warden`, and starts before every command. So it uses
relative imports, and only those modules of the standard library that load quickly.
"""

# ruff: noqa: TID251

import _thread
import marshal
import os
import select
import sys

from . import landlock
from .calls import intercept, receive
from .folders import Folders
from .linux import check, libc
from .sockets import Sockets
from .watch import Watch

ENDED, REFUSED, NOT_STARTED = 137, 1, 126
"""Exit statuses."""

_PR_SET_DUMPABLE = 4
_SIGKILL, _SIGPIPE, _SIGXFSZ = 9, 13, 25
_ending = _thread.allocate_lock()


def main() -> None:
    """Run the command in `sys.argv[2:]`, under the orders in the descriptor `sys.argv[1]`."""
    with open(int(sys.argv[1]), "rb") as file:
        orders = marshal.load(file)
    check(libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0))  # The command must not reach our memory or descriptors.
    kept = {0, 1, 2, orders["reports"], *orders["configs"].values()}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in kept:
            libc.close(descriptor)
        elif descriptor > 2:
            os.set_inheritable(descriptor, False)
    readable = landlock.readable_folders(orders["open"])
    watch = Watch(orders["protected"], [path for path in orders["hidden"] if path.startswith(readable)])
    _end_if(watch.dropped())
    started, ready = list[int](), _thread.allocate_lock()

    def start() -> None:
        """Landlock and seccomp bind one thread and its children, so the main thread stays free."""
        try:
            landlock.restrict(orders["hidden"], orders["open"], orders["guard_sockets"])
            started.append(intercept(orders["filter"], orders["calls"]) if orders["filter"] else -1)
            # Python ignores these signals, and a child would inherit that.
            argv, signals = sys.argv[2:], (_SIGPIPE, _SIGXFSZ)
            started.append(os.posix_spawn(argv[0], argv, orders["environment"], setsigdef=signals))
        except Exception as error:
            _exit(NOT_STARTED, f"The sandbox could not start the command: {error}")
        ready.release()

    def reap() -> None:
        while (ended := os.wait())[0] != command:
            pass
        _ending.acquire()
        status = os.waitstatus_to_exitcode(ended[1])
        if folders.refusal:  # Git may ignore a failure to save its config.
            _exit(status if status > 0 else REFUSED, folders.refusal)
        os._exit(128 - status if status < 0 else status)

    def serve() -> None:
        poll, sockets = select.poll(), Sockets()
        names = {number: name for name, number in orders["calls"].items()}
        poll.register(listener, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            if not (call := receive(listener, names)):
                continue
            if call.name == "connect":
                _thread.start_new_thread(sockets.connect, (call,))
            elif call.name == "bind":
                sockets.bind(call)
            else:
                folders.answer(call)

    ready.acquire()
    _thread.start_new_thread(start, ())
    ready.acquire()
    listener, command = started
    folders = Folders(orders["calls"]["renameat2"], orders["reports"], orders["configs"], orders["git"])
    _thread.start_new_thread(reap, ())
    if listener >= 0:
        _thread.start_new_thread(serve, ())
    _end_if(watch.wait())


def _end_if(dropped: str | None) -> None:
    if dropped:
        _ending.acquire()  # The command's death must not make the warden exit before it has said why.
        libc.kill(-1, _SIGKILL)
        _exit(
            ENDED,
            f"The sandbox ended this command, as {dropped} was made, moved or replaced while it ran,"
            " and could no longer be kept from it. Run the command again.",
        )


def _exit(status: int, message: str) -> None:
    try:
        os.write(2, os.fsencode(f"\n[{message}]\n"))
    finally:
        os._exit(status)
