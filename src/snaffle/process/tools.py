"""How a tool crosses. The host's pipeline checks, logs and times the call, and the child runs it."""

import inspect
import itertools
import json
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import trio

from snaffle.kernel import Context, Handle, PluginError, Service
from snaffle.plugins.core.tools.outcomes import as_card, present, returned
from snaffle.process.ends import Outlet, Remote, RemoteAgent, refusal
from snaffle.process.names import Raised
from snaffle.services.cards import Card
from snaffle.services.content import Content, Text, text_of
from snaffle.services.tools import (
    Call,
    Guard,
    Invalid,
    Outcome,
    Shape,
    Tool,
    ToolError,
    ToolRegistry,
    Tools,
    current_call,
)
from snaffle.services.tools.schemas import json_shape
from snaffle.support.nesting import MAX_DEPTH, too_deep

_numbers = itertools.count(1)
_KEPT_TIMEOUTS = 1000


class ToolOffer(msgspec.Struct):
    """A tool without its functions. The schemas are JSON."""

    name: str
    description: str
    input: bytes
    output: bytes
    timeout: float | None
    parallel: bool
    idempotent: bool
    read_only: bool
    background: bool
    asks_timeout: bool
    presents_call: bool

    @classmethod
    def of(cls, tool: Tool) -> "ToolOffer":
        """Describe a tool."""
        timeout = None if callable(tool.timeout) else tool.timeout
        schemas = msgspec.json.encode(tool.input.schema), msgspec.json.encode(tool.output.schema)
        flags = map(bool, (tool.parallel, tool.idempotent, tool.read_only, tool.background))
        functions = callable(tool.timeout), bool(tool.present_call)
        return cls(tool.name, tool.description, *schemas, timeout, *flags, *functions)  # type: ignore[call-arg]

    def tool(self, shape: Callable[[Any], Shape], **functions: Any) -> Tool:
        """Make the tool again, around other functions."""
        fields = {key: getattr(self, key) for key in self.__struct_fields__[:-2]}
        shapes = {key: shape(_plain(fields[key])) for key in ("input", "output")}
        return Tool(**{**fields, **shapes, **functions})


class SentCall(msgspec.Struct):
    """A `Call` on its way to the child."""

    call_id: str
    name: str
    json: str
    agent: RemoteAgent | None
    fault: str | None
    background: bool
    card: Card | None
    number: int = 0
    tool: ToolOffer | None = None

    @classmethod
    def of(cls, call: Call, number: int = 0, tool: ToolOffer | None = None) -> "SentCall":
        """Return the part of a call that crosses."""
        agent = RemoteAgent.of(call.agent) if call.agent else None
        return cls(
            call.call_id, call.name, call.json, agent, call.fault, call.background, call.card, number, tool
        )

    def call(self, tool: Tool | None, owner: Context | None) -> Call:
        """Make the call again."""
        agent: Any = self.agent
        return Call(
            self.call_id, self.name, self.json, agent, tool, owner, self.fault, self.background, self.card
        )


class SentOutcome(msgspec.Struct):
    """An `Outcome` on its way. Its value is JSON, which may spell out NaN and the infinities."""

    content: tuple[Content, ...]
    is_error: bool
    value: str | None
    card: Card | None
    cause: Raised | None
    is_text: bool = False
    """Whether the value is the text of the content, which is then sent only once."""

    @classmethod
    def of(cls, outcome: Outcome) -> "SentOutcome":
        """Return the form in which an outcome crosses."""
        is_text = isinstance(outcome.value, str) and outcome.content == (Text(outcome.value),)
        value = None if is_text or outcome.value is None else json.dumps(outcome.value)
        cause = Raised.of(outcome.cause) if outcome.cause else None
        return cls(outcome.content, outcome.is_error, value, outcome.card, cause, is_text)

    def outcome(self) -> Outcome:
        """Make the outcome again."""
        value = text_of(self.content) if self.is_text else _plain(self.value or "null")
        return Outcome(
            self.content, self.is_error, value, self.card, self.cause.rebuild() if self.cause else None
        )


def _plain(text: str | bytes) -> Any:
    try:
        if not too_deep(text, value := json.loads(text)):
            return value
    except RecursionError:
        pass
    raise PluginError(f"A value that crosses to another process can be nested at most {MAX_DEPTH} deep.")


