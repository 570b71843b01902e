"""Draws tool cards as lines of styled text, in which whatever a tool said stays text."""

import click

from snaffle.cli.terminal import say_styled
from snaffle.services.cards import Card, DiffCard, GenericCard, ReadCard, SearchCard, TerminalCard
from snaffle.services.control import clean

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_WIDTH = 200


def headline(card: Card) -> str:
    """Return the line that sums a card up. The caller still has to clean it for the terminal."""
    match card:
        case GenericCard(title):
            return title
        case TerminalCard(command):
            return f"{card.prompt} {command}"
        case DiffCard(path) | ReadCard(path):
            return path
        case SearchCard(query):
            return query


def draw(card: Card, max_lines: int | None = None) -> list[str]:
    """Return the lines that go under the headline. With no `max_lines`, nothing is left out."""
    match card:
        case GenericCard(body=body):
            return block(body, max_lines)
        case TerminalCard(output=output, exit_code=code):
            return block(output, max_lines) + ([click.style(f"  exit status {code}", "red")] if code else [])
        case DiffCard(diff=diff):
            return block(diff, max_lines and max_lines * 4, diff=True)
        case SearchCard(matches=matches, total=total):
            count = [click.style(f"  {total} in all", dim=True)] if total is not None else []
            return block("\n".join(matches), max_lines) + count
        case ReadCard(text=text, first_line=first) if max_lines and text:
            return [click.style(f"  lines {first} to {first + len(_lines(text)) - 1}", dim=True)]
        case ReadCard(text=text):
            return block(text)


def block(text: str, max_lines: int | None = None, *, diff: bool = False) -> list[str]:
    """Each line has a margin, so that none can pass for one of ours."""
    lines = _lines(text)
    if max_lines:
        if len(lines) > max_lines + 1:
            half = max_lines // 2
            lines = [*lines[:half], f"… {len(lines) - 2 * half} more lines", *lines[len(lines) - half :]]
        lines = [line if len(line) <= _WIDTH else f"{line[:_WIDTH]}…" for line in lines]
    margin = click.style("  │ ", dim=True)
    return [
        margin + click.style(clean(line), _DIFF_COLOURS.get(line[:1]) if diff else None) for line in lines
    ]


def show(lines: list[str], depth: int = 0) -> None:
    """Print the lines from `draw` or `block` on stderr, indented for a call that is nested `depth` deep."""
    if lines:
        say_styled("\n".join("    " * depth + line for line in lines))


def _lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
