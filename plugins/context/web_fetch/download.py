"""Gets a page within the limits. No httpx2 client is used, so there are no cookies, proxies or .netrc."""

import contextlib
import math
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

import attrs
import httpx2
import trio

from snaffle.plugins.context.web_fetch.addresses import is_allowed
from snaffle.plugins.context.web_fetch.pages import to_text
from snaffle.plugins.context.web_fetch.urls import parse, site
from snaffle.services.tools import ToolError
from snaffle.support.threads import in_thread

_HEADERS = {
    "User-Agent": "Snaffle",
    "Accept": "text/markdown, text/html;q=0.9, */*;q=0.5",
    "Accept-Encoding": "gzip, deflate",
}
_NEXT_ADDRESS = 3
"""Seconds to wait for a connection, while the host has another address to try."""
_ERROR_SHOWN = 1000
"""Characters of an error page."""


@attrs.define
class Download:
    """One fetch, with the limits of the row's config."""

    allow_private: Sequence[str]
    max_bytes: int
    timeout: float
    max_redirects: int
    _spent: float = 0

    async def read(self, start: httpx2.URL, may_follow: Callable[[str], Awaitable[None]]) -> str:
        """Return the page as text, or raise `ToolError`. `may_follow` raises to refuse a redirect."""
        url = start
        for left in reversed(range(self.max_redirects + 1)):
            with self._attempt(url):
                async with self._get(url) as response:
                    if not response.has_redirect_location:
                        text = await self._text(url, response)
                        return text if url == start else f"[Redirected to {url}]\n\n{text}"
                url = parse(str(url.join(response.headers["location"])))
            if left:
                await may_follow(str(url))
        raise ToolError(f"{start} redirects more than {self.max_redirects} times.")

    @contextlib.contextmanager
    def _attempt(self, url: httpx2.URL) -> Iterator[None]:
        """Count the block's time against the limit, and put its failures into words."""
        started = trio.current_time()
        try:
            with trio.fail_after(max(0, self.timeout - self._spent)):
                yield
        except trio.TooSlowError:
            raise ToolError(f"{url} took longer than the limit of {self.timeout:g} s.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
            raise ToolError(f"Cannot fetch {url}: {_cause(error)}") from None
        self._spent += trio.current_time() - started

    @contextlib.asynccontextmanager
    async def _get(self, url: httpx2.URL) -> AsyncIterator[httpx2.Response]:
        addresses = await self._resolve(url)
        secure = url.scheme == "https"
        tls = (
            await in_thread(httpx2.create_ssl_context) if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        async with httpx2.AsyncHTTPTransport(tls) as transport:
            for address in addresses[:-1]:
                with contextlib.suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                    response = await transport.handle_async_request(_request(url, address, _NEXT_ADDRESS))
                    break
            else:
                response = await transport.handle_async_request(_request(url, addresses[-1], math.inf))
            async with contextlib.aclosing(response):
                yield response

    async def _resolve(self, url: httpx2.URL) -> list[str]:
        host = url.raw_host.decode()
        found = await trio.socket.getaddrinfo(host, None, type=trio.socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        for address in addresses:
            if not is_allowed(host, address, self.allow_private):
                raise ToolError(
                    f"{host} is at {address}, which is not a public address. To allow it, the user can add"
                    f' "{host}" to allow_private in the config of the row web-fetch.'
                )
        return addresses

    async def _text(self, url: httpx2.URL, response: httpx2.Response) -> str:
        too_large = ToolError(f"{url} is over the limit of {self.max_bytes:,} bytes.")
        if int(response.headers.get("content-length", "0")) > self.max_bytes:
            raise too_large
        coding = response.headers.get("content-encoding", "").lower()
        if coding not in ("", "identity", "gzip", "deflate"):
            raise ToolError(f'{url} is compressed as "{coding}", which was not asked for.')
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        sent = await _collect(aiter(response.stream), self.max_bytes, too_large)
        # httpx2 decompresses a piece at a time, so a small body that unpacks to gigabytes is caught early.
        packed = httpx2.Response(200, headers={"content-encoding": coding}, stream=httpx2.ByteStream(sent))
        body = await _collect(packed.aiter_bytes(), self.max_bytes, too_large)
        kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
        text = await in_thread(
            to_text, body, kind, response.charset_encoding, str(url), abandon_on_cancel=True
        )
        if not response.is_success:
            status = f"{response.status_code} {response.reason_phrase}"
            raise ToolError(f"{url} answered {status}.\n{(text or '')[:_ERROR_SHOWN]}".strip())
        if text is None:
            raise ToolError(f"{url} is {kind or 'binary'}, and only pages and text can be read.")
        return text or "[The page has no text. It may need JavaScript.]"


def _request(url: httpx2.URL, address: str, patience: float) -> httpx2.Request:
    """Aim at the address that was checked, so that no second look-up can give another."""
    return httpx2.Request(
        "GET",
        url.copy_with(host=address),
        headers={"Host": site(url), **_HEADERS},
        extensions={"sni_hostname": url.raw_host.decode(), "timeout": {"connect": patience}},
    )


async def _collect(pieces: AsyncIterator[bytes], limit: int, too_large: ToolError) -> bytes:
    data = bytearray()
    async with contextlib.aclosing(pieces):  # type: ignore[type-var]
        async for piece in pieces:
            data += piece
            if len(data) > limit:
                raise too_large
    return bytes(data)


def _cause(error: BaseException) -> str:
    """A failed TLS handshake arrives wrapped in errors that have no message."""
    while not str(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    return str(error) or type(error).__name__
