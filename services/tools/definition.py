"""A tool, and the two ways to write one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

import attrs

from snaffle.kernel import SnaffleError
from snaffle.services.cards import Card
from snaffle.services.content import Content
from snaffle.services.tools.schemas import Shape, json_shape, signature_shapes

Arguments = dict[str, Any]


class ToolError(SnaffleError):
    """Raise this in a tool to give the model exactly this message as an error result."""


class Options(TypedDict, total=False):
    render: Callable[[Arguments, Any], str | Content | Sequence[Content]]
    timeout: float
    parallel: bool
    idempotent: bool
    background: bool
    present_call: Callable[[Arguments], Card]
    present_result: Callable[[Arguments, Any], Card]


@attrs.frozen(kw_only=True, eq=False)
class Tool:
    name: str
    description: str
    input: Shape
    output: Shape
    execute: Callable[[Any], Any]
    """Gets what `input` has parsed."""
    blocking: bool
    """Whether `execute` is a plain function, which runs in a worker thread."""
    render: Callable[[Arguments, Any], str | Content | Sequence[Content]] | None = None
    timeout: float | None = None
    """Seconds. None takes the configured default."""
    parallel: bool = False
    """Whether it is safe to overlap with other such tools."""
    idempotent: bool = False
    """Whether it is safe to run again after a failure."""
    background: bool = False
    """Whether it takes `run_in_background`."""
    present_call: Callable[[Arguments], Card] | None = None
    present_result: Callable[[Arguments, Any], Card] | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        return self.input.schema


def define_tool(
    *,
    name: str,
    description: str,
    parameters: dict[str, Any],
    execute: Callable[[Arguments], Any],
    output: dict[str, Any] | None = None,
    **options: Unpack[Options],
) -> Tool:
    """Make a tool from JSON Schemas. `execute`, sync or async, gets the arguments as a dict."""
    return Tool(
        name=name,
        description=description,
        input=json_shape(parameters),
        output=json_shape(output),
        execute=execute,
        blocking=not inspect.iscoroutinefunction(execute),
        **options,
    )


@overload
def tool(fn: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[Options]
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[Options],
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool from a function's type hints and docstring. A plain `def` runs in a worker thread."""

    def decorate(fn: Callable[..., Any]) -> Tool:
        summary, input, output = signature_shapes(fn)
        return Tool(
            name=name or fn.__name__,
            description=summary if description is None else description,
            input=input,
            output=output,
            execute=lambda arguments: fn(**arguments),
            blocking=not inspect.iscoroutinefunction(fn),
            **options,
        )

    return decorate(fn) if fn else decorate
