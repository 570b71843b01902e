"""The providers that are reached over HTTP: those built in, and any that config adds."""

import functools
import os
import re
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
import trio

from snaffle.kernel import ConfigError, Context, suggest
from snaffle.plugins.models.providers.settings import (
    BUILT_IN,
    MORE_BUILT_IN,
    Settings,
    settings_for,
    url_fault,
)
from snaffle.services.content import Document
from snaffle.services.credentials import Credentials, KeyStore, looks_secret, origin_of, variable_of
from snaffle.services.llm import (
    Adapter,
    Completion,
    Llm,
    ModelTransport,
    NoModel,
    OnChunk,
    Provider,
    Request,
)

if TYPE_CHECKING:
    from snaffle.plugins.models.wire.http import Endpoint
    from snaffle.plugins.models.wire.toolset import Toolset

_KNOWN = BUILT_IN | MORE_BUILT_IN
_BEFORE_STRUCTURED_OUTPUT = re.compile(r"gpt-3|gpt-4(-|$|o-2024-05)|claude-(3|(opus|sonnet)-4(-0|-2025|$))")
_NEEDS_PLAIN_SCHEMAS = re.compile(r"gemini|kimi|moonshot", re.IGNORECASE)


def apply(
    ctx: Context,
    llm: Llm,
    credentials: Credentials,
    keys: KeyStore | None,
    transport: ModelTransport | None,
    config: dict[str, Settings],
) -> None:
    """Register the built-in providers and those in `config`."""
    remotes: list[_Remote] = []
    for name in {**BUILT_IN, **config, **MORE_BUILT_IN}:
        _check(name, given := config.get(name, Settings()))
        remotes.append(remote := _Remote(name, given, credentials, keys, transport, remotes))
        ctx.defer(remote.aclose)
        llm.register(remote.provider())


def _check(name: str, settings: Settings) -> None:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f'The provider\'s name "{name}" may have only letters, digits, ".", "_" and "-".')
    if name not in _KNOWN and settings.base_url is None:
        raise ConfigError(f'"{name}" is not built in, so it needs a base_url.{suggest(name, _KNOWN)}')
    try:
        msgspec.json.encode(settings.body)
    except TypeError as error:
        raise ConfigError(f"{name}: the body is not JSON: {error}.") from None


