"""What users and plugins say to an agent. It waits here, as it may not come between a call and its result."""

from snaffle.kernel import SnaffleError, Unloaded
from snaffle.services.agents import Input
from snaffle.services.content import Content, Text, well_formed
from snaffle.services.lines import encode
from snaffle.services.log import UserMessage
from snaffle.services.sessions import Session


class Inbox:
    def __init__(self, session: Session) -> None:
        self.steered = False
        """A user's message is waiting."""
        self._session = session
        self._waiting: list[UserMessage] = []
        self._closed = False

    def put(self, message: Input, source: str) -> None:
        if self._closed:
            raise Unloaded(f"The agent of session {self._session.id} is closed, so it takes no new message.")
        event = UserMessage(content_of(message), source=source)
        encode(event)  # What cannot be logged is its sender's error, and not the next step's.
        self._waiting.append(event)
        self.steered = self.steered or source == "user"

    def read(self) -> None:
        """Move what is waiting to the log."""
        for event in self._waiting:
            self._session.append(event, event.source)
        self._waiting.clear()
        self.steered = False

    def close(self) -> None:
        """Keep what is waiting for whoever resumes the session, unless there is no conversation to resume."""
        self._closed = True
        if self.steered or self._session.history.turn:
            self.read()


def content_of(message: Input) -> tuple[Content, ...]:
    blocks = [Text(message)] if isinstance(message, str) else message
    if not isinstance(blocks, list | tuple) or not all(isinstance(block, Content) for block in blocks):
        raise SnaffleError("A message is a string, or a list of Text and Image blocks.")
    content = tuple(
        Text(well_formed(block.text)) if isinstance(block, Text) else block
        for block in blocks
        if not isinstance(block, Text) or block.text.strip()
    )
    if not content:
        raise SnaffleError("The message is empty.")
    return content
