"""Runs a command's body under trio, and turns signals and errors into exit statuses."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

import trio

from snaffle.cli.terminal import results, say
from snaffle.support.tracebacks import describe

DONE, FAILED, BAD_USAGE, PAUSED, INTERRUPTED = 0, 1, 2, 3, 130

PATIENCE = 2
"""Seconds after the Ctrl-C that stopped a turn, in which another is taken for the same wish."""

THREAD_GRACE = 5
"""Seconds that the process waits, once its work is done, for threads that plugins have left running."""


class CtrlC:
    """Lets a command keep Ctrl-C for a part of its work."""

    def __init__(self) -> None:
        self._scope: trio.CancelScope | None = None
        self._pressed = -math.inf

    @contextlib.contextmanager
    def stops_only(self) -> Iterator[trio.CancelScope]:
        """Ctrl-C cancels this block. If it does not end, a later one interrupts the command as usual."""
        with trio.CancelScope() as scope:
            self._scope = scope
            try:
                yield scope
            finally:
                self._scope = None

    def absorb(self, token: trio.lowlevel.TrioToken) -> bool:
        if scope := self._scope:
            self._scope, self._pressed = None, time.monotonic()
            token.run_sync_soon(scope.cancel)
        return time.monotonic() - self._pressed < PATIENCE


ctrl_c = CtrlC()


def complain(error: BaseException) -> None:
    """Print an error on stderr, with the lines of the user's code that led to it."""
    say(f"error: {describe(error)}", fg="red")


def run_command(
    body: Callable[[], Awaitable[int | None]], restore: Callable[[], None] = lambda: None
) -> NoReturn:
    """Exit with the status that `body` returns, or with 2 if it raises.

    Ctrl-C, SIGTERM or a hang-up cancels it, so that plugins unload in order. A second Ctrl-C or SIGTERM
    ends the process at once, even if a plugin blocks the event loop, once `restore` has reset the terminal.
    """
    # Under nohup a hang-up is ignored, and stays so.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    reminder = _later(PATIENCE, lambda: say("Still stopping. Interrupt again to exit at once.", dim=True))

    def force(*_: object) -> None:
        restore()
        os._exit(INTERRUPTED)

    def stop_being_patient() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, force)
        signal.signal(signal.SIGHUP, lambda *_: None)  # A terminal that closes can send two.

    async def main() -> int:
        scope, token = trio.CancelScope(), trio.lowlevel.current_trio_token()

        def interrupt(received: int, _: object) -> None:
            if received == signal.SIGINT and ctrl_c.absorb(token):
                return
            stop_being_patient()
            token.run_sync_soon(scope.cancel)
            reminder.start()

        for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
            signal.signal(number, interrupt)
        background = trio.lowlevel.current_statistics().tasks_living
        status = INTERRUPTED
        try:
            with scope:
                status = await body() or DONE
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), results().fileno())
            status = FAILED
        except Exception as error:
            complain(error)
            status = BAD_USAGE
        stop_being_patient()
        await trio.lowlevel.checkpoint()
        if trio.lowlevel.current_statistics().tasks_living > background:
            # The kernel has named a task that will not end, and trio would wait for it forever.
            results().flush()
            os._exit(status)
        return status

    status = trio.run(main)
    reminder.cancel()
    if _lingering():
        _later(THREAD_GRACE, lambda: _leave_threads(status)).start()
    sys.exit(status)


def _later(seconds: float, act: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, act)
    timer.daemon = True
    return timer


def _lingering() -> list[str]:
    """Name the threads that Python would wait for at exit."""
    return [
        each.name for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()
    ]


def _leave_threads(status: int) -> None:
    if names := _lingering():
        try:
            say(f"A plugin left a thread running: {', '.join(names)}. Stop it with ctx.defer().", fg="yellow")
            results().flush()
        finally:
            os._exit(status)