class _Remote:
    """A provider's adapter. It imports HTTP and its API's codec on first use, to keep start-up short."""

    def __init__(
        self,
        name: str,
        given: Settings,
        credentials: Credentials,
        keys: KeyStore | None,
        transport: ModelTransport | None,
        peers: "list[_Remote]",
    ) -> None:
        self.settings = settings = settings_for(name, given)
        self._name = name
        self._credentials = credentials
        self._keys, self._peers = keys, peers
        self._transport = transport
        self._key_variable = settings.api_key_env or variable_of(name)
        self._url_variable = variable_of(name).removesuffix("API_KEY") + "BASE_URL"
        # A key that was set for a gateway, as the providers' own SDKs do it, must not go anywhere else.
        address = (given.base_url or os.environ.get(self._url_variable) or settings.base_url or "").strip()
        fault = url_fault(address)
        self._url = "" if fault else address
        self._url_step = f"mend {self._url_variable}, which {fault}" if address else "pass --base-url URL"
        self._url_is_built_in = bool(self._url) and not (given.base_url or os.environ.get(self._url_variable))
        self._endpoint: Endpoint | None = None
        self._closed = False

        credentials.declare(self._key_variable)
        url = urlsplit(self._url)
        for label, value in [*settings.headers.items(), *parse_qsl(url.query), ("password", url.password)]:
            if looks_secret(label) and value and value.strip():
                credentials.protect(value.split()[-1])  # Without a "Bearer" before it.

    def provider(self) -> Provider:
        known = self._name, self, self.settings.default_model, self.lacks, self.context_window
        return Provider(
            *known,
            url=self._url or None,
            key_variable=self._key_variable,
            native_output=self.native_output,
            idle_timeout=self.settings.idle_timeout,
            self_contained=self._transport is None,
        )

    def lacks(self) -> str | None:
        if not self._url:
            return self._url_step
        if not self.settings.api_key_env:
            return None
        if not self._credentials.get(self._key_variable):
            return self._key_step()
        return self._withheld()

    def context_window(self, model: str) -> int | None:
        windows = self.settings.context_windows
        matching = (tokens for pattern, tokens in windows.items() if fnmatchcase(model, pattern))
        return next(matching, self.settings.context_window)

    def native_output(self, model: str, schema: dict[str, Any]) -> bool:
        from snaffle.plugins.models.wire.schemas import strict

        able = self.settings.structured_output and not _BEFORE_STRUCTURED_OUTPUT.match(model)
        return bool(able) and strict(schema) is not None

    def body(self, request: Request) -> bytes:
        return self._adapter.body(self._toolset(request).outgoing(request))

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        bound_elsewhere = self.settings.api_key_env and self._url and self._withheld()
        if step := bound_elsewhere if self._url else self._url_step:
            raise NoModel(f"To use {request.model}, {step}.")
        self._check_takes(request)
        toolset = self._toolset(request)
        try:
            return toolset.incoming(await self._adapter.stream(toolset.outgoing(request), on_chunk))
        finally:
            if self._closed:  # The request outlasted a reload, and no other will use its connection.
                with trio.CancelScope(shield=True):
                    await self.aclose()

    async def aclose(self) -> None:
        self._closed = True
        if self._endpoint:
            await self._endpoint.aclose()

    def _check_takes(self, request: Request) -> None:
        from snaffle.plugins.models.wire.errors import HistoryRefused
        from snaffle.plugins.models.wire.transcript import refuse

        refused = self.settings.refuses or ()
        refuse(request, [name for name in refused if name != "documents"])
        if "documents" in refused:
            checked = request.memo.get(Document, ())  # So that a step looks only at its new messages.
            start = len(checked) if request.messages[: len(checked)] == checked else 0
            if any(
                isinstance(block, Document) for each in request.messages[start:] for block in each.content
            ):
                raise HistoryRefused(f"{request.model} does not take PDFs.", "documents")
            request.memo[Document] = tuple(request.messages)

    def _toolset(self, request: Request) -> "Toolset":
        """A gateway passes schemas on, so the model's name counts as well as the provider."""
        from snaffle.plugins.models.wire.toolset import Toolset

        if (plain := self.settings.plain_schemas) is None:
            plain = bool(_NEEDS_PLAIN_SCHEMAS.search(request.model_name))
        safe_keys = self.settings.api == "messages" or "claude" in request.model_name.lower()
        return Toolset.of(request, safe_keys=safe_keys, plain=plain)

    def _key(self) -> str | None:
        return None if self._contested() else self._credentials.key_for(self._key_variable, self._url)

    def _withheld(self) -> str | None:
        return self._credentials.withheld(self._key_variable, self._url) or self._contested()

    def _contested(self) -> str | None:
        """Keep from a built-in URL a stored key that is bound to no origin, and may be another provider's."""
        variable = self._key_variable
        if not self._rival or os.environ.get(variable, "").strip():
            return None
        if self._keys is None or self._keys.stored().get(variable) != ():
            return None
        return (
            f'say whom the stored {variable} is for, as the provider "{self._rival}" uses it too.'
            f" If it is for this one, run: snaffle auth set {variable} --base-url {origin_of(self._url)}"
        )

    @functools.cached_property
    def _rival(self) -> str | None:
        """If the user never chose this URL, a provider that takes the same key to another origin."""
        if not self._url_is_built_in:
            return None
        sharing = [peer for peer in self._peers if peer._key_variable == self._key_variable and peer._url]
        return next((peer._name for peer in sharing if origin_of(peer._url) != origin_of(self._url)), None)

    def _key_step(self) -> str:
        name, variable = self._name, self._key_variable
        if step := self._withheld():
            return step
        by_name = name in _KNOWN and variable == (_KNOWN[name].api_key_env or variable_of(name))
        return f"set {variable}, or run: snaffle auth set {name if by_name else variable}"

    @functools.cached_property
    def _adapter(self) -> Adapter:
        from snaffle.plugins.models.wire.http import Endpoint

        settings = self.settings
        self._endpoint = endpoint = Endpoint(
            self._name,
            self._url,
            key=self._key,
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
                renames = ({"max_tokens": "max_completion_tokens"} if is_openai else {}) | settings.renames
                reasoning, short_ids = bool(settings.needs_reasoning), self._name == "mistral"
                return ChatAdapter(endpoint, settings.body, reasoning, is_openai, renames, short_ids)
