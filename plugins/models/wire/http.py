"""Posts a request to a model's server and feeds the answer to a reader."""

import contextlib
import functools
import math
import re
import time
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Protocol
from urllib.parse import SplitResult, urlsplit

import httpcore2
import trio

from snaffle.plugins.models.wire.connections import Connections, login
from snaffle.plugins.models.wire.errors import WrongUrl, failure
from snaffle.plugins.models.wire.sse import Splitter
from snaffle.services.content import well_formed
from snaffle.services.llm import Completion, ModelError

MAX_SECONDS = 4 * 3600
"""For one reply, however steadily it trickles in."""
_MAX_ERROR_BODY = 64 * 1024
_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "snaffle"}
_BROKEN = (httpcore2.NetworkError, httpcore2.ProtocolError, httpcore2.ProxyError, httpcore2.TimeoutException)


class Reader(Protocol):
    """Reads one reply in one API's format."""

    done: bool
    """The stream's last event has come."""

    def feed(self, data: bytes) -> None:
        """Take the JSON of one event."""

    def feed_whole(self, data: bytes) -> None:
        """Take a reply that came as one document, although a stream was asked for."""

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

    `key_step` is a sentence that says how to set the key, and `mask` takes secrets out of errors.
    """

    def __init__(
        self,
        name: str,
        base_url: str,
        *,
        key: Callable[[], str | None] = lambda: None,
        key_step: str = "",
        headers: Mapping[str, str] = {},
        connect_timeout: float = 15,
        idle_timeout: float = 300,
        mask: Callable[[str], str] = lambda text: text,
    ) -> None:
        self._name = name
        self._url = urlsplit(base_url)
        self._key = key
        self._key_step = key_step
        self._headers = {"host": self._url.netloc.rpartition("@")[2]}
        self._headers |= {header.lower(): value.strip() for header, value in headers.items()}
        if user := login(self._url):
            self._headers["authorization"] = f"Basic {b64encode(b':'.join(user)).decode()}"
        self._connect_timeout = connect_timeout
        self._idle_timeout = idle_timeout
        self._mask = mask
        self._connections: Connections | None = None
        self._has_answered = False

    async def post(
        self, path: str, body: bytes, reader: Reader, sign: Callable[[str | None], dict[str, str]]
    ) -> Completion:
        """Send `body`, with the headers that `sign` makes of the key. Raises `ModelError`."""
        key, (url, shown) = self._key(), _locate(self._url, path)
        try:
            if key and not (key.isascii() and key.isprintable()):
                raise ModelError(f"the API key has characters that no key has. {self._key_step}")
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
            text = self._mask(text.replace(key, "[secret]") if key and len(key) > 7 else text)
            text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", well_formed(text[:800])).strip()
            error.args = (f"{self._name}: {text}",)
            error.__context__ = None
            raise

    async def aclose(self) -> None:
        if self._connections:
            await self._connections.aclose()

    async def _exchange(
        self, url: httpcore2.URL, headers: dict[str, str], body: bytes, reader: Reader
    ) -> None:
        connections = self._connections = self._connections or Connections(self._url)
        request = httpcore2.Request(
            "POST",
            url,
            headers=[*headers.items(), ("content-length", str(len(body)))],
            content=body,
            extensions={"timeout": {"connect": self._connect_timeout}},
        )
        splitter, patience = Splitter(reader.feed), _Patience(self._idle_timeout)
        with patience.scope as scope:
            connection, response = await connections.send(request)
            self._has_answered, pieces = True, response.aiter_stream()
            try:
                patience.renew()
                if response.status >= 300:
                    raise await self._refusal(response, pieces)
                async for piece in pieces:
                    splitter.feed(piece)
                    if reader.done:
                        # Reading to the end frees the connection for reuse, but is not worth a wait.
                        scope.deadline = min(scope.deadline, trio.current_time() + 1)
                    else:
                        patience.renew()
            finally:
                with trio.CancelScope(shield=True):
                    await pieces.aclose()
                    await response.aclose()
                connections.put_back(connection)
        if scope.cancelled_caught and not reader.done:
            if scope.deadline < patience.limit:
                raise httpcore2.ReadTimeout
            raise ModelError(f"the reply went past the limit of {MAX_SECONDS // 3600} hours.")
        if (whole := splitter.close()) is not None:
            reader.feed_whole(whole)

    async def _refusal(self, response: httpcore2.Response, pieces: AsyncIterator[bytes]) -> ModelError:
        status, reason, said = response.status, response.extensions["reason_phrase"].decode("latin-1"), b""
        headers = {name.decode().lower(): value.decode("latin-1") for name, value in response.headers}
        # The status says more than a broken or stalled body does.
        with contextlib.suppress(*_BROKEN), trio.move_on_after(self._idle_timeout / 2):
            async for piece in pieces:
                if len(said := said + piece) > _MAX_ERROR_BODY:
                    break
        if status < 400:
            return WrongUrl(f"HTTP {status} redirects to {headers.get('location', '?').partition('?')[0]}")
        if said.lstrip().startswith(b"<"):
            error = failure(f"{reason}, in a web page", status, key_step=self._key_step)
            if type(error) is ModelError and not error.retryable and status not in (401, 402):
                return WrongUrl(str(error))
        else:
            error = failure(said or reason, status, key_step=self._key_step)
        if (advice := headers.get("x-should-retry")) in ("true", "false"):
            error.retryable = advice == "true"
        error.retry_after = _retry_after(headers)
        return error

    def _broken(self, error: Exception, url: str) -> ModelError:
        cause = _root_cause(error)
        if self._connections and self._connections.proxied:
            url = f"{url}, by way of the proxy,"
        match error:
            case httpcore2.ConnectTimeout():
                text = f"no connection to {url} within {self._connect_timeout:g} s."
            case httpcore2.TimeoutException():
                text = f"{url} was silent for {self._idle_timeout:g} s."
            case httpcore2.ConnectError() if "CERTIFICATE_VERIFY_FAILED" in cause:
                return ModelError(
                    f"the certificate of {url} is not trusted. For a private CA, set SSL_CERT_FILE. ({cause})"
                )
            case httpcore2.ConnectError() | httpcore2.ProxyError():
                # A server that has answered may be restarting. One that never has is a mistake to report.
                return ModelError(
                    f"cannot connect to {url} ({cause}). Check the base URL, and that the server is running.",
                    retryable=self._has_answered,
                )
            case _:
                text = f"the connection to {url} broke ({cause})."
        return ModelError(text, retryable=True)


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@functools.lru_cache(maxsize=64)
def _locate(base: SplitResult, path: str) -> tuple[httpcore2.URL, str]:
    """Return the URL to post to, and the same without the parts that may hold a secret."""
    # People also paste the whole URL, or one that already has the /v1 that `path` starts with.
    start = base.path.rstrip("/").removesuffix(path)
    if path.startswith("/v1/"):
        start = start.removesuffix("/v1")
    shown = f"{base.scheme}://{base.netloc.rpartition('@')[2]}{start}{path}"
    return httpcore2.URL(f"{shown}?{base.query}"), shown


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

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
