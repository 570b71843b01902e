"""Writes to the terminal. Whatever a model or a tool said stays text there."""

import os
import sys
from typing import Any, TextIO

import click
import msgspec

from snaffle.services.control import CONTROL, clean
from snaffle.services.host import Notice

_LEVEL_COLOURS = {"info": None, "warning": "yellow", "error": "red"}

_kept: list[TextIO] = []


def keep_stdout() -> None:
    """Keep stdout for `show` and `print_json`. What a plugin or its child process prints goes to stderr."""
    stdout = sys.stdout
    _kept.append(open(os.dup(1), "w", encoding=stdout.encoding, errors=stdout.errors))  # noqa: SIM115
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def results() -> TextIO:
    """Return the stream that was the process's stdout."""
    return _kept[0] if _kept else sys.stdout


def show(text: str = "", nl: bool = True, **style: Any) -> None:
    """Print a command's result, which is clean already."""
    click.echo(click.style(text, **style) if style else text, results(), nl, color=_colour())


def say(text: str, **style: Any) -> None:
    """Print progress, on stderr."""
    say_styled(click.style(clean(text), **style))


def say_styled(text: str) -> None:
    """For text that is clean already. It names the stream, as click would write round chat's stand-in."""
    click.echo(text, sys.stderr, color=_colour())


def _colour() -> bool | None:
    return False if os.environ.get("NO_COLOR") else None


def show_notice(notice: Notice) -> None:
    """Print a notice on stderr, in the colour of its level."""
    say(notice.text, fg=_LEVEL_COLOURS[notice.level])


def print_json(value: object) -> None:
    """Print one line of JSON, with what JSON allows raw and terminals act on escaped."""
    line = CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode())
    results().buffer.write(line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").encode() + b"\n")
    results().buffer.flush()


def one_line(text: str, width: int = 200) -> str:
    """Cut text to one line of at most `width` characters."""
    line = " ".join(text[: width * 4].split())
    return line if len(line) <= width and len(text) <= width * 4 else f"{line[: width - 1]}…"
