"""JSON in, and JSON and server-sent events out."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import msgspec
import trio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from snaffle.kernel import ungroup

T = TypeVar("T")

Write = Callable[[bytes], Awaitable[None]]


class Body(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a request may say. A misspelt field is an error."""


async def read(request: Request, kind: type[T]) -> T:
    """Decode a request's JSON body as `kind`, or refuse it and say why."""
    try:
        return msgspec.json.decode(await request.body() or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The request's JSON is wrong: {error}.") from None


def number(text: str | None, name: str, default: int = 0) -> int:
    """Read a whole number from a query or a header. `name` is for the error."""
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise HTTPException(400, f'{name} is a whole number, not "{text[:40]}".')
    return int(text)


def json(value: object, status: int = 200) -> Response:
    """Answer with a value as JSON."""
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def frame(value: object, id: int | None = None) -> bytes:
    """Encode a value as one server-sent event."""
    return (b"" if id is None else b"id: %d\n" % id) + b"data: " + msgspec.json.encode(value) + b"\n\n"


@contextlib.asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block if the client goes, and raise `ClientDisconnect`. Read the body first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        connected.cancel()

    connected = trio.CancelScope()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            with connected:
                yield
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        raise ungroup(group) from None
    if connected.cancelled_caught:
        raise ClientDisconnect


class EventStream(Response):
    """Runs `produce(write)` until the client goes. A write waits for the client, so nothing piles up."""

    def __init__(self, produce: Callable[[Write], Awaitable[None]]) -> None:
        self._produce = produce
        self.raw_headers = [(b"content-type", b"text/event-stream")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = trio.Lock()

        async def write(data: bytes) -> None:
            async with writing:
                await send({"type": "http.response.body", "body": data, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with while_connected(receive):
            await self._produce(write)
        await send({"type": "http.response.body"})
