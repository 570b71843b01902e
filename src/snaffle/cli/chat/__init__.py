"""`snaffle chat`: a conversation in the terminal."""

import os

import click

from snaffle.cli.chat.conversation import Conversation
from snaffle.cli.chat.plain import Plain
from snaffle.cli.options import Options, common_options
from snaffle.cli.progress import command_line
from snaffle.cli.runner import run_command
from snaffle.cli.start import decode_text, open_agent, session_options
from snaffle.cli.terminal import say
from snaffle.profiles import INTERACTIVE


@click.command("chat")
@click.argument("prompt", required=False)
@session_options
@common_options
def command(
    options: Options, prompt: str | None, session: str | None, resume: bool, max_steps: int | None
) -> None:
    """Hold a conversation in the terminal, which starts with PROMPT if that is given.

    /help lists its commands. From a pipe, each line is a message.
    """
    typed = os.isatty(0)
    if redraws := typed and os.isatty(1) and os.environ.get("TERM") not in ("dumb", "unknown"):
        from snaffle.cli.chat.screen import Screen
    view = Screen() if redraws else Plain()

    async def body() -> int:
        first = decode_text(os.fsencode(prompt), "The prompt") if prompt and prompt.strip() else None
        async with options.open([view.plugin], enable=INTERACTIVE, hot_reload=True) as harness:
            agent = await open_agent(harness, session, resume, max_steps)
            chat = Conversation(harness, agent, view, max_steps, typed=typed)
            await harness.kernel.load(chat.watch)
            await harness.kernel.load(chat.plugin)
            status = await view.converse(chat, first)
            if typed and chat.agent.session.history.turn:
                say(f"To go on: {command_line('chat', '--session', chat.agent.id)}", dim=True)
            return status

    run_command(body, view.restore)
