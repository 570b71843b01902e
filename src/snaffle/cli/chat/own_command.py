"""`!command`: the user runs a command of their own, and the model is told what it printed."""

import codecs
from collections import deque

from snaffle.cli.terminal import say
from snaffle.kernel import Kernel, SnaffleError
from snaffle.services.agents import Agent
from snaffle.services.credentials import Credentials
from snaffle.services.shell import Command, Shell
from snaffle.support.screen import CodeFilter, as_shown

MAX_TOLD = 20_000
"""Characters at the end of the output that the model gets."""
MAX_SHOWN = 1_000_000
"""Characters that are shown as they come. More could pile up faster than a terminal draws them."""


async def run_own_command(kernel: Kernel, agent: Agent, command: str) -> None:
    """Run it in the workspace, outside the sandbox. Its output is shown as it comes, with secrets masked."""
    shell, credentials = kernel.find(Shell), kernel.get(Credentials)
    if not shell:
        raise SnaffleError(
            "The row `shell` is not running. To send this as a message, start it with a space."
        )
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    codes, masker = CodeFilter(), credentials.mask_stream()
    unfinished = told = ""
    printed, unshown = 0, deque[str](maxlen=2)

    def show(text: str, *, last: bool = False) -> None:
        nonlocal unfinished, told, printed
        text = unfinished + text
        end = len(text) if last or len(text) > MAX_TOLD else text.rfind("\n") + 1
        unfinished = text[end:]
        if end:
            lines = credentials.mask(as_shown(text[:end])).removesuffix("\n")
            if printed <= MAX_SHOWN:
                say(lines)
                if (printed := printed + end) > MAX_SHOWN:
                    say("[Of the rest, only the end will be shown.]", dim=True)
            else:
                unshown.append(lines[-MAX_TOLD:])
            told = f"{told}{lines}\n"[-MAX_TOLD - 1 :]

    ending = "The user stopped it."
    try:
        wanted = Command(["bash", "-c", "--", command], agent.workspace)
        status = await shell.run(wanted, lambda data: show(masker.feed(codes.feed(decoder.decode(data)))))
        show(masker.feed(decoder.decode(b"", final=True)) + masker.flush(), last=True)
        ending = f"Exit status {status}."
    finally:
        for lines in unshown:
            say(lines)
        cut = "[The start of the output is left out.]\n" if len(told) > MAX_TOLD else ""
        if not agent.ctx.closed:
            agent.inject(
                f"The user ran a command:\n$ {credentials.mask(command)}\n{cut}{told}[{ending}]", "chat"
            )
    if status:
        say(f"exit status {status}", fg="red")
