"""What the provider and its worker process say to each other, as one JSON object a line."""

import msgspec

encode = msgspec.json.encode


class Ask(msgspec.Struct, frozen=True):
    """A request for one reply."""

    messages: list[dict[str, str]]
    max_tokens: int
    temperature: float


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


Report = Status | Downloaded | Loaded | Piece | Done | Overflow | Failed
