"""`snaffle run`: one turn."""

import sys

import click

from snaffle.cli import approve
from snaffle.cli.options import Options, common_options
from snaffle.cli.progress import Progress, show_ending, show_output
from snaffle.cli.runner import DONE, FAILED, complain, run_command
from snaffle.cli.start import MAX_PROMPT, decode_prompt, decode_text, open_agent, session_options
from snaffle.cli.terminal import keep_stdout, print_json, show
from snaffle.kernel import ConfigError
from snaffle.services.control import clean
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent


@click.command("run")
@click.argument("prompt", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the session's events, one a line.")
@session_options
@common_options
def command(
    options: Options,
    prompt: str | None,
    as_json: bool,
    session: str | None,
    resume: bool,
    max_steps: int | None,
) -> None:
    """Run one turn: the answer goes to stdout, and progress to stderr. PROMPT may be - for stdin."""
    text = _read_prompt(prompt)
    live = not as_json and sys.stdout.isatty()
    progress = Progress(live)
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
                reply = await agent.run(text, on_event=on_event)
                if reply.text and not (as_json or live):
                    show(clean(reply.text))
            except BrokenPipeError:
                raise
            except Exception as error:
                complain(error)
                return FAILED
            return DONE if show_ending(reply) else FAILED

    run_command(body)


def _read_prompt(prompt: str | None) -> str:
    try:
        if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
            prompt = decode_prompt(sys.stdin.buffer.read(MAX_PROMPT + 1))
        elif prompt:
            prompt = decode_text(prompt.encode(errors="surrogateescape"), "The prompt")
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    if not prompt or not prompt.strip():
        raise click.UsageError("Give a prompt, as an argument or on stdin.")
    return prompt
