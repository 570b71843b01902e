"""Shows a turn as it happens."""

import shlex
import time
import weakref

import click
import msgspec

from snaffle.cli import approve, cards
from snaffle.cli.runner import DONE, FAILED, PAUSED
from snaffle.cli.terminal import one_line, say, show
from snaffle.kernel import Context
from snaffle.services import tools
from snaffle.services.agents import Reply
from snaffle.services.cards import GenericCard, TerminalCard
from snaffle.services.content import Image, ToolCall, text_of
from snaffle.services.control import clean
from snaffle.services.credentials import Credentials
from snaffle.services.llm import Chunk, Retrying, TextDelta
from snaffle.services.log import (
    AssistantMessage,
    Compaction,
    Pending,
    SessionEvent,
    ToolCalled,
    ToolResult,
    TurnEnd,
)

CARD_LINES = 8


class TurnPrinter:
    """Prints the events of a turn that it is called with.

    With `live`, the model's text goes to stdout as it comes. Without, the answer is left to the caller.
    """

    def __init__(self, live: bool) -> None:
        self._live = live
        self._mid_line = False
        self._above: ToolCalled | None = None
        """The call on the line above, whose result need not name it again."""
        self._depths: dict[str, int] = {}
        """How far each call that a tool has made is nested, until its result comes."""

    def __call__(self, event: SessionEvent | Chunk) -> None:
        match event:
            case TextDelta(text) if self._live and text:
                show(clean(text), nl=False)
                self._mid_line = not text.endswith("\n")
            case Retrying(attempt, delay, reason):
                self._end_line()
                say(f"{reason} Retry {attempt} in {delay:.1f} s.", fg="yellow")
            case AssistantMessage(finish="stopped"):
                self._end_line()
                say("(The reply was cut short.)", dim=True)
            case AssistantMessage(content) if not self._live:
                if any(type(block) is ToolCall for block in content) and (text := text_of(content).strip()):
                    say(text)
            case AssistantMessage() | TurnEnd():
                self._end_line()
            case ToolCalled():
                if event.parent:
                    self._depths[event.call_id] = self._depths.get(event.parent, 0) + 1
                cards.show(_call_lines(event), self._depths.get(event.call_id, 0))
                self._above = event
            case ToolResult():
                below = self._above is not None and self._above.call_id == event.call_id
                cards.show(
                    _result_lines(event, below), self._depths.pop(event.call_id, int(bool(event.parent)))
                )
                self._above = None
            case Compaction():
                say("The history was compacted.", dim=True)

    def _end_line(self) -> None:
        if self._mid_line:
            show()
            self._mid_line = False


def _call_lines(event: ToolCalled) -> list[str]:
    about = cards.headline(event.card) if event.card else msgspec.json.encode(event.arguments).decode()
    line = click.style(clean(f"→ {one_line(event.name)} {one_line(about)}"), "cyan")
    return [line, *cards.draw(event.card, 3 * CARD_LINES)] if isinstance(event.card, GenericCard) else [line]


def _result_lines(event: ToolResult, below_its_call: bool) -> list[str]:
    """Return the result's card, or the start of its text."""
    mark, colour = ("✗", "red") if event.is_error else ("←", "green")
    if event.card and not event.is_error:
        lines = cards.draw(event.card, CARD_LINES)
        if lines and below_its_call and not isinstance(event.card, GenericCard):
            return lines
        return [
            click.style(clean(f"{mark} {event.name} {one_line(cards.headline(event.card))}"), colour),
            *lines,
        ]
    images = "".join(f" [{block.media_type}]" for block in event.content if type(block) is Image)
    # An error often ends with what to do about it.
    words = one_line(text_of(event.content), 600 if event.is_error else 200)
    return [click.style(clean(f"{mark} {words}{images}"), colour)]


def show_ending(reply: Reply) -> bool:
    """Say whether the turn was completed, and tell the user why if it was not."""
    for call in reply.pending:
        say(describe_pending(call), fg="yellow")
    if reply.reason not in ("completed", "paused"):
        say(f"error: {reply.detail or 'The turn was stopped.'}", fg="red")
    return reply.reason == "completed"


def command_line(*words: str) -> str:
    """Return a `snaffle` command with this one's plugins, policies and server, which no session keeps."""
    given, line = click.get_current_context().params, ["snaffle", *words]
    for patch in given["patches"]:
        line += ["--patch", patch]
    if given["profile"] != "default":
        line += ["--profile", given["profile"]]
    if given["sandbox"]:
        line += ["--sandbox", given["sandbox"]]
    if url := given["base_url"]:
        line += ["--model", given["model"]] if given["model"] else []
        line += ["--base-url", "URL" if "@" in url or "?" in url else url]  # Those parts may hold a key.
    return shlex.join(line)


def exit_status(reply: Reply, session: str) -> int:
    """Tell the user how a command's turn ended, and return the status to exit with."""
    if show_ending(reply):
        return DONE
    if not reply.pending:
        return FAILED
    first = reply.pending[0]
    how = ["--approve", first.call_id] if first.question is None else ["--answer", first.call_id, "TEXT"]
    say(f"The turn is paused. To go on: {command_line('sessions', 'resume', session, *how)}")
    return PAUSED


def describe_pending(call: Pending) -> str:
    """Return the text that shows a call which waits for an answer, with all that it would do."""
    if call.question is not None:
        lines = [*cards.block(call.question), *(f"  - {clean(one_line(option))}" for option in call.options)]
    else:
        lines = approve.what_it_does(call.card, msgspec.json.encode(call.arguments).decode())
        lines += cards.block(call.reason)
    wants = "needs approval" if call.question is None else "asks"
    title = clean(f"{call.call_id}  {call.name} {wants}:")
    return click.unstyle("\n".join([one_line(title, 1000), *lines]))


def latest_line(call: tools.Call, credentials: Credentials | None) -> str:
    """Return the last line of a running call's output."""
    line = call.trace.output.read()[1].rstrip().rpartition("\n")[2].rpartition("\r")[2]
    return one_line(credentials.mask(line) if credentials else line)


def show_output(ctx: Context, credentials: Credentials | None) -> None:
    """A plugin that shows the latest line of each running call's progress, at most once a second."""
    shown: weakref.WeakKeyDictionary[tools.Call, float] = weakref.WeakKeyDictionary()

    def on_progress(event: tools.Progress) -> None:
        call, now = event.call, time.monotonic()
        # A command that ends within its first second has only its card.
        last = shown.setdefault(call, now if isinstance(call.card, TerminalCard) else now - 1)
        if call.background or approve.is_asking() or now - last < 0.999 or not event.text.strip():
            return
        shown[call] = now
        say(f"  {call.name}: {latest_line(call, credentials)}", dim=True)

    ctx.on(tools.Progress, on_progress)
