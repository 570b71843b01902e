"""What a run can be asked to answer with."""

from __future__ import annotations

from typing import Any, overload

import attrs
from typing_extensions import TypeForm, TypeVar

from snaffle.kernel import SnaffleError

T = TypeVar("T")


class NoAnswer(SnaffleError):
    """A typed answer was asked for, and the model gave no valid one."""


@attrs.frozen
class Output:
    """A type or a JSON Schema, and how to get an answer of that form. `output_of` makes one."""

    form: Any
    retries: int = attrs.field(validator=attrs.validators.ge(0))
    native: bool


@overload
def output_of(form: dict[str, Any], *, retries: int = ..., native: bool = ...) -> TypeForm[Any]: ...
@overload
def output_of(form: TypeForm[T], *, retries: int = ..., native: bool = ...) -> TypeForm[T]: ...
def output_of(form: Any, *, retries: int = 2, native: bool = True) -> Any:
    """Return a value for `output=` that takes a JSON Schema, or changes how the answer is got.

        await agent.run("File it.", output=output_of(Ticket, retries=5))
        await agent.run("Count them.", output=output_of({"type": "integer"}))

    An invalid answer goes back to the model `retries` times, and then the run raises `NoAnswer`. Without
    `native`, the answer comes through a tool even where the provider has structured output.
    """
    return Output(form, retries, native)
