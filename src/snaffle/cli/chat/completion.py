"""What the editor offers: commands, files and earlier messages."""

import contextlib
from collections.abc import Callable, Iterator

import trio
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory

from snaffle.kernel import Kernel
from snaffle.services.agents import Agent
from snaffle.services.commands import Commands
from snaffle.services.content import well_formed
from snaffle.services.control import clean
from snaffle.services.host import Host
from snaffle.services.mentions import UNFINISHED, Mentions
from snaffle.support.chat_history import ChatHistory

MAX_REMEMBERED = 20_000
"""Characters of one message. A longer one is a paste, and would slow every start."""


class Remembered(FileHistory):
    """Earlier messages, each kept under the id of the session that it was typed in."""

    def __init__(self, kernel: Kernel, agent: Callable[[], Agent]) -> None:
        self._history = ChatHistory(kernel.get(Host).home)
        self._agent = agent
        super().__init__(self._history.file)

    def store_string(self, string: str) -> None:
        """Add a message to the file."""
        if len(string) <= MAX_REMEMBERED:
            with contextlib.suppress(OSError):  # No reason to lose the message.
                self._history.add(self._agent().id, well_formed(string))


class Offers(Completer):
    """Completes `/commands` and `@files`. It waits for trio, so the editor gives it a thread."""

    def __init__(self, kernel: Kernel, agent: Callable[[], Agent]) -> None:
        self._kernel, self._agent = kernel, agent
        self._token = trio.lowlevel.current_trio_token()

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        """Yield what may stand in place of the word before the cursor."""
        typed = document.text_before_cursor[-1000:]
        if typed.startswith("/") or "@" in typed:
            with contextlib.suppress(trio.RunFinishedError, trio.Cancelled):
                yield from trio.from_thread.run(self._find, typed, trio_token=self._token)

    async def _find(self, typed: str) -> list[Completion]:
        if (mention := UNFINISHED.search(typed)) and (mentions := self._kernel.find(Mentions)):
            found = await mentions.complete(self._agent().workspace, mention[1])
            return [Completion(each, -len(mention[0]), clean(each)) for each in found]
        commands = self._kernel.find(Commands)
        return [
            Completion(f"/{command.name}", -len(typed), display_meta=clean(command.help))
            for command in (commands.list() if commands else ())
            if f"/{command.name}".startswith(typed)
        ]
