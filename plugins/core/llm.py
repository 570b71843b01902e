"""The default `llm` service: knows the providers, chooses the default model, and sends requests."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

import attrs
import msgspec
import trio

from snaffle.kernel import Context, Emit, Handle, Next, Service, SnaffleError, Unloaded
from snaffle.kernel.tree import Tree
from snaffle.services.llm import (
    Completion,
    Llm,
    NoModel,
    OnChunk,
    Provider,
    Request,
    Retrying,
    Stream,
    Wrapping,
)

T = TypeVar("T")
_Send = Next[Stream, Completion]

_RELOADS = 5
"""How many reloads one request outlasts."""
_RELOAD_SECONDS = 30


class _Entry(msgspec.Struct, Generic[T], frozen=True, eq=False):
    value: T
    owner: Context


@attrs.frozen
class _RollCall(Emit, name="llm/roll-call"):
    """Each entry listens to this. The bus calls listeners in the tree's order, which a reload keeps."""

    answered: list[object]


class ProviderRegistry(Service):
    """Implements `Llm`, whose docstrings say what each method does."""

    gate_methods = ()

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._preferences: dict[object, _Entry[str]] = {}
        self._providers: dict[object, _Entry[Provider]] = {}
        self._under_way: dict[trio.CancelScope, _Entry[Provider]] = {}
        """The requests to providers that are self-contained."""

    def register(self, provider: Provider) -> Handle:
        if taken := self._providers.get(provider.name):
            raise SnaffleError(
                f'{self.owner.name} and {taken.owner.name} both register the provider "{provider.name}".'
            )
        return self._add(self._providers, provider.name, provider, "provider", provider.name)

    def prefer(self, model: str) -> Handle:
        return self._add(self._preferences, object(), model, "default model", model)

    def providers(self) -> list[Provider]:
        return self._in_order(self._providers)

    def provider(self, model: str) -> Provider:
        return self._find(model).value

    def resolve(self, model: str | None = None) -> str:
        if not model:
            preferred = self._in_order(self._preferences)
            model = preferred[-1] if preferred else self._first_ready()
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

        sent: Request | None = None
        interruption: Unloaded | None = None

        async def send(event: Stream) -> Completion:
            nonlocal sent, interruption
            if interruption and event.request != sent:
                raise interruption  # Middleware that changed the request, such as a redactor, has gone.
            sent, interruption = event.request, None
            if not self._has(sent.model):
                await self._wait_for_reloads()
            entry = self._find(sent.model)
            if on_send:
                await on_send(sent)
            with self._call(entry, f"request to {sent.model}"):
                reply = await entry.value.adapter.stream(sent, event.on_chunk)
            return _checked(reply, f"The adapter of {sent.model}")

        async def through_middleware(event: Stream) -> Completion:
            return _checked(await self.ctx.waterfall(event, send), "Middleware of llm/stream")

        self.ctx.emit(wrapping := Wrapping([]))
        enter = _around(wrapping.middleware, through_middleware)

        attempt = 0
        while True:
            try:
                return await enter(Stream(request, on_chunk, session))
            except Unloaded as error:
                if error is interruption or sent is None or (attempt := attempt + 1) > _RELOADS:
                    raise
                # The provider or some middleware may only be reloading, as when its settings are saved.
                await self._wait_for_reloads()
                if self.ctx.closed or not self._has(sent.model):
                    raise
                interruption = error
                on_chunk(Retrying(attempt, 0, str(error)))

    def _call(self, entry: _Entry[Provider], label: str) -> AbstractContextManager[None]:
        return self._across_reloads(entry, label) if entry.value.self_contained else entry.owner.call(label)

    @contextmanager
    def _across_reloads(self, entry: _Entry[Provider], label: str) -> Iterator[None]:
        """Like `Context.call`, but the block is cancelled only if no provider of that name comes back."""
        with trio.CancelScope() as scope:
            self._under_way[scope] = entry
            try:
                yield
            finally:
                del self._under_way[scope]
        if scope.cancelled_caught:
            raise Unloaded(f"{entry.owner.name} was unloaded during its {label}.")

    async def _cancel_orphans(self) -> None:
        try:
            await self._wait_for_reloads()
        finally:
            for scope, entry in self._under_way.items():
                if not self._has(entry.value.name):
                    scope.cancel()

    async def _wait_for_reloads(self) -> None:
        if tree := self.ctx.find(Tree):
            with trio.move_on_after(_RELOAD_SECONDS):
                await tree.wait_for_replacements()

    def _has(self, model: str) -> bool:
        return model.partition("/")[0] in self._providers

    def _find(self, model: str) -> _Entry[Provider]:
        name = model.partition("/")[0]
        if entry := self._providers.get(name):
            return entry
        known = ", ".join(provider.name for provider in self.providers()) or "none"
        raise NoModel(f'Unknown provider "{name}". Write the model as PROVIDER/NAME. Providers: {known}.')

    def _first_ready(self) -> str:
        ways = []
        for provider in sorted(self.providers(), key=lambda provider: provider.last_resort):
            if provider.default_model is None:
                continue
            if (step := provider.lacks()) is None:
                return provider.name
            ways.append(f"\n  {provider.name}: {step}")
        named = [each.name for each in self.providers() if each.key_variable and not each.default_model]
        named = [name for name in named if name not in ("ollama", "compatible")]
        others = f"\n  {', '.join(named)}: pass --model PROVIDER/NAME" if named else ""
        raise NoModel(
            f"No model is set up. Ways to get one:{''.join(ways)}"
            f"{others}\n  Ollama: pass --model ollama/NAME"
            "\n  any chat-completions server: pass --model compatible/NAME --base-url URL"
        )

    def _add(self, entries: dict[object, _Entry[T]], key: object, value: T, kind: str, label: str) -> Handle:
        def withdraw() -> None:
            del entries[key]
            listener.undo()
            if self._under_way:
                self.ctx.spawn(self._cancel_orphans)

        entry = _Entry(value, self.owner)
        handle = self.owner.register(withdraw, kind, label)
        listener = self.owner.on(_RollCall, lambda roll_call: roll_call.answered.append(entry))
        entries[key] = entry
        return handle

    def _in_order(self, entries: dict[object, _Entry[T]]) -> list[T]:
        """Sort by the owners' places in the tree. What the host program itself adds comes last."""
        self.ctx.emit(roll_call := _RollCall([]))
        place = roll_call.answered.index
        ordered = sorted(entries.values(), key=lambda entry: (entry.owner == self.ctx.kernel, place(entry)))
        return [entry.value for entry in ordered]


def _around(middleware: Sequence[Callable[[Stream, _Send], Awaitable[Completion]]], last: _Send) -> _Send:
    """Return `last` inside all of the middleware, of which the first is outermost."""
    if not middleware:
        return last
    rest = _around(middleware[1:], last)
    return lambda event: middleware[0](event, rest)


def _checked(reply: object, who: str) -> Completion:
    if not isinstance(reply, Completion):
        raise SnaffleError(f"{who} must return a Completion, not a value of type {type(reply).__name__}.")
    return reply


def apply(ctx: Context) -> None:
    """Provide `Llm`."""
    ctx.provide(Llm, ProviderRegistry(ctx))
