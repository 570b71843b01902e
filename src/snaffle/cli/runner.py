"""Runs a command's body under trio, and turns signals and errors into exit statuses."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

import trio

from snaffle.cli.terminal import say
from snaffle.services.blame import describe

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130

PATIENCE = 2
"""Seconds after the Ctrl-C that stopped a turn, in which another is taken for the same wish."""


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
    say(f"error: {describe(error)}", fg="red")


def run_command(
    body: Callable[[], Awaitable[int | None]], restore: Callable[[], None] = lambda: None
) -> NoReturn:
    """Exit with the status that `body` returns, or with 2 if it raises.

    Ctrl-C or SIGTERM cancels it, so that plugins unload in order. A second one ends the process at once,
    even if a plugin is blocking the event loop, after `restore` has put the terminal right.
    """

    async def main() -> int:
        scope, token = trio.CancelScope(), trio.lowlevel.current_trio_token()

        def force(*_: object) -> None:
            restore()
            os._exit(INTERRUPTED)

        def interrupt(received: int, _: object) -> None:
            if received == signal.SIGINT and ctrl_c.absorb(token):
                return
            for number in signals:
                signal.signal(number, force)
            token.run_sync_soon(scope.cancel)

        for number in (signals := (signal.SIGINT, signal.SIGTERM)):
            signal.signal(number, interrupt)
        background = trio.lowlevel.current_statistics().tasks_living
        status = INTERRUPTED
        try:
            with scope:
                status = await body() or DONE
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            status = FAILED
        except Exception as error:
            complain(error)
            status = BAD_USAGE
        await trio.lowlevel.checkpoint()
        if trio.lowlevel.current_statistics().tasks_living > background:
            # The kernel has named a task that will not end, and trio would wait for it forever.
            sys.stdout.flush()
            os._exit(status)
        return status

    sys.exit(trio.run(main))
