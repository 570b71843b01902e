"""`snaffle web`: the web UI."""

import functools
import os
import sys
import threading

import click
import trio

from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import run_command
from snaffle.cli.start import announce_plugins
from snaffle.profiles import INTERACTIVE
from snaffle.services.web import Web


@click.command("web")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=3080, metavar="N", help="3080. 0 is any free one."
)
@click.option("--no-open", is_flag=True, help="Do not open a browser.")
@common_options
def command(options: Options, port: int, no_open: bool) -> None:
    """Serve the web UI on 127.0.0.1, and print its address."""
    from snaffle.plugins import web

    async def body() -> None:
        # Not a row, so that no patch and no click can take away the means to undo it.
        server = functools.partial(web.apply, config=web.Config(port))
        async with options.open([server], enable=INTERACTIVE, hot_reload=True) as harness:
            announce_plugins(harness)
            service = harness.kernel.get(Web)
            click.echo(service.url)
            if not no_open and _has_desktop():
                import webbrowser

                threading.Thread(target=webbrowser.open, args=[service.single_use_url()], daemon=True).start()
            await trio.sleep_forever()

    run_command(body)


def _has_desktop() -> bool:
    """Without one, a text browser would take over the terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
