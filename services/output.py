"""What a run can be asked to answer with."""

from __future__ import annotations

from typing import Any, Generic

import attrs
from typing_extensions import TypeForm, TypeVar

from snaffle.kernel import SnaffleError

T_co = TypeVar("T_co", default=Any, covariant=True)


class NoAnswer(SnaffleError):
    """A typed answer was asked for, and the model gave no valid one."""


@attrs.frozen
class Output(Generic[T_co]):
    """The long form of `output=`, for a JSON Schema or to change how the answer is got.

    await agent.run("File it.", output=Output(Ticket, retries=5))
    await agent.run("Count them.", output=Output({"type": "integer"}))
    """

    form: TypeForm[T_co] | dict[str, Any]
    """Any type that a tool's parameter may have, or a JSON Schema."""
    retries: int = attrs.field(default=2, kw_only=True, validator=attrs.validators.ge(0))
    """How often an invalid answer goes back to the model before the run raises `NoAnswer`."""
    native: bool = attrs.field(default=True, kw_only=True)
    """False takes the answer through a tool even where the provider has structured output."""
