"""The providers that are reached over HTTP: those built in, and any that config adds."""

import functools
import os
import re
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlsplit

import msgspec

from snaffle.kernel import ConfigError, Context, suggest
from snaffle.plugins.models.providers.settings import BUILT_IN, Settings, url_fault
from snaffle.services.credentials import Credentials, looks_secret, variable_of
from snaffle.services.llm import Adapter, Completion, Llm, ModelTransport, NoModel, OnChunk, Provider, Request

if TYPE_CHECKING:
    from snaffle.plugins.models.wire.http import Endpoint


def apply(
    ctx: Context,
    llm: Llm,
    credentials: Credentials,
    transport: ModelTransport | None,
    config: dict[str, Settings],
) -> None:
    """Register the built-in providers and those in `config`."""
    for name in {**BUILT_IN, **config}:
        _check(name, given := config.get(name, Settings()))
        remote = _Remote(name, given, credentials, transport)
        ctx.defer(remote.aclose)
        llm.register(remote.provider())


def _check(name: str, settings: Settings) -> None:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f'The provider\'s name "{name}" may have only letters, digits, ".", "_" and "-".')
    if name not in BUILT_IN and settings.base_url is None:
        raise ConfigError(f'"{name}" is not built in, so it needs a base_url.{suggest(name, BUILT_IN)}')
    try:
        msgspec.json.encode(settings.body)
    except TypeError as error:
        raise ConfigError(f"{name}: the body is not JSON: {error}.") from None


class _Remote:
    """A provider's adapter. It imports HTTP and its API's codec on first use, to keep start-up short."""

    def __init__(
        self, name: str, given: Settings, credentials: Credentials, transport: ModelTransport | None
    ) -> None:
        self.settings = settings = given.over(BUILT_IN.get(name, Settings()))
        self._name = name
        self._credentials = credentials
        self._transport = transport
        self._key_variable = settings.api_key_env or variable_of(name)
        self._url_variable = variable_of(name).removesuffix("API_KEY") + "BASE_URL"
        # A key that was set for a gateway, as the providers' own SDKs do it, must not go anywhere else.
        address = (given.base_url or os.environ.get(self._url_variable) or settings.base_url or "").strip()
        fault = url_fault(address)
        self._url = "" if fault else address
        self._url_step = f"mend {self._url_variable}, which {fault}" if address else "pass --base-url URL"
        self._endpoint: Endpoint | None = None

        credentials.declare(self._key_variable)
        url = urlsplit(self._url)
        for label, value in [*settings.headers.items(), *parse_qsl(url.query), ("password", url.password)]:
            if looks_secret(label) and value and value.strip():
                credentials.protect(value.split()[-1])  # Without a "Bearer" before it.

    def provider(self) -> Provider:
        known = self._name, self, self.settings.default_model, self.lacks, self.context_window
        return Provider(*known, url=self._url or None, key_variable=self._key_variable)

    def lacks(self) -> str | None:
        if not self._url:
            return self._url_step
        if not self.settings.api_key_env:
            return None
        if not self._credentials.get(self._key_variable):
            return self._key_step()
        return self._credentials.withheld(self._key_variable, self._url)

    def context_window(self, model: str) -> int | None:
        windows = self.settings.context_windows
        matching = (tokens for pattern, tokens in windows.items() if fnmatchcase(model, pattern))
        return next(matching, self.settings.context_window)

    def body(self, request: Request) -> bytes:
        return self._adapter.body(request)

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        bound_elsewhere = (
            self.settings.api_key_env
            and self._url
            and self._credentials.withheld(self._key_variable, self._url)
        )
        if step := bound_elsewhere if self._url else self._url_step:
            raise NoModel(f"To use {request.model}, {step}.")
        return await self._adapter.stream(request, on_chunk)

    async def aclose(self) -> None:
        if self._endpoint:
            await self._endpoint.aclose()

    def _key_step(self) -> str:
        name, variable = self._name, self._key_variable
        if step := self._credentials.withheld(variable, self._url):
            return step
        by_name = name in BUILT_IN and variable == variable_of(name)
        return f"set {variable}, or run: snaffle auth set {name if by_name else variable}"

    @functools.cached_property
    def _adapter(self) -> Adapter:
        from snaffle.plugins.models.wire.http import Endpoint

        settings = self.settings
        self._endpoint = endpoint = Endpoint(
            self._name,
            self._url,
            key=functools.partial(self._credentials.key_for, self._key_variable, self._url),
            key_step=lambda: f"To mend it, {self._key_step()}. ",
            headers=settings.headers,
            connect_timeout=settings.connect_timeout,
            idle_timeout=settings.idle_timeout,
            mask=self._credentials.mask,
            transport=self._transport,
        )
        match settings.api:
            case "messages":
                from snaffle.plugins.models.wire.messages import MessagesAdapter

                return MessagesAdapter(endpoint, settings.body)
            case "responses":
                from snaffle.plugins.models.wire.responses import ResponsesAdapter

                return ResponsesAdapter(endpoint, settings.body)
            case "chat" | None:
                from snaffle.plugins.models.wire.chat import ChatAdapter

                is_openai = self._name == "openai" or urlsplit(self._url).hostname == "api.openai.com"
                return ChatAdapter(endpoint, settings.body, bool(settings.needs_reasoning), is_openai)
