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

from snaffle.services.llm import ModelError

_KEEP_ALIVE = 60
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")


class Connections:
    """A shared pool slows down as streams multiply, so each open stream has a pool of one to itself."""

    def __init__(self, url: SplitResult) -> None:
        self._proxy = _proxy_for(url)
        try:
            # Loading certificates is slow, so it is done once, and only where they are needed.
            self._tls = httpcore2.default_ssl_context() if url.scheme == "https" else None
        except OSError as error:
            raise ModelError(f"cannot load the certificates in SSL_CERT_FILE: {error}") from None
        self._idle: deque[tuple[httpcore2.AsyncConnectionPool, float]] = deque()

    @property
    def proxied(self) -> bool:
        return self._proxy is not None

    async def take(self) -> httpcore2.AsyncConnectionPool:
        while self._idle and self._idle[0][1] < time.monotonic() - _KEEP_ALIVE:
            await self._idle.popleft()[0].aclose()
        if self._idle:
            return self._idle.pop()[0]
        return httpcore2.AsyncConnectionPool(ssl_context=self._tls, proxy=self._proxy)

    def put_back(self, pool: httpcore2.AsyncConnectionPool) -> None:
        self._idle.append((pool, time.monotonic()))

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop()[0].aclose()


async def send(pool: httpcore2.AsyncConnectionPool, request: httpcore2.Request) -> httpcore2.Response:
    """A server may close a kept connection just as it is reused. That is no failure: open another."""
    if pool.connections:
        with contextlib.suppress(httpcore2.ReadError, httpcore2.WriteError, httpcore2.RemoteProtocolError):
            return await pool.handle_async_request(request)
    return await pool.handle_async_request(request)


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
