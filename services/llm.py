"""The `llm` service: a registry of model providers, and the `llm/stream` waterfall around them.

Its errors are:

    SnaffleError
    ├── NoModel             nothing was sent
    └── ModelError          a request failed
        ├── ContextOverflow
        └── Unsupported     the provider cannot take a setting or a kind of content
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import attrs
import msgspec

from snaffle.kernel import Emit, Handle, Next, SnaffleError, Waterfall
from snaffle.services.content import ReplyBlock
from snaffle.services.log import FinishReason, Message, ToolSchema, Usage
from snaffle.services.model_settings import NO_SETTINGS, ModelSettings


class ModelError(SnaffleError):
    """A request to a model failed. The message is one line that says why.

    `retryable` says that the same request may succeed later, and `retry_after` after how many seconds.
    """

    usage = Usage()
    """The tokens that the failed attempt used, where they are known."""

    def __init__(self, message: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after


class ContextOverflow(ModelError):
    """The request is longer than the model's context."""

    window: int | None = None
    """The tokens that the model is known to take, where the failure shows that."""


class Unsupported(ModelError):
    """The request holds something that its provider cannot take, so it was not sent."""


class NoModel(SnaffleError):
    """No model is chosen, or the one chosen cannot be used as things are set up."""


@attrs.frozen
class Request:
    """All that a model is asked, in no provider's format."""

    model: str
    """As `provider/name`."""
    system: str
    tools: Sequence[ToolSchema]
    """The same object from step to step, for as long as the tools stay the same."""
    messages: Sequence[Message]
    memo: dict[object, Any] = attrs.field(factory=dict, eq=False, repr=False)
    """Lasts as long as the conversation, so that an adapter can encode each message once."""
    settings: ModelSettings = attrs.field(default=NO_SETTINGS, kw_only=True)
    output_schema: dict[str, Any] | None = attrs.field(default=None, kw_only=True)
    """A JSON Schema for the reply's text. Ask `Provider.native_output` first, and still check the reply."""

    @property
    def model_name(self) -> str:
        """The model's name without its provider."""
        return self.model.partition("/")[2]


class _Chunk(msgspec.Struct, frozen=True, tag_field="type"):
    """Chunks are live. The log keeps the finished message."""

    if not TYPE_CHECKING:  # A type checker reads each class's own `type`, and narrows by it.

        @property
        def type(self) -> str:
            """The chunk's tag, such as `chunk/text`."""
            return str(self.__struct_config__.tag)


class TextDelta(_Chunk, frozen=True, tag="chunk/text"):
    """The next piece of the reply's text."""

    type: ClassVar[Literal["chunk/text"]]
    text: str


class ReasoningDelta(_Chunk, frozen=True, tag="chunk/reasoning"):
    """The next piece of the model's reasoning."""

    type: ClassVar[Literal["chunk/reasoning"]]
    text: str


class Retrying(_Chunk, frozen=True, omit_defaults=True, tag="chunk/retry"):
    """The reply starts again after `delay` seconds. The deltas so far are void."""

    type: ClassVar[Literal["chunk/retry"]]
    attempt: int
    delay: float
    reason: str
    usage: Usage = Usage()
    """The tokens that the void attempt used, where they are known."""


Chunk = TextDelta | ReasoningDelta | Retrying
OnChunk = Callable[[Chunk], None]


@attrs.frozen
class Completion:
    """A whole reply. Call ids may be empty or repeated here: the agent loop makes them unique."""

    content: tuple[ReplyBlock, ...]
    finish: FinishReason = "stop"
    usage: Usage = Usage()

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.usage, Usage) and all(isinstance(b, ReplyBlock) for b in self.content)):
            raise TypeError(
                'A Completion takes blocks and a Usage: Completion((Text("Hi"),), usage=Usage(9, 1)).'
            )


class Adapter(Protocol):
    """Talks to one kind of model server. `snaffle.testing.AdapterContract` tests one."""

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        """Ask the model once, passing on text as it comes. Raises `ModelError`."""

    def body(self, request: Request) -> bytes:
        """Return the JSON that `stream` sends. It depends on the request and the config alone."""


@attrs.frozen
class Provider:
    """An adapter under the name that comes before the slash in `provider/name`."""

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
    url: str | None = attrs.field(default=None, repr=False)
    """The base URL that its requests go to, if it has one. A key that is stored for it is bound to this."""
    key_variable: str | None = None
    """The name under which `Credentials` has its key, if it takes one."""
    native_output: Callable[[str, dict[str, Any]], bool] = lambda name, schema: False
    """Says whether a model can be held to this schema by `Request.output_schema`, also beside tools."""
    idle_timeout: float | None = None
    """Seconds of silence after which its requests fail, if they do. A front end shows the time left."""
    self_contained: bool = False
    """A request needs nothing more of its plugin once it has begun, so it goes on while that reloads."""


@attrs.frozen
class Stream(Waterfall[Completion], name="llm/stream"):
    """A request on its way to the adapter. Middleware may change it, repeat it or answer it."""

    request: Request
    on_chunk: OnChunk
    session: str | None = None


@attrs.frozen
class Wrapping(Emit, name="llm/wrapping"):
    """A request begins. Middleware that a listener appends goes around the `Stream` waterfall.

        ctx.on(Wrapping, lambda event: event.middleware.append(retry))

    It stays with the request even if its plugin reloads or unloads, so it must use nothing that the plugin
    closes. In return, saving that plugin's config does not start a streaming reply again.
    """

    middleware: list[Callable[[Stream, Next[Stream, Completion]], Awaitable[Completion]]]


class Llm(Protocol):
    """Knows the providers, chooses the default model, and sends requests.

        def apply(llm: Llm) -> None:
            llm.register(Provider("mine", MyAdapter(), default_model="small"))

    What a plugin registers goes when it unloads. Order is that of the plugins in the tree and not that of
    the calls, so a reload changes nothing.
    """

    def register(self, provider: Provider) -> Handle:
        """Add a provider. Raises `SnaffleError` if its name is taken."""

    def prefer(self, model: str) -> Handle:
        """Make `model` the default. The last preference in order stands."""

    def providers(self) -> list[Provider]:
        """Return the providers in order, whether or not they are ready."""

    def provider(self, model: str) -> Provider:
        """Return the provider that `model` names. Raises `NoModel`."""

    def resolve(self, model: str | None = None) -> str:
        """Return `model`, or else the default, as a usable `provider/name`. Raises `NoModel`.

        With no preference, the default is that of the first provider which has one and lacks nothing.
        """

    async def stream(
        self,
        request: Request,
        on_chunk: OnChunk = ...,
        *,
        session: str | None = None,
        on_send: Callable[[Request], Awaitable[None]] | None = None,
    ) -> Completion:
        """Ask a model, by way of `Wrapping` and the `Stream` waterfall. Raises `ModelError` or `NoModel`.

        Before each attempt, `on_send` is awaited with the request as the middleware left it.
        """


class ModelTransport(Protocol):
    """Carries the HTTP providers' requests, if a plugin provides one. Any async httpx2 transport fits.

        def apply(ctx: Context) -> None:
            ctx.provide(ModelTransport, httpx2.MockTransport(answer))

    The plugin that provides it closes it.
    """

    async def handle_async_request(self, request: Any) -> Any:
        """Send an `httpx2.Request`, and return an `httpx2.Response` as soon as its headers have come."""
