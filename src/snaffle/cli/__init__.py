"""The `snaffle` command. Each subcommand is a module with a `command`, imported only when it is used."""

import atexit
import gc
import os
import signal
import sys

import click

from snaffle.cli.groups import Lazy, stand_ins

COMMANDS = {
    "run": "Run one turn and print the answer.",
    "chat": "Hold a conversation in the terminal.",
    "web": "Serve the web UI.",
    "acp": "Be an editor's agent.",
    "batch": "Run a file of prompts, here or on workers.",
    "compare": "Compare the results of batches.",
    "worker": "Take turns from a Temporal queue.",
    "plugins": "List, check or start plugins.",
    "config": "Print the merged plugin tree.",
    "sessions": "Look into and manage sessions.",
    "tools": "List the tools, or run one with no model.",
    "mcp": "Serve the tools over MCP, or sign in to a server.",
    "doctor": "Check the set-up, and try a model.",
    "auth": "Store providers' keys.",
}


class _Main(Lazy):
    def invoke(self, ctx: click.Context) -> object:
        # Snaffle makes few cycles, and at the default of 700 the collector takes a fifth of a busy process.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)  # Collecting every module's objects would add a tenth to a short run.
        _prepare_streams()
        try:
            os.getcwd()
        except FileNotFoundError:
            raise click.UsageError("The current folder has been deleted. Change to another.") from None
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Outside a command's event loop: while it reads stdin, say.
            sys.exit(130)


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It is closed, and the next file opened would get its number.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # The locale may lack a character of an answer.


@click.group(
    cls=_Main, commands=stand_ins(COMMANDS), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="snaffle")
def main() -> None:
    """An agent harness in which everything is a plugin."""