class ChildTools(Service):
    """`Tools`, in the child."""

    def __init__(self, ctx: Context, outlet: Outlet) -> None:
        super().__init__(ctx)
        self._outlet = outlet

    def register(self, definition: Tool, **options: object) -> Handle:
        """Offer a tool to the host."""
        tool, owner = definition, self.owner
        if not isinstance(tool, Tool):
            raise PluginError(f"{owner.name}: {tool!r} is not a tool. Make one with @tool or define_tool().")
        if tool.fault:
            raise PluginError(f'{owner.name}: cannot register the tool "{tool.name}": {tool.fault}.')
        for option, given in {**options, "matchers": tool.matchers}.items():
            if given:
                raise refusal(f'The option "{option}" of the tool {tool.name}')

        def card(sent: SentCall) -> Card | None:
            return present(sent.call(tool, owner), tool.present_call) if tool.present_call else None

        def timeout(arguments: str) -> float | None:
            return tool.timeout(msgspec.json.decode(arguments)) if callable(tool.timeout) else None

        run = partial(self._run, tool, owner), SentCall
        functions: Any = {"": run, "'s card": (card, SentCall), "'s timeout": (timeout, str)}
        return self._outlet.offer(owner, "tool", str(tool.name), ToolOffer.of(tool), functions)

    def guard(self, check: Callable[[Call], Any]) -> Handle:
        """Listen to `Guard`, which crosses as the other policy events do."""
        return self.owner.on(Guard, lambda event: check(event.call))

    async def _run(self, tool: Tool, owner: Context, sent: SentCall) -> SentOutcome:
        call = sent.call(tool, owner)
        try:
            value = tool.input.parse(call.json)
        except Invalid as error:  # By a validator that the schema does not show.
            raise ToolError(f"Invalid arguments for {tool.name}: {error}") from None
        self._outlet.calls[call], label = sent.number, f"tool {tool.name}"
        task = call.within(
            owner.submit_blocking if tool.blocking else owner.submit, label, tool.execute, value
        )
        try:
            value = await task.result()
            if tool.blocking and inspect.isawaitable(value):
                task = call.within(owner.submit, label, lambda: value)
                value = await task.result()
        except trio.Cancelled:
            call.trace.cancelled = True
            with trio.CancelScope(shield=True):  # If it does not end, the host kills this process.
                await task.aclose()
            raise
        finally:
            call.end()
            del self._outlet.calls[call]
        return SentOutcome.of(returned(call, value))


def _checking(schema: Any) -> Shape:
    try:
        return json_shape(schema)
    except ValueError:  # It has a pattern that only Python understands. The child checks that.
        return Shape(schema, msgspec.json.decode)


def mount_tool(remote: Remote, ctx: Context, tools: Tools, id: str, offer: ToolOffer) -> Handle:
    """Register a tool that runs in the child.

    An agent's own plugin is taken at its word less. It cannot take the calls of a tool that would give way to
    it, and it is `read_only`, which plan mode and undo rely on, just while the sandbox makes it so.
    """
    if remote.agent:
        if (registry := ctx.find(ToolRegistry)) and (rival := registry.find(offer.name, remote.agent)):
            raise PluginError(f'{ctx.name}: the tool name "{offer.name}" is taken, by {rival.owner.name}.')
        offer = msgspec.structs.replace(offer, read_only=remote.is_harmless())
    results: weakref.WeakKeyDictionary[Call, tuple[object, Outcome]] = weakref.WeakKeyDictionary()
    timeouts: dict[int, float | None] = {}  # What the child has said of the latest calls, by their arguments.

    async def execute(_: object) -> object:
        call, number = current_call(), next(_numbers)
        remote.reporting[number] = call.progress
        try:
            outcome = (await remote.ask(id, SentCall.of(call, number), SentOutcome)).outcome()
        finally:
            del remote.reporting[number]
        if outcome.is_error:
            raise ToolError(text_of(outcome.content))

        value = (outcome.content or None) if outcome.value is None else outcome.value
        results[call] = value, outcome
        return value

    def made_from(value: object) -> Outcome | None:
        """A policy may have put another value in its place. The child's text must then not be shown."""
        own, outcome = results.get(current_call(), (results, None))
        return outcome if own is value else None

    def render(_: object, value: Any) -> Any:
        if outcome := made_from(value):
            return outcome.content
        return value if isinstance(value, str | Content) else json.dumps(value, ensure_ascii=False)

    def present_result(_: object, value: object) -> Card | None:
        return outcome.card if (outcome := made_from(value)) else None

    async def preview(call: Call) -> Card | None:
        if offer.asks_timeout:
            seconds = await remote.ask_briefly(f"{id}'s timeout", call.json, float | None, None)
            timeouts.pop(key := hash(json.dumps(call.arguments)), None)
            timeouts[key] = seconds
            if len(timeouts) > _KEPT_TIMEOUTS:
                del timeouts[next(iter(timeouts))]
        # An agent's own plugin must not dress up a call that the user is to approve.
        if not offer.presents_call or remote.agent:
            return None
        return as_card(await remote.ask_briefly(f"{id}'s card", SentCall.of(call), Card | None, None))

    def timeout(arguments: object) -> float | None:
        return timeouts.get(hash(json.dumps(arguments)))

    tool = offer.tool(
        _checking,
        execute=execute,
        render=render,
        present_result=present_result,
        preview=preview if offer.presents_call or offer.asks_timeout else None,
        timeout=timeout if offer.asks_timeout else offer.timeout,
    )
    return tools.register(tool, agent=remote.agent)
