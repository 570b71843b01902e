"""Asks for approval on the terminal, even when the prompt is piped in or the answer is piped out."""

import os
import termios

import click
import msgspec
import trio

from snaffle.cli.cards import block, draw, headline
from snaffle.cli.terminal import clean
from snaffle.kernel import Context
from snaffle.services.approval import Answer, ApprovalRequest
from snaffle.services.cards import DiffCard, TerminalCard

_terminal = trio.StrictFIFOLock()
"""Subagents ask at the same time, and an answer must belong to the question above it."""


def apply(ctx: Context) -> None:
    ctx.on(ApprovalRequest, ask)


async def ask(request: ApprovalRequest) -> Answer | None:
    """Return None if nobody is at a terminal."""
    async with _terminal:
        if (fd := _open_terminal()) is None:
            return None
        async with trio.lowlevel.FdStream(fd) as terminal:
            termios.tcflush(fd, termios.TCIFLUSH)  # What was typed before the question does not answer it.
            await terminal.send_all(question(request).encode())
            while True:
                await terminal.send_all(click.style("Allow? [y/s/n] ", bold=True).encode())
                if answer := _read_answer(await terminal.receive_some()):
                    return answer


def question(request: ApprovalRequest) -> str:
    call, card = request.call, request.card
    title = f"{call.name} needs approval" + (" to run in the background" if call.background else "")
    lines = ["", click.style(f"{title}:", "yellow", bold=True)]
    if card:
        lines += block(headline(card)) + draw(card)
    if not isinstance(card, TerminalCard | DiffCard):
        lines += block(msgspec.json.format(call.json))
    lines += [
        f"  {_on_one_line(request.reason)}",
        "  y  allow once",
        f"  s  allow for the session: {_on_one_line(request.covers)}",
        "  n  reject (a reason may follow, for the model)",
    ]
    return "\n".join(lines) + "\n"


def _on_one_line(text: str) -> str:
    return clean(text).replace("\n", "\\n")


def _read_answer(line: bytes) -> Answer | None:
    if not line:
        return Answer("reject", "The user closed the prompt.")
    word, _, reason = line.decode(errors="replace").strip().partition(" ")
    match word.lower().rstrip(",.:"), reason.strip():
        case "y" | "yes", "":
            return Answer("once")
        case "s" | "session", "":
            return Answer("session")
        case "n" | "no", reason:
            return Answer("reject", reason)
    return None


def _open_terminal() -> int | None:
    """Open it anew, so that the shell's descriptor is not made non-blocking.

    A process with all three streams redirected is a script's, and one in the background cannot read.
    """
    if (fd := next((fd for fd in (0, 2, 1) if os.isatty(fd)), None)) is None:
        return None
    try:
        if os.tcgetpgrp(fd) != os.getpgrp():
            return None
        path = "/dev/tty"
    except OSError:  # It is a terminal, but not the one that controls this process.
        path = os.ttyname(fd)
    return os.open(path, os.O_RDWR | os.O_NOCTTY)
