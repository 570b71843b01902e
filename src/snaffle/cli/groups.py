"""Kinds of command group."""

import gc
from importlib import import_module

import click


class Lazy(click.Group):
    """A command with no callback is a stand-in, with its help, for that of the module of its name."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not command.callback:
            # What an import makes lasts as long as the process, so no collection need ever look at it.
            gc.disable()
            command = import_module(f"snaffle.cli.{name}").command
            gc.freeze()
            gc.enable()
        return name, command, rest

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class ListByDefault(Lazy):
    """A group that runs its `list` command if no other is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = args and (not args[0].startswith("-") or args[0] in ctx.help_option_names)
        return super().parse_args(ctx, args if named else ["list", *args])


def stand_ins(helps: dict[str, str]) -> list[click.Command]:
    """Make the commands that a `Lazy` group lists in its help without importing them."""
    return [click.Command(name, short_help=text) for name, text in helps.items()]
