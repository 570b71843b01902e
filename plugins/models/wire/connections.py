"""Connections to one server, by way of the proxy and the certificates that the environment names.

These come from httpcore2, the layer under httpx2. Cookies, redirects and logging of URLs are not wanted
here, and they cost a fifth of a request.
"""

import contextlib
import ipaddress
import re
import time
from collections import deque
from importlib.util import find_spec
from urllib.parse import SplitResult, unquote, urlsplit

import httpcore2

from snaffle.plugins.models.wire.sockets import Sockets
from snaffle.services.llm import ModelError

Connection = httpcore2.AsyncConnectionInterface

_KEEP_ALIVE = 60
_STALE = (httpcore2.ConnectionNotAvailable, httpcore2.ReadError, httpcore2.RemoteProtocolError)
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")


class Connections:
    """A shared pool slows down as streams multiply, so idle connections wait on a plain stack."""

    def __init__(self, url: SplitResult) -> None:
        proxy = _proxy_for(url)
        try:
            # Loading certificates is slow, so it is done once, and only where they are needed.
            tls = httpcore2.default_ssl_context() if url.scheme == "https" else None
        except OSError as error:
            raise ModelError(f"cannot load the certificates in SSL_CERT_FILE: {error}") from None
        self.proxied = proxy is not None
        self._new = httpcore2.AsyncConnectionPool(tls, proxy, network_backend=Sockets()).create_connection
        self._idle: deque[tuple[Connection, float]] = deque()

    async def send(self, request: httpcore2.Request) -> tuple[Connection, httpcore2.Response]:
        """Close the response, and then `put_back` the connection."""
        while self._idle and self._idle[0][1] < time.monotonic() - _KEEP_ALIVE:
            await self._idle.popleft()[0].aclose()
        if self._idle:
            connection = self._idle.pop()[0]
            try:
                return connection, await connection.handle_async_request(request)
            except _STALE:
                pass  # A server may close a kept connection just as it is reused. That is no failure.
            except BaseException:
                self.put_back(connection)
                raise
        connection = self._new(request.url.origin)
        return connection, await connection.handle_async_request(request)

    def put_back(self, connection: Connection) -> None:
        if connection.is_available():  # Otherwise it has closed itself.
            self._idle.append((connection, time.monotonic()))

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop()[0].aclose()


def login(url: SplitResult) -> tuple[bytes, bytes] | None:
    if not url.username and not url.password:
        return None
    return unquote(url.username or "").encode(), unquote(url.password or "").encode()


def _proxy_for(url: SplitResult) -> httpcore2.Proxy | None:
    if _LOOPBACK.fullmatch(host := url.hostname or ""):  # No proxy can reach this machine's loopback.
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or proxy_bypass(f"{host}:{url.port}" if url.port else host):
        return None
    for network in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    with contextlib.suppress(ValueError, TypeError):
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("socks5", "socks5h") and not find_spec("socksio"):
            raise ModelError("a SOCKS proxy needs the socksio package. Run: pip install socksio")
        if proxy.scheme in ("http", "https", "socks5", "socks5h") and proxy.hostname:
            return httpcore2.Proxy(f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}", login(proxy))
    raise ModelError(f"the proxy in {url.scheme.upper()}_PROXY or ALL_PROXY is not an http or socks5 URL.")
