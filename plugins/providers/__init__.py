"""The providers that are reached over HTTP: those built in, and any that config adds."""

import functools
import os
import re
from urllib.parse import urlsplit

import msgspec

from snaffle.kernel import ConfigError, Context, suggest
from snaffle.plugins.providers.settings import BUILT_IN, Settings, url_fault
from snaffle.services.credentials import Credentials, looks_secret, variable_of
from snaffle.services.llm import Adapter, Completion, Llm, OnChunk, Provider, Request
from snaffle.services.wire.http import Endpoint


def apply(ctx: Context, llm: Llm, credentials: Credentials, config: dict[str, Settings]) -> None:
    for name in {**BUILT_IN, **config}:
        given = config.get(name, Settings())
        _check(name, given)
        settings = given.over(BUILT_IN.get(name, Settings()))
        variable = settings.api_key_env or variable_of(name)
        credentials.declare(variable)
        for header, value in settings.headers.items():
            if looks_secret(header) and value.strip():
                credentials.protect(value.split()[-1])
        # A key that was set for a gateway, as the providers' own SDKs do it, must not go anywhere else.
        url = given.base_url or os.environ.get(_url_variable(name)) or settings.base_url or ""
        if not url_fault(url) and (password := urlsplit(url).password):
            credentials.protect(password)
        endpoint = Endpoint(
            name,
            url.strip(),
            key=functools.partial(credentials.get, variable),
            key_step=f"To mend it, {_key_step(name, variable)}. ",
            headers={header.lower(): value.strip() for header, value in settings.headers.items()},
            connect_timeout=settings.connect_timeout,
            idle_timeout=settings.idle_timeout,
            mask=credentials.mask,
        )
        ctx.defer(endpoint.aclose)
        llm.register(_provider(endpoint, settings))


def _check(name: str, settings: Settings) -> None:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f'The provider\'s name "{name}" may have only letters, digits, ".", "_" and "-".')
    if name not in BUILT_IN and settings.base_url is None:
        raise ConfigError(f'"{name}" is not built in, so it needs a base_url.{suggest(name, BUILT_IN)}')
    if settings.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", settings.api_key_env):
        raise ConfigError(
            f"{name}: api_key_env is a variable's name, such as {variable_of(name)}, not a key."
        )
    try:
        msgspec.json.encode(settings.body)
    except TypeError as error:
        raise ConfigError(f"{name}: the body is not JSON: {error}.") from None


def _url_variable(name: str) -> str:
    return variable_of(name).removesuffix("API_KEY") + "BASE_URL"


def _key_step(name: str, variable: str) -> str:
    by_name = name in BUILT_IN and variable == variable_of(name)
    return f"set {variable}, or run: snaffle auth set {name if by_name else variable}"


def _provider(endpoint: Endpoint, settings: Settings) -> Provider:
    def lacks() -> str | None:
        if not endpoint.base_url:
            return "pass --base-url URL"
        if fault := url_fault(endpoint.base_url):
            return f"mend {_url_variable(endpoint.name)}, which {fault}"
        if settings.api_key_env and not endpoint.key():
            return _key_step(endpoint.name, settings.api_key_env)
        return None

    return Provider(
        endpoint.name,
        _OnFirstUse(endpoint, settings),
        settings.default_model,
        lacks,
        context_window=lambda model: settings.context_window,
    )


class _OnFirstUse:
    """An adapter that imports its API's codec when it is first asked, which keeps start-up short."""

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self._endpoint = endpoint
        self._settings = settings

    def body(self, request: Request) -> bytes:
        return self._adapter.body(request)

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        return await self._adapter.stream(request, on_chunk)

    @functools.cached_property
    def _adapter(self) -> Adapter:
        endpoint, settings = self._endpoint, self._settings
        match settings.api:
            case "messages":
                from snaffle.plugins.providers.messages import MessagesAdapter

                return MessagesAdapter(endpoint, settings.body)
            case "responses":
                from snaffle.plugins.providers.responses import ResponsesAdapter

                return ResponsesAdapter(endpoint, settings.body)
            case "chat" | None:
                from snaffle.services.wire.chat import ChatAdapter

                return ChatAdapter(endpoint, settings.body, bool(settings.needs_reasoning))
