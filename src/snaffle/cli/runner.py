"""Runs a command's body under trio, and turns signals and errors into exit statuses."""

import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from snaffle.cli.terminal import say
from snaffle.services.blame import describe

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


def complain(error: BaseException) -> None:
    say(f"error: {describe(error)}", fg="red")


def run_command(body: Callable[[], Awaitable[int | None]]) -> NoReturn:
    """Exit with the status that `body` returns, or with 2 if it raises.

    Ctrl-C or SIGTERM cancels it, so that plugins unload in order. A second one ends the process at once,
    even if a plugin is blocking the event loop.
    """

    async def main() -> int:
        scope, token = trio.CancelScope(), trio.lowlevel.current_trio_token()

        def interrupt(*_: object) -> None:
            for number in signals:
                signal.signal(number, lambda *_: os._exit(INTERRUPTED))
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
