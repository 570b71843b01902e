"""How a model is to answer, in no provider's format."""

import math
from typing import Any, Literal, get_args

import msgspec

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ModelSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Settings for a request. One that is left as None keeps the provider's own value.

        ModelSettings(temperature=0, max_tokens=500, extra_body={"service_tier": "flex"})

    A setting that the provider cannot take fails the request, and is never dropped.
    """

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    """The most tokens in one reply, reasoning included."""
    stop: tuple[str, ...] | None = None
    """Texts that end the reply."""
    seed: int | None = None
    tool_choice: str | None = None
    """`auto`, `none`, `required`, or the name of the tool that must be called."""
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    extra_body: dict[str, Any] | None = None
    """Fields that go over those of the request's JSON. None leaves a field out."""

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            wanted, fits = _RULES[name]
            if not fits(value):
                raise ValueError(f"ModelSettings: {name} must be {wanted}, not {value!r}.")
        # The log gives back tuples and plain JSON, and a copy keeps the caller's later changes out.
        if self.stop is not None:
            msgspec.structs.force_setattr(self, "stop", tuple(self.stop))
        if self.extra_body is not None:
            try:
                body = msgspec.json.decode(msgspec.json.encode(self.extra_body))
            except (TypeError, ValueError, RecursionError) as error:
                raise ValueError(f"ModelSettings: extra_body is not JSON: {error}.") from None
            msgspec.structs.force_setattr(self, "extra_body", body)

    def given(self) -> dict[str, Any]:
        """Return the settings that are not None, by name."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def over(self, base: "ModelSettings") -> "ModelSettings":
        """Return `base` with these settings in place of its own. The two `extra_body` are merged."""
        merged = base.given() | self.given()
        if base.extra_body and self.extra_body:
            merged["extra_body"] = base.extra_body | self.extra_body
        return ModelSettings(**merged)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


_RULES: dict[str, tuple[str, Any]] = {
    "temperature": ("a number from 0 up", lambda value: _is_number(value) and value >= 0),
    "top_p": ("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1),
    "max_tokens": ("a whole number from 1 up", lambda value: type(value) is int and value > 0),
    "stop": ("a list of texts", lambda value: isinstance(value, list | tuple) and all(map(_is_text, value))),
    "seed": ("a whole number", lambda value: type(value) is int),
    "tool_choice": ("auto, none, required or a tool's name", _is_text),
    "parallel_tool_calls": ("True or False", lambda value: type(value) is bool),
    "reasoning_effort": (f"one of {', '.join(get_args(Effort))}", lambda value: value in get_args(Effort)),
    "extra_body": ("a dict", lambda value: isinstance(value, dict)),
}

NO_SETTINGS = ModelSettings()
"""Leaves everything to the provider."""
