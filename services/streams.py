"""What a reader of `agent.stream` gets: the turn's stored events, the reply's chunks and tools' progress."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Literal

import msgspec
import trio

from snaffle.services.llm import Chunk, ReasoningDelta, TextDelta
from snaffle.services.log import SessionEvent


class ToolProgress(msgspec.Struct, frozen=True, tag_field="type", tag="tool/progress"):
    """More of a running call's output. It is live and masked, but no policy has seen it."""

    call_id: str
    name: str
    text: str
    if TYPE_CHECKING:
        type: ClassVar[Literal["tool/progress"]]
    else:
        type = property(lambda self: "tool/progress")


StreamEvent = SessionEvent | Chunk | ToolProgress
"""`match`, `isinstance` and a comparison of `event.type` each narrow this for a type checker."""
TEXT = (TextDelta, ReasoningDelta)
"""The events that are pieces of running text."""


class EventStream(trio.abc.ReceiveChannel[StreamEvent]):
    """Events in order. Read them with `async for`."""

    @abstractmethod
    async def receive_all(self) -> list[StreamEvent]:
        """Wait for an event, and return all that have come. An empty list is the end."""

    @abstractmethod
    def take(self, wake: Callable[[], object], *, for_text: bool = True) -> list[StreamEvent] | None:
        """Like `receive_all`, from any thread. In place of waiting, return None and call `wake` later.

        Unless `for_text`, pieces of text and reasoning alone are neither returned nor a reason to wake.
        """
