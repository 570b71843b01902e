"""A program that runs its arguments, and then ends all that they started, in whichever session.

It does so early when its stdin closes. That is how Snaffle stops it, and what happens if Snaffle is killed.
A byte on its stdin asks the command to end, with SIGTERM.
Only Linux hands it the orphans. Elsewhere it ends the command's process group.
"""

import _thread
import os
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def reaped(argv: list[str], stdin: int | None = None) -> list[str]:
    """Return the command line that runs `argv` here. `stdin` is a descriptor that is passed to it."""
    return [sys.executable, "-I", "-S", __file__, "-" if stdin is None else str(stdin), *argv]


def _kill(pid: int, number: int = signal.SIGKILL) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def _end_orphans() -> None:
    try:
        os.waitpid(-1, os.WNOHANG)  # This raises if there are none, which is usual.
        while killed := [pid for pid in _children() if _kill(pid)]:
            for pid in killed:
                os.waitpid(pid, 0)
    except ChildProcessError:
        return


def _obey(command: int) -> None:
    while os.read(0, 1):
        _kill(-command, signal.SIGTERM)
    _kill(-command)
    _kill(command)


def _main(stdin: str, argv: list[str]) -> int:
    source = os.open(os.devnull, os.O_RDONLY) if stdin == "-" else int(stdin)
    os.set_inheritable(source, False)
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = os.posix_spawn(
        argv[0],
        argv,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, source, 0)],
        setpgroup=0,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these, and a child would inherit that.
    )
    _thread.start_new_thread(_obey, (command,))
    while (ended := os.wait())[0] != command:
        pass
    _kill(-command)
    _end_orphans()
    status = os.waitstatus_to_exitcode(ended[1])
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    os._exit(_main(sys.argv[1], sys.argv[2:]))
