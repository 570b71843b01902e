"""Posts a request to a model's server and feeds the answer to a reader."""

import contextlib
import functools
import math
import re
import time
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Protocol
from urllib.parse import SplitResult, unquote, urlsplit

import httpx2
import trio

from snaffle.plugins.models.wire.connections import Connections, UnqueuedLookups
from snaffle.plugins.models.wire.errors import WrongUrl, failure
from snaffle.plugins.models.wire.sse import Splitter
from snaffle.services.content import well_formed
from snaffle.services.credentials import MASK
from snaffle.services.llm import Completion, ModelError, ModelTransport

MAX_SECONDS = 4 * 3600
"""For one reply, however steadily it trickles in."""
_MAX_ERROR_BODY = 64 * 1024
_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "snaffle"}
_BROKEN = (httpx2.TransportError, httpx2.DecodingError)


class Reader(Protocol):
    """Reads one reply in one API's format."""

    done: bool
    """The stream's last event has come."""

    def feed(self, data: bytes) -> None:
        """Take the JSON of one event, or of a whole reply."""

    def end_whole(self) -> None:
        """End a body that was plain JSON, although a stream was asked for. Raises `ModelError`."""

    def completion(self) -> Completion:
        """Return the reply. Raises `ModelError` if it was cut short."""


