"""`snaffle worker`: a harness that takes turns from a Temporal queue."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

import attrs
import click

from snaffle import aio
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import BAD_USAGE, INTERRUPTED, complain
from snaffle.cli.start import announce_plugins
from snaffle.cli.terminal import say, show_notice
from snaffle.harness import Harness
from snaffle.kernel import ConfigError
from snaffle.services.llm import Llm
from snaffle.services.store import reach_of


@click.command("worker")
@click.option("--temporal", required=True, metavar="HOST:PORT", help="The Temporal server.")
@click.option("--queue", default="snaffle", metavar="NAME", help="The task queue: snaffle.")
@click.option(
    "--concurrency", "-j", type=click.IntRange(1), default=16, metavar="N", help="Turns at a time: 16."
)
@click.option(
    "--grace", type=click.FloatRange(0), default=20, metavar="SECONDS", help="For turns to end on exit: 20."
)
@click.option("--shared-folder", is_flag=True, help="Allow the file or SQLite store: workers share a folder.")
@common_options
def command(
    options: Options, temporal: str, queue: str, concurrency: int, grace: float, shared_folder: bool
) -> None:
    """Take turns from a Temporal queue until stopped. If a worker dies, another resumes its turns."""

    def check(harness: Harness) -> None:
        reach = reach_of(harness.sessions.store)
        if reach == "process" or (reach == "machine" and not shared_folder):
            raise ConfigError(
                "Workers must share their sessions, or one would repeat the tool calls of another that died."
                " Set the row session-store to snaffle.plugins.postgres_store or, for the file or SQLite"
                " store on one machine, give --shared-folder."
            )
        announce_plugins(harness)
        say(f"model: {harness.kernel.get(Llm).resolve()}", dim=True)

    async def body() -> int:
        from snaffle.cluster.temporal import connect, make_worker

        async with aio.open_harness(**attrs.asdict(options), on_notice=show_notice) as harness:
            await harness.call(check)
            client = await connect(temporal)
            async with make_worker(client, harness, queue=queue, concurrency=concurrency, grace=grace):
                say(f"Taking turns from the queue {queue} at {temporal}.")
                return await asyncio.Future[int]()

    run_on_asyncio(body)


def run_on_asyncio(body: Callable[[], Awaitable[int]]) -> NoReturn:
    """What `run_command` is to trio: a signal cancels `body`, and a second one ends the process."""

    async def main() -> int:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(body())

        def interrupt() -> None:
            for number in signals:
                loop.add_signal_handler(number, os._exit, INTERRUPTED)
            say("Stopping. Interrupt again to exit at once.", dim=True)
            task.cancel()

        for number in (signals := (signal.SIGINT, signal.SIGTERM)):
            loop.add_signal_handler(number, interrupt)
        try:
            return await task
        except asyncio.CancelledError:
            return INTERRUPTED
        except Exception as error:
            complain(error)
            return BAD_USAGE

    sys.exit(asyncio.run(main()))
