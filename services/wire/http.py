"""Posts a request to a model's server and feeds the answer to a reader."""

import contextlib
import functools
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

import attrs
import trio

from snaffle.services.content import well_formed
from snaffle.services.llm import Completion, ModelError
from snaffle.services.wire.errors import WrongUrl, failure
from snaffle.services.wire.sse import Splitter

if TYPE_CHECKING:
    import ssl

    import httpx2

MAX_SECONDS = 4 * 3600
"""For one reply, however steadily it trickles in."""
_KEEP_ALIVE = 60
_MAX_ERROR_BODY = 64 * 1024
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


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


@attrs.define(eq=False)
class Endpoint:
    """A server. Redirects are not followed, so the key goes to `base_url` and nowhere else."""

    name: str
    base_url: str = attrs.field(repr=False)
    key: Callable[[], str | None] = lambda: None
    key_step: str = ""
    """A sentence that says how to set the key."""
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    connect_timeout: float = 15
    idle_timeout: float = 300
    mask: Callable[[str], str] = lambda text: text
    # A shared pool slows down as streams multiply, so each open stream has a client to itself.
    _idle: deque[tuple["httpx2.AsyncClient", float]] = attrs.field(init=False, factory=deque, repr=False)
    _tls: "ssl.SSLContext | None" = attrs.field(init=False, default=None)
    _has_answered: bool = attrs.field(init=False, default=False)

    async def post(
        self, path: str, body: bytes, reader: Reader, sign: Callable[[str | None], dict[str, str]]
    ) -> Completion:
        """Send `body`, with the headers that `sign` makes of the key. Raises `ModelError`."""
        key = self.key()
        try:
            if key and not (key.isascii() and key.isprintable()):
                raise ModelError(f"the API key has characters that no key has. {self.key_step}")
            return await self._post(path, body, reader, sign(key))
        except ModelError as error:
            text = str(error)
            if isinstance(error, WrongUrl):
                text = (
                    f"{self._shown(path)} is not a model's API ({text}). Check the base URL, which often "
                    "ends in /v1, and any proxy in between."
                )
            # Servers quote keys back, and their words may hold anything.
            text = self.mask(text.replace(key, "[key]") if key and len(key) > 7 else text)
            text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", well_formed(text[:800])).strip()
            error.args = (f"{self.name}: {text}",)
            raise error from None

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop()[0].aclose()

    async def _post(self, path: str, body: bytes, reader: Reader, signature: dict[str, str]) -> Completion:
        import httpx2

        headers = {"content-type": "application/json", "user-agent": "snaffle", **signature, **self.headers}
        client = self._idle.pop()[0] if self._idle else self._new_client()
        splitter = Splitter(reader.feed)
        try:
            with trio.move_on_after(MAX_SECONDS) as scope:
                request = httpx2.Request("POST", _url(self.base_url, path), headers=headers, content=body)
                response = await client.send(request, stream=True)
                self._has_answered = True
                async with (
                    contextlib.aclosing(response),
                    contextlib.aclosing(response.aiter_bytes()) as pieces,
                ):
                    if not response.is_success:
                        said = b""
                        async for piece in pieces:
                            if len(said := said + piece) > _MAX_ERROR_BODY:
                                break
                        raise self._refusal(response, said)
                    async for piece in pieces:
                        splitter.feed(piece)
                        if reader.done:
                            # Reading to the end frees the connection for reuse, but is not worth a wait.
                            scope.deadline = min(scope.deadline, trio.current_time() + 1)
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            with contextlib.suppress(ModelError):
                return reader.completion()
            raise self._broken(error, path) from None
        finally:
            self._idle.append((client, time.monotonic()))
        if scope.cancelled_caught and not reader.done:
            raise ModelError(f"the reply went past the limit of {MAX_SECONDS // 3600} hours.")
        while self._idle and self._idle[0][1] < time.monotonic() - _KEEP_ALIVE:
            await self._idle.popleft()[0].aclose()
        if (whole := splitter.close()) is not None:
            reader.feed_whole(whole)
        return reader.completion()

    def _new_client(self) -> "httpx2.AsyncClient":
        import ssl

        import httpx2

        url = urlsplit(self.base_url)
        try:
            if self._tls is None:
                # Loading certificates is slow. Plain HTTP gets a context that trusts no one.
                plain = url.scheme == "http"
                self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else httpx2.create_ssl_context()
            return httpx2.AsyncClient(
                verify=self._tls,
                trust_env=not _LOOPBACK.fullmatch(url.hostname or ""),  # No proxy can reach our loopback.
                timeout=httpx2.Timeout(self.idle_timeout, connect=self.connect_timeout, pool=None),
                limits=httpx2.Limits(keepalive_expiry=_KEEP_ALIVE),
            )
        except OSError as error:
            raise ModelError(f"cannot load the certificates in SSL_CERT_FILE: {error}") from None
        except (ValueError, ImportError, httpx2.InvalidURL) as error:
            raise ModelError(
                f"cannot use the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY: {error}"
            ) from None

    def _refusal(self, response: "httpx2.Response", said: bytes) -> ModelError:
        status, headers = response.status_code, response.headers
        if status < 400:
            return WrongUrl(f"HTTP {status} redirects to {headers.get('location', '?').partition('?')[0]}")
        if said.lstrip().startswith(b"<"):
            error = failure(f"{response.reason_phrase}, in a web page", status, key_step=self.key_step)
            if type(error) is ModelError and not error.retryable and status not in (401, 402):
                return WrongUrl(str(error))
        else:
            error = failure(said or response.reason_phrase, status, key_step=self.key_step)
        if (advice := headers.get("x-should-retry")) in ("true", "false"):
            error.retryable = advice == "true"
        error.retry_after = _retry_after(headers)
        return error

    def _broken(self, error: Exception, path: str) -> ModelError:
        import httpx2

        url, cause = self._shown(path), _root_cause(error)
        match error:
            case httpx2.ConnectTimeout():
                text = f"no connection to {url} within {self.connect_timeout:g} s."
            case httpx2.TimeoutException():
                text = f"{url} was silent for {self.idle_timeout:g} s."
            case httpx2.InvalidURL():
                return ModelError(f"the base URL is not valid ({cause}).")
            case httpx2.ConnectError() if "CERTIFICATE_VERIFY_FAILED" in cause:
                return ModelError(
                    f"the certificate of {url} is not trusted. For a private CA, set SSL_CERT_FILE. ({cause})"
                )
            case httpx2.ConnectError() | httpx2.ProxyError():
                # A server that has answered may be restarting. One that never has is a mistake to report.
                return ModelError(
                    f"cannot connect to {url} ({cause}). Check that the server is running, the base URL, "
                    "and any proxy.",
                    retryable=self._has_answered,
                )
            case _:
                text = f"the connection to {url} broke ({cause})."
        return ModelError(text, retryable=True)

    def _shown(self, path: str) -> str:
        """The URL, without the parts that may hold a secret."""
        url = urlsplit(_join(self.base_url, path))
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def _join(base_url: str, path: str) -> str:
    """People also paste the whole URL, or one that already has the `/v1` that `path` starts with."""
    url = urlsplit(base_url)
    base = url.path.rstrip("/").removesuffix(path)
    if path.startswith("/v1/"):
        base = base.removesuffix("/v1")
    return url._replace(path=base + path).geturl()


@functools.lru_cache(maxsize=64)
def _url(base_url: str, path: str) -> "httpx2.URL":
    import httpx2

    return httpx2.URL(_join(base_url, path))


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
