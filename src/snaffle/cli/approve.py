"""Puts approvals and questions to the terminal, even when the prompt or the answer goes through a pipe."""

import contextlib
import os
import select
import termios
from collections.abc import Callable
from typing import Protocol, TypeVar

import click
import msgspec
import trio

from snaffle.cli.cards import block, draw, headline
from snaffle.cli.terminal import results
from snaffle.kernel import Context
from snaffle.services.approval import Answer, ApprovalRequest
from snaffle.services.cards import Card, DiffCard, GenericCard, TerminalCard
from snaffle.services.control import clean
from snaffle.services.questions import Question
from snaffle.services.tools import Call

T = TypeVar("T")

_terminal = trio.StrictFIFOLock()
"""Subagents ask at the same time, and an answer must belong to the question above it."""


class Put(Protocol):
    """Shows a text, and prompts until `read` understands a line. Chat has its own, which uses its editor."""

    async def __call__(self, text: str, prompt: str, read: Callable[[str], T | None]) -> T | None: ...


def apply(ctx: Context) -> None:
    ctx.on(ApprovalRequest, ask)
    ctx.on(Question, answer)


def is_asking() -> bool:
    """Say whether a question is on the terminal, so that nothing else is drawn over it."""
    return _terminal.locked()


async def ask(request: ApprovalRequest, put: Put | None = None) -> Answer | None:
    """Ask on the terminal whether a call may run. Return None if nobody is there."""
    prompt = "Allow? [y/s/a/n] " if request.rule else "Allow? [y/s/n] "
    return await (put or _put)(question(request), prompt, lambda line: _read_answer(line, request.rule))


async def answer(asked: Question, put: Put | None = None) -> str | None:
    """Put a tool's question to the terminal. Return None if nobody is there."""
    options = {str(number): option for number, option in enumerate(asked.options, 1)}
    lines = ["", click.style(f"{_whose(asked.call) or 'The agent'} asks:", "yellow", bold=True)]
    lines += block(asked.text) + [f"  {key}  {_on_one_line(option)}" for key, option in options.items()]

    def read(line: str) -> str:
        typed = line.strip()
        return typed if typed in asked.options else options.get(typed, typed)

    return await (put or _put)(
        "\n".join(lines) + "\n", "A number, or your own answer: " if options else "Answer: ", read
    )


async def _put(text: str, prompt: str, read: Callable[[str], T | None]) -> T | None:
    """Ask until `read` understands a line, which is empty at Ctrl-D. Return None if nobody is there."""
    async with _terminal:
        if (fd := _open_terminal()) is None:
            return None
        async with trio.lowlevel.FdStream(fd) as terminal:
            termios.tcflush(fd, termios.TCIFLUSH)  # What was typed before the question does not answer it.
            await terminal.send_all(text.encode())
            while True:
                await terminal.send_all(click.style(prompt, bold=True).encode())
                line = b""
                try:
                    line = bytes(await terminal.receive_some())
                    # The rest of a paste is part of this answer, and must not be taken for a later message.
                    while line.endswith(b"\n") and select.select([fd], [], [], 0)[0]:
                        if not (more := await terminal.receive_some()):
                            break
                        line += more
                finally:
                    if not line.endswith(b"\n"):
                        with contextlib.suppress(OSError):
                            os.write(fd, b"\n")
                if (understood := read(line.decode(errors="replace"))) is not None:
                    return understood


def _whose(call: Call) -> str:
    return "A subagent" if call.agent and call.agent.parent else ""


def question(request: ApprovalRequest) -> str:
    """Return the text that shows a call for approval, with the choices."""
    call, card = request.call, request.card
    title = f"{call.name} needs approval" + (" to run in the background" if call.background else "")
    if who := _whose(call):
        title = f"{who}'s {title}"
    lines = ["", click.style(f"{title}:", "yellow", bold=True)]
    lines += [
        *what_it_does(card, call.json),
        f"  {_on_one_line(request.reason)}",
        "  y  allow once",
        f"  s  allow for the session: {_on_one_line(request.covers)}",
        *([f"  a  always allow in this workspace: {_on_one_line(request.rule)}"] if request.rule else []),
        "  n  reject (a reason may follow, for the model)",
    ]
    return "\n".join(lines) + "\n"


def what_it_does(card: Card | None, arguments: str) -> list[str]:
    """Return the lines that show a call: its card, and its arguments unless the card says all."""
    lines = block(headline(card)) + draw(card) if card else []
    says_all = isinstance(card, TerminalCard | DiffCard) or (
        isinstance(card, GenericCard) and [*msgspec.json.decode(arguments).values()] == [card.body]
    )
    return lines if says_all else lines + block(msgspec.json.format(arguments))


def _on_one_line(text: str) -> str:
    return clean(text).replace("\n", "\\n")


def _read_answer(line: str, rule: str | None) -> Answer | None:
    if not line:
        return Answer("reject", "The user closed the prompt.")
    word, _, reason = line.strip().partition(" ")
    match word.lower().rstrip(",.:"), reason.strip():
        case "y" | "yes", "":
            return Answer("once")
        case "s" | "session", "":
            return Answer("session")
        case "a" | "always", "" if rule:
            return Answer("always")
        case "n" | "no", reason:
            return Answer("reject", reason)
    return None


def _open_terminal() -> int | None:
    """Open it anew, so that the shell's descriptor is not made non-blocking.

    A process with all three streams redirected is a script's, and one in the background cannot read.
    """
    if (fd := next((fd for fd in (0, 2, results().fileno()) if os.isatty(fd)), None)) is None:
        return None
    try:
        if os.tcgetpgrp(fd) != os.getpgrp():
            return None
        path = "/dev/tty"
    except OSError:  # It is a terminal, but not the one that controls this process.
        path = os.ttyname(fd)
    return os.open(path, os.O_RDWR | os.O_NOCTTY)
