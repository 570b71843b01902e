"""The options that commands share."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import click

from snaffle.cli.terminal import show_notice
from snaffle.harness import Harness, open_harness
from snaffle.kernel import Target


@attrs.frozen
class Options:
    """The values of the options that every command with a harness takes."""

    patches: tuple[str, ...]
    profile: str
    model: str | None
    base_url: str | None
    workspace: str
    sandbox: str | None

    def open(
        self, plugins: Iterable[Target] = (), overrides: Sequence[Mapping[str, Any]] = (), **more: Any
    ) -> AbstractAsyncContextManager[Harness]:
        """Open the harness that they describe, with its notices on stderr. `more` goes to `open_harness`."""
        return open_harness(
            **attrs.asdict(self), plugins=plugins, overrides=overrides, on_notice=show_notice, **more
        )


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to a command, which gets them as its first argument."""

    @click.option(
        "--patch", "patches", multiple=True, metavar="FILE", help="Change the plugin tree. Repeatable."
    )
    @click.option("--profile", default="default", metavar="NAME", help="minimal (no tools) or default.")
    @click.option("--model", metavar="PROVIDER/NAME", help="Such as deepseek/deepseek-flash, or local.")
    @click.option("--base-url", metavar="URL", help="Where the model's provider is.")
    @click.option("--workspace", default=".", metavar="DIR", help="Where the agent works. Default: here.")
    @click.option(
        "--sandbox",
        type=click.Choice(["read-only", "workspace-write", "full"]),
        help="What tools may do unasked. Default: workspace-write.",
    )
    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        options = Options(**{field.name: arguments.pop(field.name) for field in attrs.fields(Options)})
        command(options, **arguments)

    return with_options
