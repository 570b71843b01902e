"""trio's sockets, as httpcore2's network backend.

Its own backend sends a request's head and body in two packets, and gives each read a cancel scope, which is a
sixth of the cost of a chunk. Here only connecting has a timeout. The caller bounds the rest.
"""

import math
import ssl
from typing import Any

import httpcore2
import trio

_WORTH_COPYING = 64 * 1024
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


class Sockets(httpcore2.AsyncNetworkBackend):
    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *unused: Any, **options: Any
    ) -> httpcore2.AsyncNetworkStream:
        with _within(timeout):
            try:
                stream = await trio.open_tcp_stream(host, port)
            except OSError as error:
                raise httpcore2.ConnectError(error) from error
            return _Stream(stream, stream.socket)
        raise httpcore2.ConnectTimeout


class _Stream(httpcore2.AsyncNetworkStream):
    """Holds what is written until the answer is read."""

    def __init__(self, stream: trio.abc.Stream, socket: trio.socket.SocketType) -> None:
        self._stream = stream
        self._socket = socket
        self._held: list[bytes] = []

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if self._held and len(self._held[-1]) + len(buffer) <= _WORTH_COPYING:
            self._held[-1] += buffer
        elif buffer:
            self._held.append(buffer)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._held:
            await self._send()
        try:
            return bytes(await self._stream.receive_some(max_bytes))
        except _BROKEN as error:
            raise httpcore2.ReadError(error) from error

    async def _send(self) -> None:
        held, self._held = self._held, []
        try:
            for data in held:
                await self._stream.send_all(data)
        except _BROKEN:
            return  # A server may refuse a request half-way. The read tells why.

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.AsyncNetworkStream:
        tls = trio.SSLStream(
            self._stream, ssl_context, server_hostname=server_hostname, https_compatible=True
        )
        with _within(timeout):
            try:
                await tls.do_handshake()
            except BaseException as error:
                await trio.aclose_forcefully(self._stream)
                if isinstance(error, _BROKEN):
                    raise httpcore2.ConnectError(error) from error
                raise
            return _Stream(tls, self._socket)
        raise httpcore2.ConnectTimeout

    async def aclose(self) -> None:
        await self._stream.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._socket.is_readable() if info == "is_readable" else None


def _within(timeout: float | None) -> trio.CancelScope:
    return trio.CancelScope(relative_deadline=timeout or math.inf)
