"""`snaffle run`: one turn."""

import errno
import os
import select
import sys
import time
from contextlib import suppress
from typing import Any

import click

from snaffle.cli import approve
from snaffle.cli.options import Options, common_options
from snaffle.cli.progress import TurnPrinter, exit_status, show_output
from snaffle.cli.runner import FAILED, complain, run_command
from snaffle.cli.start import (
    MAX_PROMPT,
    decode_prompt,
    decode_text,
    open_agent,
    output_schema_option,
    session_options,
)
from snaffle.cli.terminal import keep_stdout, print_json, say, show
from snaffle.kernel import ConfigError
from snaffle.services.control import clean
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent
from snaffle.services.output import output_of

_QUIET = 0.5
"""Seconds that stdin gets to end in before we say that we are waiting for it."""


@click.command("run")
@click.argument("prompt", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the session's events, one a line.")
@click.option("--no-stdin", is_flag=True, help="Send PROMPT alone, and leave stdin unread.")
@output_schema_option
@session_options
@common_options
def command(
    options: Options,
    prompt: str | None,
    as_json: bool,
    no_stdin: bool,
    output_schema: dict[str, Any] | None,
    session: str | None,
    resume: bool,
    max_steps: int | None,
) -> None:
    """Run one turn: the answer goes to stdout, and progress to stderr.

    What is piped to stdin is sent after PROMPT, or as the prompt if that is - or is left out.
    """
    text = _read_prompt(prompt, use_stdin=not no_stdin and not any(map(_is_stdin, options.patches)))
    typed = output_schema is not None
    output = str if output_schema is None else output_of(output_schema)
    live = not (as_json or typed) and sys.stdout.isatty()
    progress = TurnPrinter(live)
    keep_stdout()

    def on_event(event: SessionEvent | Chunk) -> None:
        if as_json and not isinstance(event, Chunk):
            print_json(event)
        else:
            progress(event)

    async def body() -> int:
        async with options.open(plugins=[approve.apply, show_output]) as harness:
            agent = await open_agent(harness, session, resume, max_steps)
            try:
                reply = await agent.run(text, output=output, on_event=on_event)
                if typed and not as_json:
                    if reply.reason == "completed":  # Nothing but a valid answer goes to stdout.
                        print_json(reply.output)
                elif reply.text and not (as_json or live):
                    show(clean(reply.text))
            except BrokenPipeError:
                raise
            except Exception as error:
                complain(error)
                return FAILED
            return exit_status(reply, agent.id)

    run_command(body)


def _read_prompt(argument: str | None, *, use_stdin: bool) -> str:
    parts = []
    try:
        if argument and argument != "-":
            parts.append(decode_text(argument.encode(errors="surrogateescape"), "The prompt"))
        if use_stdin and (argument == "-" or not os.isatty(0)):
            parts.append(decode_prompt(_read_stdin(optional=bool(parts))))
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    if not (prompt := "\n\n".join(part for part in parts if part.strip())):
        raise click.UsageError("Give a prompt, as an argument or on stdin.")
    return prompt


def _read_stdin(*, optional: bool) -> bytes:
    """Read to the end, however long that takes: a slow command's output must not be left out."""
    data, due = bytearray(), time.monotonic() + _QUIET
    told = False
    while len(data) <= MAX_PROMPT:
        try:
            if not select.select([0], [], [], None if told else max(due - time.monotonic(), 0))[0]:
                advice = " To send the prompt alone, add --no-stdin." if optional else ""
                say(f"Waiting for input on stdin.{advice}")
                told = True
            elif chunk := os.read(0, 1 << 20):
                data += chunk
            else:
                break
        except OSError as error:
            if error.errno == errno.EBADF:  # It is closed or, as under nohup, open only for writing.
                break
            raise ConfigError(f"Cannot read stdin: {error.strerror}.") from None
    return bytes(data)


def _is_stdin(path: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(0))
    return False