class _Patience:
    """Cancels a reply that is silent for `seconds`, or that reaches `MAX_SECONDS`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._now = trio.lowlevel.current_clock().current_time
        self.limit = self._now() + MAX_SECONDS
        self.scope = trio.CancelScope()
        self._good_until = -math.inf
        self.renew()

    def renew(self) -> None:
        """Moving a deadline costs as much as a chunk, so each move adds a hundredth to cover the next few."""
        if (now := self._now()) > self._good_until:
            self._good_until = now + min(self._seconds, MAX_SECONDS) / 100
            self.scope.deadline = min(self._good_until + self._seconds, self.limit)


class Endpoint:
    """A server. Redirects are not followed, so the key goes to `base_url` and nowhere else.

    `key_step` gives a sentence that says how to set the key, and `mask` takes secrets out of errors.
    Without a `transport`, the endpoint keeps connections of its own.
    """

    def __init__(
        self,
        name: str,
        base_url: str,
        *,
        key: Callable[[], str | None] = lambda: None,
        key_step: Callable[[], str] = str,
        headers: Mapping[str, str] = {},
        connect_timeout: float = 15,
        idle_timeout: float = 300,
        mask: Callable[[str], str] = lambda text: text,
        transport: ModelTransport | None = None,
    ) -> None:
        self._name = name
        self._url = urlsplit(base_url)
        self._key = key
        self._key_step = key_step
        self._headers = {"host": self._url.netloc.rpartition("@")[2]}
        self._headers |= {header.lower(): value.strip() for header, value in headers.items()}
        self._login = ""
        if self._url.username or self._url.password:
            login = unquote(f"{self._url.username or ''}:{self._url.password or ''}")
            self._login = b64encode(login.encode()).decode()
            self._headers["authorization"] = f"Basic {self._login}"
        self._connect_timeout = connect_timeout
        self._idle_timeout = idle_timeout
        self._mask = mask
        self._transport = transport
        self._connections: Connections | None = None
        self._has_answered = False

    async def post(
        self, path: str, body: bytes, reader: Reader, sign: Callable[[str | None], dict[str, str]]
    ) -> Completion:
        """Send `body`, with the headers that `sign` makes of the key. Raises `ModelError`."""
        key = self._key()
        try:
            url, shown = _locate(self._url, path)
            if key and not (key.isascii() and key.isprintable()):
                raise ModelError(f"the API key has characters that no key has. {self._key_step()}")
            try:
                await self._exchange(url, {**_HEADERS, **sign(key), **self._headers}, body, reader)
            except _BROKEN as error:
                with contextlib.suppress(ModelError):  # It may have broken after the reply was whole.
                    return reader.completion()
                raise self._broken(error, shown) from None
            return reader.completion()
        except ModelError as error:
            text = str(error)
            if isinstance(error, WrongUrl):
                text = (
                    f"{shown} is not a model's API ({text}). Check the base URL, which often ends in /v1, "
                    "and any proxy in between."
                )
            # Servers quote keys back, and their words may hold anything.
            text = self._mask(text.replace(self._login, MASK) if self._login else text)
            text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", well_formed(text[:800])).strip()
            error.args = (f"{self._name}: {text}",)
            error.__cause__ = error.__context__ = None
            raise

    async def aclose(self) -> None:
        """Close the connections that are kept for reuse."""
        if self._connections:
            await self._connections.aclose()

    async def _exchange(self, url: httpx2.URL, headers: dict[str, str], body: bytes, reader: Reader) -> None:
        if self._transport is None:
            self._transport = self._connections = Connections(url)
        # Given a stream, httpx2 works out no headers, which is most of what a request costs to make.
        headers["content-length"] = str(len(body))
        extensions = {"timeout": {"connect": self._connect_timeout}}
        request = httpx2.Request(
            "POST", url, headers=headers, stream=httpx2.ByteStream(body), extensions=extensions
        )
        request.read()
        splitter, patience = Splitter(reader.feed), _Patience(self._idle_timeout)
        with patience.scope as scope:
            with UnqueuedLookups():
                response: httpx2.Response = await self._transport.handle_async_request(request)
            self._has_answered, pieces = True, _pieces(response)
            try:
                patience.renew()
                if response.status_code >= 300:
                    raise await self._rejection(response, pieces)
                async for piece in pieces:
                    splitter.feed(piece)
                    if reader.done:
                        # Reading to the end frees the connection for reuse, but is not worth a wait.
                        scope.deadline = min(scope.deadline, trio.current_time() + 1)
                    else:
                        patience.renew()
                await response.aclose()
            except BaseException:
                with trio.CancelScope(shield=True):
                    await response.aclose()
                    if isinstance(pieces, AsyncGenerator):
                        await pieces.aclose()
                raise
        if scope.cancelled_caught and not reader.done:
            if scope.deadline < patience.limit:
                raise httpx2.ReadTimeout("")
            raise ModelError(f"the reply went past the limit of {MAX_SECONDS // 3600} hours.")
        if splitter.close():
            reader.end_whole()

    async def _rejection(self, response: httpx2.Response, pieces: AsyncIterator[bytes]) -> ModelError:
        status, reason, headers, said = response.status_code, response.reason_phrase, response.headers, b""
        # The status says more than a broken or stalled body does.
        with contextlib.suppress(*_BROKEN), trio.move_on_after(self._idle_timeout / 2):
            async for piece in pieces:
                if len(said := said + piece) > _MAX_ERROR_BODY:
                    break
        if status < 400:
            return WrongUrl(f"HTTP {status} redirects to {headers.get('location', '?').partition('?')[0]}")
        if said.lstrip().startswith(b"<"):
            error = failure(f"{reason}, in a web page", status, key_step=self._key_step())
            if type(error) is ModelError and not error.retryable and status not in (401, 402):
                return WrongUrl(str(error))
        else:
            error = failure(said or reason, status, key_step=self._key_step())
        if (advice := headers.get("x-should-retry")) in ("true", "false"):
            error.retryable = advice == "true"
        if (wait := _retry_after(headers)) is not None:
            error.retry_after = wait
        return error

    def _broken(self, error: Exception, url: str) -> ModelError:
        cause = _root_cause(error)
        if self._connections and self._connections.proxied:
            url = f"{url}, by way of the proxy,"
        match error:
            case httpx2.ConnectTimeout():
                text = f"no connection to {url} within {self._connect_timeout:g} s."
            case httpx2.TimeoutException():
                text = f"{url} was silent for {self._idle_timeout:g} s."
            case httpx2.ConnectError() if "CERTIFICATE_VERIFY_FAILED" in cause:
                return ModelError(
                    f"the certificate of {url} is not trusted. For a private CA, set SSL_CERT_FILE. ({cause})"
                )
            case httpx2.ConnectError() | httpx2.ProxyError():
                # A server that has answered may be restarting. One that never has is a mistake to report.
                return ModelError(
                    f"cannot connect to {url} ({cause}). Check the base URL, and that the server is running.",
                    retryable=self._has_answered,
                )
            case _:
                text = f"the connection to {url} broke ({cause})."
        return ModelError(text, retryable=True)


def bearer(key: str | None) -> dict[str, str]:
    """Return the header that most APIs take a key in."""
    return {"authorization": f"Bearer {key}"} if key else {}


def _pieces(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Return the body's bytes, past httpx2's decoders unless the server compressed them unasked."""
    if "content-encoding" in response.headers:
        return response.aiter_bytes()
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    return aiter(response.stream)


@functools.lru_cache(maxsize=64)
def _locate(base: SplitResult, path: str) -> tuple[httpx2.URL, str]:
    """Return the URL to post to, and the same without the parts that may hold a secret."""
    # People also paste the whole URL, or one that already has the /v1 that `path` starts with.
    start = base.path.rstrip("/").removesuffix(path)
    if path.startswith("/v1/"):
        start = start.removesuffix("/v1")
    shown = f"{base.scheme}://{base.netloc.rpartition('@')[2]}{start}{path}"
    try:
        return httpx2.URL(f"{shown}?{base.query}" if base.query else shown), shown
    except httpx2.InvalidURL as error:
        raise ModelError(f"the base URL cannot be used. {error}") from None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    try:
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _root_cause(error: BaseException) -> str:
    """Libraries wrap the reason (refused, no such host, a bad certificate) in several vaguer errors."""
    text = str(error) or type(error).__name__
    while cause := (
        error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    ):
        error = cause
        if isinstance(error, ConnectionRefusedError):
            return "connection refused"
        if isinstance(error, OSError) and error.strerror:
            return error.strerror
    return text
