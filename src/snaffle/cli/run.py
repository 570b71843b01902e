"""`snaffle run`: one turn."""

import sys

import click

from snaffle.cli import approve
from snaffle.cli.options import Options, common_options
from snaffle.cli.progress import Progress, show_output
from snaffle.cli.runner import DONE, FAILED, complain, run_command
from snaffle.cli.start import open_agent
from snaffle.cli.terminal import clean, print_json, say
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent

MAX_PROMPT = 32 * 2**20


@click.command("run")
@click.argument("prompt", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the session's events, one a line.")
@click.option("--session", metavar="ID", help="Go on with this session.")
@click.option("--continue", "resume", is_flag=True, help="Go on with this workspace's latest session.")
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Stop after N requests to the model.")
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
            except BrokenPipeError:
                raise
            except Exception as error:
                complain(error)
                return FAILED
            if reply.text and not (as_json or live):
                click.echo(clean(reply.text))
            if reply.reason != "completed":
                say(f"error: {reply.detail or 'The turn was stopped.'}", fg="red")
            return DONE if reply.reason == "completed" else FAILED

    run_command(body)


def _read_prompt(prompt: str | None) -> str:
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        data = sys.stdin.buffer.read(MAX_PROMPT + 1)
        if len(data) > MAX_PROMPT:
            raise click.UsageError(f"The prompt is over the limit of {MAX_PROMPT >> 20} MiB.")
        try:
            prompt = data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
        except UnicodeDecodeError as error:
            raise click.UsageError(f"The prompt on stdin is not UTF-8 (at byte {error.start}).") from None
    if not prompt or not prompt.strip():
        raise click.UsageError("Give a prompt, as an argument or on stdin.")
    return prompt
