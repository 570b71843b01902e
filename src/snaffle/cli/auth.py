"""`snaffle auth`: stores providers' keys, each for the server that it is meant for. It prints no key."""

import os
import re
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import click
import trio

from snaffle.cli.keys import open_rows
from snaffle.cli.runner import BAD_USAGE, complain, run_command
from snaffle.harness import build_tree, find_home
from snaffle.kernel import ConfigError, open_kernel, suggest
from snaffle.services.credentials import KeyStore, origin_of
from snaffle.services.llm import Llm, Provider

_MAX_KEY = 16 * 1024


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Store providers' keys. A key in the environment comes before a stored one.

    NAME is a provider, such as deepseek, or a key's variable, such as OPENROUTER_API_KEY.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_keys)


@command.command("list")
def list_keys() -> None:
    """Say which keys are set, and where."""

    async def body() -> None:
        async with _open() as (keys, providers):
            stored = keys.stored()
        names = {provider.key_variable or "": provider.name for provider in reversed(providers)}
        variables = dict.fromkeys([*reversed(names), *stored])
        first, second = (max(map(len, column), default=0) for column in (names.values(), variables))
        for variable in variables:
            place = "stored" if variable in stored else "not set"
            if _in_environment(variable):
                place = "environment, which hides the stored key" if variable in stored else "environment"
            elif origins := stored.get(variable):
                place += f", for {' and '.join(origins)}"
            click.echo(f"{names.get(variable, ''):<{first}}  {variable:<{second}}  {place}")

    run_command(body)


@command.command("set")
@click.argument("name")
@click.argument("extra", nargs=-1, metavar="")
@click.option(
    "--base-url", "urls", multiple=True, metavar="URL", help="Whom the key is for. Default: its provider."
)
def set_key(name: str, extra: tuple[str, ...], urls: tuple[str, ...]) -> None:
    """Store a key. It is asked for, or read from standard input, and is sent to one server only."""

    async def find() -> tuple[str, list[str]]:
        async with _open() as (_, providers):
            return _variable(name, providers), [*map(origin_of, urls)] or _usual_origins(name, providers)

    async def store(key: str) -> str:
        async with _open() as (keys, _):
            keys.set(variable, key, origins)
            return keys.place

    with _complaining():
        variable, origins = trio.run(find)
        if extra:
            raise ConfigError(f"Shells remember a key on the command line. Run: snaffle auth set {name}")
        key = _read_key(name)  # The prompt is outside the event loop, so Ctrl-C ends it.
        if re.match(r"\s*(export )?[A-Z_][A-Z0-9_]*_(KEY|TOKEN)=", key):
            raise ConfigError("That is a line of an environment file. Give only what comes after the =.")
        place = trio.run(store, key)
    whom = " and ".join(origins) or "the first server that it is sent to"
    click.echo(f"Stored {variable} in {place}, for {whom}.", err=True)
    _mention_environment(variable)


@command.command("remove")
@click.argument("name")
def remove_key(name: str) -> None:
    """Delete a stored key."""

    async def body() -> None:
        async with _open() as (keys, providers):
            if not keys.delete(variable := _variable(name, providers)):
                raise ConfigError(
                    f"No key is stored as {variable}. `snaffle auth list` shows those that are."
                )
        click.echo(f"Removed {variable}.", err=True)
        _mention_environment(variable)

    run_command(body)


@contextmanager
def _complaining() -> Iterator[None]:
    try:
        yield
    except click.Abort:
        raise
    except Exception as error:
        complain(error)
        sys.exit(BAD_USAGE)


@asynccontextmanager
async def _open() -> AsyncIterator[tuple[KeyStore, list[Provider]]]:
    """Give the stored keys, and the providers that take one, as the home patch leaves them."""
    async with open_kernel() as kernel:
        rows = build_tree(kernel, find_home(), "default", (), None, None).read()
    async with open_rows(rows, "credentials", "llm", "providers") as kernel:
        yield kernel.get(KeyStore), [each for each in kernel.get(Llm).providers() if each.key_variable]


def _named(name: str, providers: Sequence[Provider]) -> Provider | None:
    by_name = {provider.name: provider for provider in providers}
    return by_name.get(name) or by_name.get(name.lower())


def _variable(name: str, providers: Sequence[Provider]) -> str:
    if (provider := _named(name, providers)) and provider.key_variable:
        return provider.key_variable
    if re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        return name
    # The name is not quoted: it may be a key, pasted in the wrong place.
    raise ConfigError(
        "That is not a built-in provider, nor one in the home patch."
        f"{suggest(name, [provider.name for provider in providers])}"
        " For any other, give its key's variable, such as OPENROUTER_API_KEY."
    )


def _usual_origins(name: str, providers: Sequence[Provider]) -> list[str]:
    named = _named(name, providers)
    users = [named] if named else [provider for provider in providers if provider.key_variable == name]
    origins = sorted({origin_of(provider.url) for provider in users if provider.url})
    if len(origins) > 1:
        raise ConfigError(
            f"{name} is used for {' and '.join(origins)}. Add --base-url URL for each that the key is for."
        )
    return origins


def _read_key(name: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(f"Key for {name}", hide_input=True, err=True))
    if len(data := sys.stdin.buffer.read(_MAX_KEY + 1)) > _MAX_KEY:
        raise ConfigError(f"That is not a key: it is longer than {_MAX_KEY // 1024} KB.")
    return data.decode("utf-8-sig", "replace")


def _in_environment(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def _mention_environment(variable: str) -> None:
    if _in_environment(variable):
        click.echo(f"{variable} is set in the environment, and that key is the one in use.", err=True)
