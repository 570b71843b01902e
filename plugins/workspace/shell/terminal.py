"""A program that runs its arguments on a new terminal, types its stdin into that, and prints what it shows.

It runs where the command does, so a sandbox's terminal is the sandbox's own. Stderr is passed on as it is.
"""

import _thread
import contextlib
import fcntl
import os
import select
import signal
import struct
import sys
import termios

_SIZE = struct.pack("4H", 50, 500, 0, 0)
# A model reads lines, so programs should not draw a screen.
_PLAIN = {"TERM": "dumb", "PYTHON_BASIC_REPL": "1"}


def _copy(source: int, target: int) -> bool:
    """Copy one piece, and say whether more may come."""
    with contextlib.suppress(OSError):
        rest = piece = os.read(source, 65536)
        while rest:
            rest = rest[os.write(target, rest) :]
        return bool(piece)
    return False


def _main(argv: list[str]) -> int:
    errors = os.dup(2)
    command, terminal = os.forkpty()
    if not command:
        os.dup2(errors, 2)
        fcntl.ioctl(0, termios.TIOCSWINSZ, _SIZE)
        for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(argv[0], argv, os.environ | _PLAIN)
    (ended, ending), statuses = os.pipe(), []

    def type_input() -> None:
        while _copy(0, terminal):
            pass

    def wait() -> None:
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
        os.close(ending)

    _thread.start_new_thread(type_input, ())
    _thread.start_new_thread(wait, ())
    while ended not in select.select([terminal, ended], [], [])[0] and _copy(terminal, 1):
        pass
    os.read(ended, 1)
    for _ in range(100):  # What the command left running may never stop printing.
        if not (select.select([terminal], [], [], 0)[0] and _copy(terminal, 1)):
            break
    return 128 - statuses[0] if statuses[0] < 0 else statuses[0]


if __name__ == "__main__":
    os._exit(_main(sys.argv[1:]))
