"""`snaffle sessions pending` and `snaffle sessions resume`: see and answer what a paused turn waits for."""

import sys
from collections.abc import Sequence

import click

from snaffle.cli import approve
from snaffle.cli.options import Options, common_options
from snaffle.cli.progress import TurnPrinter, describe_pending, exit_status, show_output
from snaffle.cli.runner import FAILED, complain, run_command
from snaffle.cli.start import open_agent
from snaffle.cli.terminal import keep_stdout, print_json, say, show
from snaffle.services.approval import Answer
from snaffle.services.control import clean
from snaffle.services.history import History


@click.command()
@click.argument("session", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one call a line.")
@common_options
def pending(options: Options, session: str | None, as_json: bool) -> None:
    """List the approvals and questions that a paused turn waits for."""

    async def body() -> None:
        async with options.open() as harness:
            id = await harness.sessions.resolve(session)
            history = History(await harness.sessions.read(id))
        if history.in_turn or not history.pending:
            return say(f"Session {id} is not paused.")
        for call in history.pending:
            if as_json:
                print_json(call)
            else:
                show(describe_pending(call))

    keep_stdout()
    run_command(body)


@click.command()
@click.argument("session")
@click.option("--approve", "approved", multiple=True, metavar="CALL", help="Let this call run.")
@click.option("--reject", "rejected", multiple=True, metavar="CALL", help="Refuse this call.")
@click.option("--reason", default="", metavar="TEXT", help="Tell the model why you refuse.")
@click.option("--answer", "replies", nargs=2, multiple=True, metavar="CALL TEXT", help="Answer a question.")
@common_options
def resume(
    options: Options,
    session: str,
    approved: Sequence[str],
    rejected: Sequence[str],
    reason: str,
    replies: Sequence[tuple[str, str]],
) -> None:
    """Answer a paused turn's calls and go on with it, as `snaffle run` would.

    CALL is an id that `snaffle sessions pending` shows. A call that gets no answer goes on waiting.
    """
    answers: dict[str, Answer | bool | str] = {**dict.fromkeys(approved, True), **dict(replies)}
    answers |= dict.fromkeys(rejected, Answer("reject", reason))
    if not answers:
        raise click.UsageError(
            "Give --approve, --reject or --answer. `snaffle sessions pending` has the ids."
        )
    if len(answers) < len(approved) + len(rejected) + len(replies):
        raise click.UsageError("Give each call only one answer.")
    live = sys.stdout.isatty()

    async def body() -> int:
        async with options.open(plugins=[approve.apply, show_output]) as harness:
            agent = await open_agent(harness, session, False)
            try:
                reply = await agent.resume(answers, on_event=TurnPrinter(live))
            except Exception as error:
                if isinstance(error, BrokenPipeError) or not agent.last_reply:
                    raise
                complain(error)
                return FAILED
            if reply.text and not live:
                show(clean(reply.text))
            return exit_status(reply, agent.id)

    keep_stdout()
    run_command(body)
