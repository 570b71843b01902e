"""A tool, and the two ways to write one."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypedDict, Unpack, overload

import attrs
from typing_extensions import ParamSpec, TypeVar

from snaffle.kernel import PluginError, SnaffleError
from snaffle.services.cards import Card
from snaffle.services.content import Content
from snaffle.services.tools.call import Call, current_call
from snaffle.services.tools.hints import named, read_signature
from snaffle.services.tools.schemas import ANYTHING, Shape, json_shape

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any, covariant=True)

Arguments = dict[str, Any]

Match = Literal["all", "some", "none", "unsure"]
"""How many of an argument's parts (the commands in a shell line, say) some pattern matches."""

Matcher = Callable[[Call, Sequence[str]], Match]


class ToolError(SnaffleError):
    """Raise this in a tool to give the model exactly this message as an error result."""


class Options(TypedDict, total=False):
    """The keywords that `tool` and `define_tool` share. `Tool` says what each means."""

    render: Callable[[Arguments, Any], str | Content | Sequence[Content]]
    timeout: float | Callable[[Arguments], float | None]
    parallel: bool
    idempotent: bool
    background: bool
    pinned: bool
    read_only: bool
    present_call: Callable[[Arguments], Card | None]
    present_result: Callable[[Arguments, Any], Card | None]
    matchers: Mapping[str, Matcher]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Tool(Generic[P, R]):
    """A function that a model can call, with its schemas. Make one with `@tool` or `define_tool`.

    Calling it calls the function, with no checks or policies, as in `assert await greet("Ada") == "Hello"`.
    """

    name: str
    description: str = ""
    input: Shape = ANYTHING
    output: Shape = ANYTHING
    execute: Callable[[Any], Any]
    """Gets what `input` has parsed."""
    function: Callable[P, R] | None = None
    """The function as it was written, if that is not `execute`."""
    blocking: bool = False
    """Whether `execute` is a plain function, which runs in a worker thread."""
    render: Callable[[Arguments, Any], str | Content | Sequence[Content]] | None = None
    timeout: float | Callable[[Arguments], float | None] | None = None
    """Seconds, or a function that reads them from the arguments. None takes the configured default."""
    parallel: bool = False
    """Whether it is safe to overlap with other such tools."""
    idempotent: bool = False
    """Whether it is safe to run again after a failure."""
    background: bool = False
    """Whether it takes `run_in_background`."""
    read_only: bool = False
    """Whether it changes nothing, but through calls that are checked themselves. Plan mode allows it."""
    pinned: bool = False
    """Whether it stays on offer when there are so many tools that the model must search for the others."""
    present_call: Callable[[Arguments], Card | None] | None = None
    present_result: Callable[[Arguments, Any], Card | None] | None = None
    preview: Callable[[Call], Awaitable[Card | None]] | None = None
    """Takes the place of `present_call` where the card has to be waited for, as from another process."""
    matchers: Mapping[str, Matcher] = attrs.Factory(dict)
    """By argument: how permission rules are matched against it, where a glob would be unsafe."""
    fault: str | None = None
    """What is wrong with the definition. Registering it raises this, as the plugin can then be named."""
    complete: "Callable[[Tool], Tool] | None" = None
    """Reads a faulty tool's hints again at registration, as they may name a class that was defined later."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        function: Callable[..., R] = self.function or self.execute
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        return self.input.schema


def define_tool(
    *,
    name: str,
    description: str,
    parameters: dict[str, Any] | None,
    execute: Callable[[Arguments], Any],
    output: dict[str, Any] | None = None,
    **options: Unpack[Options],
) -> Tool:
    """Make a tool from JSON Schemas. `execute`, sync or async, gets the arguments as a dict.

    `parameters=None` makes a tool that takes none.
    """
    parameters = {"properties": {}} if parameters is None else parameters
    made = Tool(name=name, description=description, execute=execute, blocking=_blocks(execute), **options)
    try:
        made = attrs.evolve(made, input=json_shape(parameters), output=json_shape(output))
    except (TypeError, ValueError, RecursionError) as error:
        return attrs.evolve(made, fault=f"its JSON Schema is not valid: {error}")
    if made.parameters.setdefault("type", "object") != "object":
        return attrs.evolve(made, fault='its parameters must be a schema with "type": "object"')
    return made


@overload
def tool(fn: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[Options]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[Options],
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool from a function's type hints and docstring. A plain `def` runs in a worker thread.

        @tool(timeout=10)
        async def greet(name: str) -> str:
            "Greet someone by name."
            return f"Hello, {name}!"

    A parameter typed `Call` gets the call. Neither it nor what a `partial` has bound is shown to the model.
    """

    def decorate(fn: Callable[..., Any]) -> Tool:
        if isinstance(fn, Tool):
            renamed = fn.name if name is None else name
            described = fn.description if description is None else description
            return attrs.evolve(fn, name=renamed, description=described, **options)
        inner = named(fn, "__name__")
        title = str(getattr(inner, "__name__", type(inner).__name__)) if name is None else name
        signature = functools.cache(lambda: read_signature(fn, Call))

        def complete(made: Tool) -> Tool:
            try:
                read = signature()
            except (TypeError, ValueError, NameError, AttributeError) as error:
                return attrs.evolve(made, fault=str(error), complete=complete)
            described = made.description or (read.description if description is None else description)
            return attrs.evolve(
                made, description=described, input=read.input, output=read.output, fault=None, complete=None
            )

        def execute(arguments: Arguments) -> Any:
            return signature().call(arguments, current_call())

        return complete(Tool(name=title, execute=execute, function=fn, blocking=_blocks(fn), **options))

    if fn is not None and not callable(fn):
        raise PluginError(f"Write @tool(name={fn!r}), not @tool({fn!r}).")
    return decorate(fn) if fn else decorate


def as_tool(given: Callable[..., Any]) -> Tool:
    """Return the tool that an entry of `tools=` stands for.

    Reading a function costs as much as a step, and a server gives the same ones to every agent. So a
    function keeps its tool, which then lasts no longer than it does.
    """
    if isinstance(given, Tool):
        return given
    if not inspect.isfunction(given):
        return tool(given)
    # A wrapper has a copy of its function's attributes, and a function may be renamed between agents.
    basis = given, given.__name__, given.__doc__
    read_from, made = getattr(given, "__snaffle_tool__", (None, None))
    if made is None or made.fault or read_from != basis:
        vars(given)["__snaffle_tool__"] = basis, (made := tool(given))
    return made


def _blocks(fn: Callable[..., Any]) -> bool:
    return not (inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__))
