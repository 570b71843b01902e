"""A server at a URL: streamable HTTP, or the older HTTP with SSE."""

import contextlib
import contextvars
import math
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio
import httpx2
import trio
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from snaffle.plugins.mcp.entry import Server, as_text
from snaffle.plugins.mcp.pipes import MAX_MESSAGE, TOO_LONG, Broken
from snaffle.support.threads import in_thread

_refusals: contextvars.ContextVar[list[httpx2.Response]] = contextvars.ContextVar("refusals")


@contextlib.contextmanager
def collecting_refusals() -> Iterator[list[httpx2.Response]]:
    """Gather the error responses to the block's requests, whose status the SDK does not pass on."""
    token = _refusals.set(refused := list[httpx2.Response]())
    try:
        yield refused
    finally:
        _refusals.reset(token)


def lost_session(response: httpx2.Response) -> bool:
    """The protocol says 404, and many servers say 400. Either way the request was not carried out."""
    return response.status_code in (400, 404) and MCP_SESSION_ID in response.request.headers


def explain_status(response: httpx2.Response) -> str:
    """The URL is left out, as it may hold a key."""
    advice = ""
    if response.status_code in (401, 403):
        advice = ' Give it a valid token under "headers", or none, to sign in with OAuth.'
    elif response.status_code in (404, 405) and not lost_session(response):
        advice = ' Check its "url", and whether its "type" is "http" or "sse".'
    return f"It answered HTTP {response.status_code}.{advice}"


@contextlib.asynccontextmanager
async def open_http(server: Server, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
    """Connect to a server by its URL, and yield the SDK's pair of streams."""
    tls = await in_thread(httpx2.create_ssl_context)  # Loading the certificates would hold up the event loop.

    def connect(*_: object, **__: object) -> httpx2.AsyncClient:
        own = {name: as_text(value).strip() for name, value in server.headers.items()}
        return httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity"} | own,  # Or the limit on size would not hold.
            auth=auth,
            verify=tls,
            timeout=httpx2.Timeout(server.startupTimeout, read=None),
            event_hooks={"request": [_hurry_goodbye], "response": [_inspect]},
        )

    if server.kind != "sse":
        async with (
            connect() as client,
            streamable_http_client(
                server.url,
                http_client=client,
                max_sse_event_size=MAX_MESSAGE,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams
        return

    async def relay() -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in source:
                await arrive.send(message)
            raise Broken("It closed its event stream.")

    arrive, inbox = anyio.create_memory_object_stream[Any]()
    events = sse_client(server.url, httpx_client_factory=connect, max_sse_event_size=MAX_MESSAGE)
    with arrive, inbox, trio.move_on_after(server.startupTimeout) as opening:
        async with events as (source, outbox), trio.open_nursery() as nursery:
            opening.deadline = math.inf
            nursery.start_soon(relay)
            yield inbox, outbox
            nursery.cancel_scope.cancel()
    if opening.cancelled_caught:
        raise Broken('It did not open an event stream in time. Check whether its "type" is "http".')


async def _hurry_goodbye(request: httpx2.Request) -> None:
    """The SDK would wait for a stuck server for as long as the kernel waits for a plugin."""
    if request.method == "DELETE":
        request.extensions["timeout"] = httpx2.Timeout(1).as_dict()


async def _inspect(response: httpx2.Response) -> None:
    if response.is_error and response.request.method == "POST":
        _refusals.get([]).append(response)
    if "text/event-stream" not in response.headers.get("content-type", ""):
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Bounded(response.stream)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE:
                raise Broken(TOO_LONG)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
