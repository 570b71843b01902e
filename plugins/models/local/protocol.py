"""What the provider and its worker process say to each other, as one JSON object a line."""

from typing import Any

import msgspec

encode = msgspec.json.encode


class Ask(msgspec.Struct, frozen=True):
    """A request for one reply."""

    messages: list[dict[str, Any]]
    """In the form that chat templates take, as are the tools."""
    tools: list[dict[str, Any]]
    max_tokens: int
    temperature: float
    top_p: float | None = None
    stop: tuple[str, ...] | None = None
    thinking: bool = False
    must_call: str | None = None
    """The tool that the reply must call, or "" for any of them."""


class _Report(msgspec.Struct, frozen=True, tag=True):
    pass


class Status(_Report, frozen=True):
    """A line for the user."""

    text: str


class Downloaded(_Report, frozen=True):
    """How many bytes of the weights have come."""

    done: int
    total: int


class Loaded(_Report, frozen=True):
    """The model is ready, with a context of this many tokens."""

    context: int | None


class Piece(_Report, frozen=True):
    """The next piece of the reply."""

    text: str
    thinking: bool = False


class Called(_Report, frozen=True):
    """A call that mistral.rs has read from the reply."""

    name: str
    arguments: str


class Done(_Report, frozen=True):
    """The reply has ended, with these token counts."""

    cut: bool
    """The reply reached the token limit, or filled the context."""
    input: int
    output: int
    cached: int


class Overflow(_Report, frozen=True):
    """The request does not fit the context."""

    context: int | None


class Failed(_Report, frozen=True):
    """The worker's last words."""

    reason: str


Report = Status | Downloaded | Loaded | Piece | Called | Done | Overflow | Failed
