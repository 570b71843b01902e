"""`snaffle auth`: keeps providers' keys in an owner-only file. It loads no plugins, and prints no key."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from snaffle.cli.runner import BAD_USAGE, complain
from snaffle.harness import find_home
from snaffle.kernel import ConfigError, suggest
from snaffle.plugins.core.credentials import KeyFile
from snaffle.plugins.models.providers.settings import BUILT_IN
from snaffle.services.credentials import variable_of

_MAX_KEY = 16 * 1024


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Store providers' keys. A key in the environment comes before a stored one.

    NAME is a built-in provider, such as deepseek, or a key's variable, such as OPENROUTER_API_KEY.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_keys)


@command.command("list")
def list_keys() -> None:
    """Say which keys are set, and where."""
    with _key_file() as file:
        stored = file.read()
    names = {variable_of(name): name for name in BUILT_IN}
    for variable in {**names, **stored}:
        places = ["environment"] * _in_environment(variable) + ["stored"] * (variable in stored)
        place = "environment, which hides the stored key" if len(places) > 1 else "".join(places)
        click.echo(f"{names.get(variable, ''):<11} {variable:<20} {place or 'not set'}")


@command.command("set")
@click.argument("name")
@click.argument("extra", nargs=-1, metavar="")
def set_key(name: str, extra: tuple[str, ...]) -> None:
    """Store a key. It is asked for, or read from standard input."""
    with _key_file() as file:
        variable = _variable(name)
        if extra:
            raise ConfigError(f"Shells remember a key on the command line. Run: snaffle auth set {name}")
        if sys.stdin.isatty():
            key = click.prompt(f"Key for {name}", hide_input=True, err=True)
        elif len(data := sys.stdin.buffer.read(_MAX_KEY + 1)) > _MAX_KEY:
            raise ConfigError(f"That is not a key: it is longer than {_MAX_KEY // 1024} KB.")
        else:
            key = data.decode("utf-8-sig", "replace")
        file.set(variable, key)
    click.echo(f"Stored {variable} in {file.place}.", err=True)
    _mention_environment(variable)


@command.command("remove")
@click.argument("name")
def remove_key(name: str) -> None:
    """Delete a stored key."""
    with _key_file() as file:
        if not file.delete(variable := _variable(name)):
            raise ConfigError(f"No key is stored as {variable}. `snaffle auth list` shows those that are.")
    click.echo(f"Removed {variable}.", err=True)
    _mention_environment(variable)


@contextmanager
def _key_file() -> Iterator[KeyFile]:
    try:
        yield KeyFile(find_home())
    except ConfigError as error:
        complain(error)
        sys.exit(BAD_USAGE)


def _variable(name: str) -> str:
    if name.lower() in BUILT_IN:
        return variable_of(name)
    if re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        return name
    # The name is not quoted: it may be a key, pasted in the wrong place.
    raise ConfigError(
        f"That is not a built-in provider.{suggest(name, BUILT_IN)}"
        " For a provider of your own, give its key's variable, such as OPENROUTER_API_KEY."
    )


def _in_environment(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def _mention_environment(variable: str) -> None:
    if _in_environment(variable):
        click.echo(f"{variable} is set in the environment, and that key is the one in use.", err=True)
