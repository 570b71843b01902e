"""`snaffle plugins check`: property-tests a plugin's lifecycle."""

import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from snaffle.cli.runner import BAD_USAGE, FAILED, INTERRUPTED, complain
from snaffle.cli.terminal import say
from snaffle.harness import find_home
from snaffle.services.control import clean
from snaffle.testing import call


class _Object(click.ParamType[dict[str, Any]]):
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        try:
            parsed = json.loads(value)
        except ValueError as error:
            self.fail(f"{value} is not JSON: {error}.", param, ctx)
        if not isinstance(parsed, dict):
            self.fail(f'{value} is not an object, such as {{"name": "Ada"}}.', param, ctx)
        return parsed


@click.command()
@click.argument("plugin")
@click.option("--config", type=_Object(), help="The plugin's config.")
@click.option(
    "--call",
    "calls",
    type=(str, _Object()),
    multiple=True,
    metavar="TOOL JSON",
    help="Really call this tool.",
)
@click.option("--replaces", metavar="ROW", help="The row that it takes the place of, such as session-store.")
@click.option("--patch", "patches", multiple=True, metavar="FILE", help="Add other plugins that it needs.")
@click.option(
    "--profile",
    default="minimal",
    metavar="NAME",
    help="minimal (the default), default, or none: a bare kernel.",
)
@click.option("--process", is_flag=True, help="Run it in a process of its own.")
@click.option("--sequences", default=20, type=click.IntRange(0), help="How many random sequences to add.")
def command(plugin: str, calls: list[tuple[str, dict[str, Any]]], **options: Any) -> None:
    """Load, use and unload PLUGIN (a path or a module) in many orders, and report what it leaks."""
    if options["profile"] == "none":
        options["profile"] = None
    # Or Hypothesis would leave its cache in the current folder.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(find_home() / "hypothesis"))
    gc.unfreeze()  # Hypothesis asks the collector who holds trio's generator, and warns if it finds nobody.
    try:
        from snaffle.testing import CheckFailed, check_plugin
    except Exception as error:
        complain(error)
        sys.exit(BAD_USAGE)
    try:
        made = [call(tool, **arguments) for tool, arguments in calls]
        report = check_plugin(Path(plugin) if os.path.exists(plugin) else plugin, calls=made, **options)
    except CheckFailed as failure:
        click.echo(clean(f"{plugin} failed: {failure}"))
        os._exit(FAILED)  # Python would wait for a leaked thread.
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        complain(error)
        sys.exit(BAD_USAGE)
    click.echo(clean(f"{plugin} passed {report.sequences} sequences, unloaded at {report.waits} waits."))
    if report.uncalled:
        say(f"Not called: {', '.join(report.uncalled)}. To check a tool's calls too, add --call TOOL JSON.")
