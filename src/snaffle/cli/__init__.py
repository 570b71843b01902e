"""The `snaffle` command. Each subcommand is a module with a `command`, imported only when it is used."""

import gc
from importlib import import_module

import click

COMMANDS = {
    "run": "Run one turn and print the answer.",
    "chat": "Hold a conversation in the terminal.",
    "web": "Serve the web UI.",
    "batch": "Run a file of prompts, here or on workers.",
    "worker": "Take turns from a Temporal queue.",
    "plugins": "List, check or start plugins.",
    "config": "Print the merged plugin tree.",
    "sessions": "Look into and manage sessions.",
    "tools": "List the tools, or run one with no model.",
    "mcp": "Offer the tools to an MCP client.",
    "auth": "Store providers' keys.",
}


class _Lazy(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        # Snaffle makes few cycles, and at the default of 700 the collector takes a fifth of a busy process.
        gc.set_threshold(20_000)
        return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"snaffle.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Lazy, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="snaffle")
def main() -> None:
    """An agent harness in which everything is a plugin."""
