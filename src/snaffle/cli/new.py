"""`snaffle plugins new`: a working plugin to start from, with its patch and its test."""

import re
import shlex
from pathlib import Path

import click

from snaffle.profiles import PROFILES
from snaffle.services.control import clean

_PLUGIN = '''\
"""A Snaffle plugin. What `apply` registers is taken away again when the plugin unloads."""

import attrs

from snaffle import Tools, tool


@attrs.frozen
class Config:
    greeting: str = "Hello"


def apply(tools: Tools, config: Config) -> None:
    @tool
    async def greet(name: str) -> str:
        """Greet someone by name.

        Args:
            name: The name to greet.
        """
        return f"{config.greeting}, {name}!"

    tools.register(greet)
'''

_PATCH = """\
- insert:
    - id: "{row}"
      name: ./{module}.py
      config:
        greeting: Hi
"""

_TEST = """\
from pathlib import Path

import trio

from snaffle import open_harness
from snaffle.services.log import ToolResult
from snaffle.testing import ScriptedModel, call

PATCH = Path(__file__).with_name("patch.yml")


def test_the_model_gets_the_configured_greeting(tmp_path):
    model = ScriptedModel([call("greet", name="Ada"), "Done."])
    events = []

    async def turn():
        async with open_harness(
            profile="minimal", patches=[PATCH], plugins=[model], model=model.name, home=tmp_path
        ) as harness:
            agent = await harness.agent()
            await agent.run("Greet Ada.", on_event=events.append)

    trio.run(turn)
    [result] = [event for event in events if isinstance(event, ToolResult)]
    assert result.content[0].text == "Hi, Ada!"
"""


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--runtime", type=click.Choice(["trio", "asyncio"]), default="trio", help="What it runs on.")
@click.option("--process", is_flag=True, help="Run it in a process of its own.")
def command(folder: Path, runtime: str, process: bool) -> None:
    """Write a plugin, its patch and its test into FOLDER, which also gives the plugin its name."""
    module = re.sub(r"\W+", "_", folder.resolve().name).strip("_")
    row = module.replace("_", "-")
    if not module:
        raise click.BadParameter("its name needs a letter or a digit.", param_hint="FOLDER")
    if any(row == taken.id for rows in PROFILES.values() for taken in rows):
        raise click.BadParameter(
            f'a built-in row is called "{row}". Choose another name.', param_hint="FOLDER"
        )
    marker = 'runtime = "asyncio"\n\n' if runtime == "asyncio" else ""
    files = {
        folder / f"{module}.py": _PLUGIN.replace("\n@attrs.frozen", f"{marker}\n@attrs.frozen"),
        folder / "patch.yml": _PATCH.format(row=row, module=module)
        + ("      process: true\n" if process else ""),
        folder / f"test_{module}.py": _TEST,
    }
    if taken := [path for path in files if path.exists()]:
        raise click.BadParameter(f"{taken[0]} is there already, so nothing was written.", param_hint="FOLDER")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, "utf-8")
    except OSError as error:
        raise click.BadParameter(
            f"cannot write in {folder}: {error.strerror}.", param_hint="FOLDER"
        ) from None
    plugin, patch, test = (shlex.quote(str(path)) for path in files)
    click.echo(
        clean(
            f"Wrote {plugin}, {patch} and {test}. Next:\n"
            f'  snaffle run --patch {patch} "Use the greet tool to greet Ada."\n'
            f"  pytest {test}\n"
            f"  snaffle plugins check {plugin}{' --process' if process else ''}"
        )
    )
