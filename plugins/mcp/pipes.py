"""JSON-RPC over a pair of pipes, for both directions.

The SDK's own keeps a line of any length, leaves a call waiting when its answer is malformed, and as a
server reads in a thread that no signal can cancel.
"""

import contextlib
import itertools
import json
import math
from collections.abc import AsyncIterator, Callable

import anyio
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from snaffle.kernel import SnaffleError
from snaffle.services.content import well_formed
from snaffle.services.tools import map_text

MAX_MESSAGE = 64 * 2**20
"""Bytes."""
MAX_UNREAD = 10_000
"""Messages that the other side has not taken."""
TOO_LONG = f"It sent a message of over {MAX_MESSAGE >> 20} MiB."

Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]


class Broken(SnaffleError):
    """The connection cannot go on. The message is a sentence about the other side."""


@contextlib.asynccontextmanager
async def open_pipes(
    source: trio.abc.ReceiveStream,
    sink: trio.abc.SendStream,
    noise: Callable[[bytes], object],
    ended: Callable[[], object] = lambda: None,
) -> AsyncIterator[Streams]:
    """`noise` gets the lines that are no messages, and `ended` is called at the end of `source`."""
    arrive, inbox = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outbox, depart = anyio.create_memory_object_stream[SessionMessage](math.inf)

    async def take(line: bytes) -> None:
        try:
            message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            mended, is_request = _mend(line)
            if mended is None:
                noise(line)
                return
            if is_request and isinstance(mended, types.JSONRPCError):
                return await outbox.send(SessionMessage(mended))
            message = mended
        await arrive.send(SessionMessage(message))

    async def read() -> None:
        line = bytearray()
        with arrive, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            while chunk := await source.receive_some():
                first, *others = chunk.split(b"\n")
                line += first
                if len(line) > MAX_MESSAGE:
                    raise Broken(TOO_LONG)
                if outbox.statistics().current_buffer_used > MAX_UNREAD:
                    raise Broken("It keeps sending, and does not read what it is sent.")
                if others:
                    lines = (bytes(line), *others[:-1])
                    for may_be_json, run in itertools.groupby(lines, lambda whole: b"{" in whole):
                        if may_be_json:
                            for whole in run:
                                await take(whole)
                        else:
                            noise(b"\n".join(run))
                    line = bytearray(others[-1])
            noise(bytes(line))
        ended()

    async def write() -> None:
        """In a task of its own, so that a cancelled call cannot leave half a line."""
        with contextlib.suppress(trio.BrokenResourceError):
            async for item in depart:
                text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                await sink.send_all(f"{text}\n".encode())

    with inbox, depart:
        async with trio.open_nursery() as writer:
            writer.start_soon(write)
            with outbox:
                async with trio.open_nursery() as reader:
                    reader.start_soon(read)
                    yield inbox, outbox
                    reader.cancel_scope.cancel()
            writer.cancel_scope.relative_deadline = 1


def _mend(line: bytes) -> tuple[types.JSONRPCMessage | None, bool]:
    """Return what the line meant, or an error for whoever waits on its id, and whether it is a request.

    JavaScript that cuts a string in the middle of an emoji sends a lone surrogate, which pydantic refuses.
    """
    try:
        data = map_text(json.loads(line.decode("utf-8-sig", "replace")), well_formed)
    except (ValueError, RecursionError):
        return None, False
    if not isinstance(data, dict) or "jsonrpc" not in data:
        return None, False
    with contextlib.suppress(ValueError):
        return types.jsonrpc_message_adapter.validate_python(data, by_name=False), "method" in data
    if type(data.get("id")) not in (int, str):
        return None, False
    error = types.ErrorData(code=types.INVALID_REQUEST, message="The message is not valid JSON-RPC.")
    return types.JSONRPCError(jsonrpc="2.0", id=data["id"], error=error), "method" in data
