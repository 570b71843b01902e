"""Shows a turn as it happens."""

import click
import msgspec

from snaffle.cli.terminal import clean, one_line, say
from snaffle.services.content import ToolCall, text_of
from snaffle.services.llm import Chunk, Retrying, TextDelta
from snaffle.services.log import AssistantMessage, Compaction, SessionEvent, ToolCalled, ToolResult, TurnEnd


class Progress:
    """With `live`, the model's text goes to stdout as it comes. Without, the answer is left to the caller."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._mid_line = False

    def __call__(self, event: SessionEvent | Chunk) -> None:
        match event:
            case TextDelta(text) if self._live and text:
                click.echo(clean(text), nl=False)
                self._mid_line = not text.endswith("\n")
            case Retrying(attempt, delay, reason):
                self._end_line()
                say(f"{reason} Retry {attempt} in {delay:.1f} s.", fg="yellow")
            case AssistantMessage(content) if not self._live:
                if any(type(block) is ToolCall for block in content) and (text := text_of(content).strip()):
                    say(text)
            case AssistantMessage() | TurnEnd():
                self._end_line()
            case ToolCalled(name=name, arguments=arguments):
                say(f"→ {name} {one_line(msgspec.json.encode(arguments).decode())}", fg="cyan")
            case ToolResult(content=content, is_error=is_error):
                mark, colour = ("✗", "red") if is_error else ("←", "green")
                say(f"{mark} {one_line(text_of(content))}", fg=colour)
            case Compaction():
                say("The history was compacted.", dim=True)

    def _end_line(self) -> None:
        if self._mid_line:
            click.echo()
            self._mid_line = False
