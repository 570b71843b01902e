"""`snaffle chat`: a conversation in the terminal."""

import os

import click
import trio

from snaffle.cli.chat.conversation import Conversation
from snaffle.cli.chat.plain import Plain
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import DONE, FAILED, ctrl_c, run_command
from snaffle.cli.start import open_agent, session_options
from snaffle.cli.terminal import say
from snaffle.services.host import Host


@click.command("chat")
@session_options
@common_options
def command(options: Options, session: str | None, resume: bool, max_steps: int | None) -> None:
    """Hold a conversation in the terminal. /help lists its commands. From a pipe, each line is a message."""
    typed = os.isatty(0)
    if redraws := typed and os.isatty(1) and os.environ.get("TERM") not in ("dumb", "unknown"):
        from snaffle.cli.chat.editor import Editor
        from snaffle.cli.chat.screen import Screen
    view = Screen() if redraws else Plain()

    async def body() -> int:
        async with options.open([view.plugin], hot_reload=True) as harness:
            agent = await open_agent(harness, session, resume, max_steps)
            chat = Conversation(harness, agent, view.show, max_steps)
            await harness.kernel.load(chat.plugin)
            if isinstance(view, Plain):
                read = view.read
            else:
                read = Editor(harness.kernel.get(Host).home, lambda: chat.agent.id, chat.commands).read
                chat.recall()
            while not chat.over:
                if typed:
                    say("")
                if (line := await read()) is None:
                    break
                if not line.strip():
                    continue
                with ctrl_c.stops_only() if typed else trio.CancelScope() as scope:
                    async with view.working():
                        if not await chat.take(line) and not typed:
                            return FAILED  # The lines that follow may count on this one.
                if scope.cancelled_caught:
                    say("Stopped.", fg="yellow")
            if typed and chat.agent.session.history.turn:
                say(f"To go on: snaffle chat --session {chat.agent.id}", dim=True)
            return DONE

    run_command(body, view.restore)
