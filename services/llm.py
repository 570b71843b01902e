"""The `llm` service: a registry of model providers, and the `llm/stream` waterfall around them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import attrs
import msgspec

from snaffle.kernel import Context, Handle, Service, SnaffleError, Waterfall
from snaffle.services.content import ReplyBlock
from snaffle.services.log import FinishReason, Message, ToolSchema, Usage


class ModelError(SnaffleError):
    """A request to a model failed. The message is one line that says why."""

    def __init__(self, message: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after


class ContextOverflow(ModelError):
    """The request is longer than the model's context."""


class NoModel(SnaffleError):
    """No model is chosen, or the one chosen cannot be used as things are set up."""


@attrs.frozen
class Request:
    model: str
    """As `provider/name`."""
    system: str
    tools: Sequence[ToolSchema]
    """The same object from step to step, for as long as the tools stay the same."""
    messages: Sequence[Message]
    memo: dict[object, Any] = attrs.field(factory=dict, eq=False, repr=False)
    """Lasts as long as the conversation, so that an adapter can encode each message once."""

    @property
    def model_name(self) -> str:
        return self.model.partition("/")[2]


class _Chunk(msgspec.Struct, frozen=True, tag_field="type"):
    """Chunks are live. The log keeps the finished message."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class TextDelta(_Chunk, frozen=True, tag="chunk/text"):
    text: str


class ReasoningDelta(_Chunk, frozen=True, tag="chunk/reasoning"):
    text: str


class Retrying(_Chunk, frozen=True, tag="chunk/retry"):
    """The reply starts again after `delay` seconds. The deltas so far are void."""

    attempt: int
    delay: float
    reason: str


Chunk = TextDelta | ReasoningDelta | Retrying
OnChunk = Callable[[Chunk], None]


@attrs.frozen
class Completion:
    """A whole reply. Call ids may be empty or repeated here: the agent loop makes them unique."""

    content: tuple[ReplyBlock, ...]
    finish: FinishReason = "stop"
    usage: Usage = Usage()


class Adapter(Protocol):
    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        """Ask the model once, passing on text as it comes. Raises `ModelError`."""

    def body(self, request: Request) -> bytes:
        """Return the JSON that `stream` sends. It depends on the request and the config alone."""


@attrs.frozen
class Provider:
    name: str
    adapter: Adapter
    default_model: str | None = None
    """Without one, the provider is never chosen unasked."""
    lacks: Callable[[], str | None] = lambda: None
    """Says what the user must do before the provider can be used, such as `set OPENAI_API_KEY`."""
    context_window: Callable[[str], int | None] = lambda name: None
    """A model's context in tokens, where that is known."""
    last_resort: bool = False
    """Chosen unasked only when no other provider is ready."""


@attrs.frozen
class Stream(Waterfall[Completion], name="llm/stream"):
    request: Request
    on_chunk: OnChunk
    session: str | None = None


class Llm(Service):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._defaults: list[str] = []
        self._providers: dict[str, tuple[Provider, Context]] = {}

    def register(self, provider: Provider) -> Handle:
        if taken := self._providers.get(provider.name):
            raise SnaffleError(
                f'{self.owner.name} and {taken[1].name} both register the provider "{provider.name}".'
            )
        handle = self.owner.register(lambda: self._providers.pop(provider.name), "provider", provider.name)
        self._providers[provider.name] = provider, self.owner
        return handle

    def prefer(self, model: str) -> Handle:
        """Make `model` the default. The latest preference stands."""
        handle = self.owner.register(lambda: self._defaults.remove(model), "default model", model)
        self._defaults.append(model)
        return handle

    def providers(self) -> list[Provider]:
        return [provider for provider, _ in self._providers.values()]

    def provider(self, model: str) -> Provider:
        """Return the provider that `model` names."""
        return self._find(model)[0]

    def resolve(self, model: str | None = None) -> str:
        """Return `model`, or else the default, as a usable `provider/name`. Raises `NoModel`."""
        model = model or (self._defaults[-1] if self._defaults else self._first_ready())
        provider = self.provider(model)
        if step := provider.lacks():
            raise NoModel(f"To use {model}, {step}.")
        name = model.partition("/")[2] or provider.default_model
        if not name:
            raise NoModel(f"Name one of the provider's models, as in {provider.name}/NAME.")
        return f"{provider.name}/{name}"

    async def stream(
        self,
        request: Request,
        on_chunk: OnChunk = lambda chunk: None,
        *,
        session: str | None = None,
        on_send: Callable[[Request], Awaitable[None]] | None = None,
    ) -> Completion:
        """Ask a model. `on_send` sees the request as the middleware left it, just before it goes."""

        async def send(event: Stream) -> Completion:
            provider, owner = self._find(event.request.model)
            if on_send:
                await on_send(event.request)
            with owner.call(f"request to {event.request.model}"):
                return await provider.adapter.stream(event.request, event.on_chunk)

        return await self.ctx.waterfall(Stream(request, on_chunk, session), send)

    def _find(self, model: str) -> tuple[Provider, Context]:
        name = model.partition("/")[0]
        if name not in self._providers:
            known = ", ".join(self._providers) or "none"
            raise NoModel(f'Unknown provider "{name}". Write the model as PROVIDER/NAME. Providers: {known}.')
        return self._providers[name]

    def _first_ready(self) -> str:
        ways = []
        for provider in sorted(self.providers(), key=lambda provider: provider.last_resort):
            if provider.default_model is None:
                continue
            if (step := provider.lacks()) is None:
                return provider.name
            ways.append(f"\n  {provider.name}: {step}")
        raise NoModel(
            f"No model is set up. Ways to get one:{''.join(ways)}"
            "\n  Ollama: pass --model ollama/NAME"
            "\n  any chat-completions server: pass --model compatible/NAME --base-url URL"
        )


def apply(ctx: Context) -> None:
    ctx.provide(Llm, Llm(ctx))
