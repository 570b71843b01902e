"""`snaffle tools`: list the tools, and run one with no model."""

import sys

import click
import msgspec

from snaffle.cli import approve
from snaffle.cli.groups import ListByDefault
from snaffle.cli.options import Options, common_options
from snaffle.cli.progress import show_output
from snaffle.cli.runner import DONE, FAILED, run_command
from snaffle.cli.start import decode_text
from snaffle.cli.terminal import keep_stdout, print_json, say, show
from snaffle.kernel import ConfigError, suggest
from snaffle.services.content import Text
from snaffle.services.control import clean
from snaffle.services.tools import Listing
from snaffle.services.tools.call import BACKGROUND
from snaffle.services.tools.schemas import storable


@click.group("tools", cls=ListByDefault)
def command() -> None:
    """List the tools, or run one with no model."""


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a tool.")
@common_options
def list_tools(options: Options, as_json: bool) -> None:
    """Show each tool's owner and schema, and why any is hidden from the model."""

    async def body() -> None:
        async with options.open(allow_waiting=True) as harness:
            listings = harness.tools.list()
            for listing in listings:
                if as_json:
                    print_json(msgspec.structs.asdict(listing.schema) | {"hidden": listing.hidden})
                else:
                    _show(listing)
            if all(listing.hidden for listing in listings):
                say("The model is offered no tools.")
            patched_off = [
                row for row in harness.tree.rows if row.disabled and "disabled" in row.origin.inner
            ]
            idle = [f"{row.id} (disabled)" for row in patched_off]
            idle += [f"{each.name} ({each.state})" for each in harness.kernel.plugins() if not each.active]
            if idle:
                say(f"Not running, so any tools of theirs are missing: {', '.join(idle)}.", dim=True)

    keep_stdout()
    run_command(body)


def _show(listing: Listing) -> None:
    schema = listing.schema
    show(f"{click.style(schema.name, bold=True)}  from {clean(listing.owner)}")
    if listing.hidden:
        show(f"  Hidden. {clean(listing.hidden)}", fg="yellow")
    for line in clean(schema.description).splitlines():
        show(f"  {line}")
    parameters = msgspec.json.format(msgspec.json.encode(schema.parameters).decode(), indent=0)
    show(f"  {clean(parameters)}\n", dim=True)


@command.command("call")
@click.argument("name")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result, with decisions and timings.")
@common_options
def call_tool(options: Options, name: str, arguments: str, as_json: bool) -> None:
    """Run a tool through the whole pipeline, with no model. JSON holds its arguments, or is - for stdin."""
    try:
        data = sys.stdin.buffer.read() if arguments == "-" else arguments.encode(errors="surrogateescape")
        values = msgspec.json.decode(decode_text(data, "The JSON"), type=dict[str, object])
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"""The arguments must be like '{{"name": "Ada"}}': {error}.""") from None
    if values.get(BACKGROUND) is True:
        raise click.UsageError(f"A job would end with this command. Leave {BACKGROUND} out.")

    async def body() -> int:
        async with options.open(plugins=[approve.apply, show_output]) as harness:
            if name not in (names := [each.tool.name for each in harness.tools.list() if not each.hidden]):
                raise ConfigError(f'There is no tool named "{name}".{suggest(name, names)}')
            result = await harness.tools.call(name, values)
            if as_json:
                print_json(msgspec.structs.replace(result, value=storable(result.value)))
                return FAILED if result.is_error else DONE
            for made in result.decisions:
                say(f"{made.stage}: {made.verdict} by {made.by}. {made.reason}".strip(), dim=True)
            parts = [
                each.text if isinstance(each, Text) else f"[{each.media_type}, {len(each.data):,} bytes]\n"
                for each in result.content
            ]
            show(clean("".join(parts)).removesuffix("\n"))
            return FAILED if result.is_error else DONE

    keep_stdout()
    run_command(body)
