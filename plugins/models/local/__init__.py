"""The `local` provider: a model that runs on this machine, with no key and no server to start.

It is in every profile, so the rest of this package is imported only when a request comes.
"""

from __future__ import annotations

from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

import attrs

from snaffle.kernel import Context
from snaffle.services.llm import Completion, Llm, OnChunk, Provider, Request
from snaffle.support.extras import install_step

if TYPE_CHECKING:
    from snaffle.plugins.models.local.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DEFAULT_MODELS_CONTEXT = 8192


@attrs.frozen
class Config:
    """Which model to run, and how."""

    model: str = DEFAULT_MODEL
    """What a bare `local` stands for."""
    quantization: str | None = "Q4K"
    """What safetensors weights are reduced to, once. GGUF files load as they are."""
    max_tokens: int = attrs.field(default=1024, validator=attrs.validators.gt(0))
    temperature: float = attrs.field(default=0.0, validator=attrs.validators.ge(0))


class LocalAdapter:
    """The adapter for a model in a child process."""

    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx = ctx
        self._config = config
        self._contexts = {DEFAULT_MODEL: _DEFAULT_MODELS_CONTEXT}

    @cached_property
    def _engine(self) -> Engine:
        from snaffle.plugins.models.local.engine import Engine

        engine = Engine(self._ctx, self._config.quantization, self._contexts.__setitem__)
        self._ctx.defer(engine.stop)
        return engine

    def context_window(self, name: str) -> int | None:
        """Return a model's context, which is known once it has loaded."""
        return self._contexts.get(name)

    def body(self, request: Request) -> bytes:
        """Return the JSON that the worker is sent."""
        from snaffle.plugins.models.local.dialect import ask
        from snaffle.plugins.models.local.protocol import encode

        return encode(ask(request, self._config.max_tokens, self._config.temperature))

    async def stream(self, request: Request, on_chunk: OnChunk) -> Completion:
        """Ask the model once, loading it first if need be."""
        from snaffle.plugins.models.local.dialect import Reader

        tools = () if request.settings.tool_choice == "none" else request.tools
        reader = Reader(on_chunk, [tool.name for tool in tools])
        done = await self._engine.ask(request.model_name, self.body(request), reader.feed)
        return reader.completion(done)


def _lacks() -> str | None:
    return None if find_spec("mistralrs") and find_spec("huggingface_hub") else install_step("local")


def apply(ctx: Context, llm: Llm, config: Config) -> None:
    """Register the `local` provider."""
    adapter = LocalAdapter(ctx, config)
    llm.register(Provider("local", adapter, config.model, _lacks, adapter.context_window, last_resort=True))
