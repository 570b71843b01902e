"""What a reader of `agent.stream` gets: the turn's stored events, the reply's chunks and tools' progress."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NoReturn, TypeVar

import msgspec
import trio

from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent

S = TypeVar("S")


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


class OpeningStream(Generic[S]):
    """What `agent.stream()` returns. Only `async with` can stop the turn of a reader that leaves early."""

    def __init__(self, opening: AbstractAsyncContextManager[S]) -> None:
        self._opening = opening

    async def __aenter__(self) -> S:
        return await self._opening.__aenter__()

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._opening.__aexit__(*exception)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "Write `async with agent.stream(...) as events:`, and in it `async for event in events:`."
        )

    __await__ = __aiter__


class EventStream(trio.abc.ReceiveChannel[StreamEvent]):
    """Events in order. Read them with `async for`."""

    @abstractmethod
    async def receive_all(self) -> list[StreamEvent]:
        """Wait for an event, and return all that have come. An empty list is the end."""

    @abstractmethod
    def take(self, wake: Callable[[bool], object]) -> list[StreamEvent] | None:
        """Like `receive_all`, from any thread. In place of waiting, return None and call `wake` later.

        `wake` gets False for the next event, and True once the turn ends or has to wait for its reader.
        """
