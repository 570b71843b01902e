"""The default transport: httpx2's, by way of the proxy and the certificates that the environment names.

No httpx2 client is used, since a client keeps cookies and logs URLs, which may hold a key.
"""

import contextlib
import functools
import ipaddress
import re
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx2
import trio

from snaffle.services.llm import ModelError
from snaffle.support.threads import in_thread

_KEEP_ALIVE = 60
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")
_for_a_model = ContextVar("for_a_model", default=False)
_has_resolver = trio.lowlevel.RunVar("has_resolver", default=False)


class Connections(httpx2.AsyncBaseTransport):
    """Gives each open stream to one server a transport of its own, as a shared pool slows down with many."""

    def __init__(self, url: httpx2.URL) -> None:
        proxy = _proxy_for(url)
        try:
            # Loading certificates is slow, so it is done once. Plain HTTP gets a context that trusts none.
            tls = (
                httpx2.create_ssl_context()
                if url.scheme == "https"
                else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            )
        except OSError as error:
            raise ModelError(f"cannot load the certificates in SSL_CERT_FILE: {error}") from None
        self.proxied = proxy is not None
        limits = httpx2.Limits(keepalive_expiry=_KEEP_ALIVE)
        self._new = functools.partial(httpx2.AsyncHTTPTransport, tls, proxy=proxy, limits=limits)
        self._idle: deque[tuple[httpx2.AsyncHTTPTransport, float]] = deque()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send the request. Closing the response frees its connection for the next."""
        while self._idle and self._idle[0][1] < time.monotonic() - _KEEP_ALIVE:
            await self._idle.popleft()[0].aclose()
        if self._idle:
            # A server may close a kept connection just as it is reused. That is no failure.
            with contextlib.suppress(httpx2.ReadError, httpx2.RemoteProtocolError):
                return await self._send(self._idle.pop()[0], request)
        return await self._send(self._new(), request)

    async def aclose(self) -> None:
        """Close the idle connections."""
        while self._idle:
            await self._idle.pop()[0].aclose()

    async def _send(self, transport: httpx2.AsyncHTTPTransport, request: httpx2.Request) -> httpx2.Response:
        try:
            response = await transport.handle_async_request(request)
        except BaseException:
            await transport.aclose()
            raise
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Body(response.stream, lambda: self._idle.append((transport, time.monotonic())))
        return response


class _Body(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, on_close: Callable[[], None]) -> None:
        self._stream = stream
        self._pieces = aiter(stream)
        self._on_close = on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._pieces

    async def aclose(self) -> None:
        # httpx2 nests generators, and leaves the inner ones of a half-read body to the garbage collector.
        # A read that is cancelled ends them all.
        if getattr(self._pieces, "ag_frame", True):  # A generator that has ended has no frame.
            with trio.CancelScope() as scope, contextlib.suppress(httpx2.TransportError):
                scope.cancel()
                async for _ in self._pieces:
                    pass
        await self._stream.aclose()
        self._on_close()


class _Resolver(trio.abc.HostnameResolver):
    """Looks names up as trio does, except that a model's host does not wait for one of trio's 40 threads."""

    async def getaddrinfo(self, *args: Any) -> Any:
        run = in_thread if _for_a_model.get() else trio.to_thread.run_sync
        return await run(functools.partial(socket.getaddrinfo, *args), abandon_on_cancel=True)

    async def getnameinfo(self, *args: Any) -> Any:
        return await trio.to_thread.run_sync(socket.getnameinfo, *args, abandon_on_cancel=True)


class UnqueuedLookups:
    """Keeps this task's look-ups of host names from queueing. A resolver that the program has set stays."""

    def __enter__(self) -> None:
        if not _has_resolver.get():
            theirs = trio.socket.set_custom_hostname_resolver(None)
            trio.socket.set_custom_hostname_resolver(theirs or _Resolver())
            _has_resolver.set(True)
        self._token = _for_a_model.set(True)

    def __exit__(self, *error: object) -> None:
        _for_a_model.reset(self._token)


def _proxy_for(url: httpx2.URL) -> httpx2.Proxy | None:
    if _LOOPBACK.fullmatch(url.host):  # No proxy can reach this machine's loopback.
        return None
    proxies = getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or proxy_bypass(f"{url.host}:{url.port}" if url.port else url.host):
        return None
    for network in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    with contextlib.suppress(ValueError, httpx2.InvalidURL):
        proxy = httpx2.Proxy(address if "://" in address else f"http://{address}")
        if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
            raise ModelError("a SOCKS proxy needs the socksio package. Run: pip install socksio")
        if proxy.url.host:
            return proxy
    raise ModelError(f"the proxy in {url.scheme.upper()}_PROXY or ALL_PROXY is not an http or socks5 URL.")
