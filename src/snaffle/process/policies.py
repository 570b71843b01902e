"""How the events of a tool call cross, and the answers to them. If the child is lost, its listener raises."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import msgspec
import trio

from snaffle.kernel import Context, Handle, PluginError, ungroup
from snaffle.plugins.core.tools.outcomes import as_content, sanitized
from snaffle.process.ends import Outlet, Remote, refusal
from snaffle.process.link import decode, encode
from snaffle.process.tools import SentCall, SentOutcome, ToolOffer
from snaffle.services.log import ToolResult
from snaffle.services.tools import Outcome, Shape, stages

EVENTS: dict[str, Any] = {
    event.event_name: event
    for event in (stages.PreExecute, stages.Guard, stages.Execute, stages.PostExecute, stages.Finished)
}
_ANSWERS: dict[str, Any] = {
    answer.__name__: answer
    for answer in (
        *(stages.Allow, stages.Ask, stages.Deny, str),
        *(stages.Replace, stages.Rewrite, stages.Block, stages.AddContext),
        SentOutcome,
    )
}
_Answer = tuple[str, msgspec.Raw] | None
_UNCHANGED, _VALUE = "unchanged", "value"
"""What else middleware can answer with: the outcome that `next` gave it, or a value of its own."""

_numbers = itertools.count(1)


class _SentEvent(msgspec.Struct):
    call: SentCall
    outcome: SentOutcome | None
    result: bytes | None
    next: str
    """For middleware, the host's function that runs the rest."""

    @classmethod
    def of(cls, event: Any, next: str = "") -> "_SentEvent":
        call, outcome, result = event.call, getattr(event, "outcome", None), getattr(event, "result", None)
        sent = SentCall.of(call, tool=ToolOffer.of(call.tool) if call.tool else None)
        return cls(sent, outcome and SentOutcome.of(outcome), result and msgspec.json.encode(result), next)

    def event(self, kind: Any) -> Any:
        offer = self.call.tool
        tool = (
            offer.tool(lambda schema: Shape(schema, msgspec.json.decode), execute=_refuse) if offer else None
        )
        fields: list[object] = [self.call.call(tool, None)]
        fields += [self.outcome.outcome()] if self.outcome else []
        fields += [msgspec.json.decode(self.result, type=ToolResult)] if self.result else []
        return kind(*fields)


def _refuse(*_: object, **__: object) -> None:
    raise refusal("The function of another plugin's tool")


def offer_listener(outlet: Outlet, owner: Context, kind: Any, listener: Callable[..., Any]) -> Handle:
    """In the child: have the host listen for one of the plugin's listeners."""

    def observe(sent: _SentEvent) -> None:
        try:
            listener(sent.event(kind))
        except Exception as error:
            owner.report(error, f"listener for {kind.event_name}")

    async def answer(sent: _SentEvent) -> _Answer:
        outcomes: list[Outcome] = []

        async def next(_: object) -> Outcome:
            outcomes.append((await outlet.link.ask(sent.next, None, SentOutcome)).outcome())
            return outcomes[-1]

        with owner.call(f"listener for {kind.event_name}"):
            value = listener(sent.event(kind), *([next] if sent.next else []))
            value = await value if inspect.isawaitable(value) else value
        if value is None:
            return None
        if outcomes and value is outcomes[-1]:
            return _UNCHANGED, msgspec.Raw(encode(None))
        if isinstance(value, Outcome):
            value = SentOutcome.of(sanitized(value))
        elif sent.next:
            return _VALUE, msgspec.Raw(encode(value))
        elif isinstance(value, stages.Rewrite):
            value = stages.Rewrite(as_content(value.content), value.card, value.reason)
        for name, known in _ANSWERS.items():
            if isinstance(value, known):
                return name, msgspec.Raw(encode(value))
        raise PluginError(f"{type(value).__name__} is not an answer to {kind.event_name}.")

    function = observe if kind is stages.Finished else answer
    return outlet.offer(owner, "listener", kind.event_name, kind.event_name, {"": (function, _SentEvent)})


def mount_listener(remote: Remote, ctx: Context, _: None, id: str, event_name: str) -> Handle:
    """Listen to an event for the child."""
    if (kind := EVENTS.get(event_name)) is None:
        raise refusal(f"The event {event_name}")

    async def ask(event: Any) -> Any:
        return _read(await remote.ask(id, _SentEvent.of(event), _Answer))

    async def wrap(event: stages.Execute, rest: Callable[[Any], Any]) -> Any:
        link, name = await remote.link(), f"next {next(_numbers)}"
        latest: Outcome | Exception | None = None

        async def run_rest(_: None) -> SentOutcome:
            nonlocal latest
            try:
                latest = outcome = await rest(event)
            except Exception as error:
                latest = error
                raise
            return SentOutcome.of(outcome)

        try:
            async with trio.open_nursery() as nursery:
                link.serve(name, run_rest, None, nursery)
                try:
                    answer = await link.ask(id, _SentEvent.of(event, name), _Answer)
                finally:
                    link.withdraw(name)
                    nursery.cancel_scope.cancel()
        except Exception as error:
            # The pipeline knows its own exceptions and outcomes again by their identity.
            raise (latest if isinstance(latest, Exception) else ungroup(error)) from None
        return latest if answer and answer[0] == _UNCHANGED else _read(answer)

    def tell(event: Any) -> None:
        remote.tell(id, _SentEvent.of(event))

    listener: Any = {stages.Execute: wrap, stages.Finished: tell}.get(kind, ask)
    return ctx.on(kind, listener)


def _read(answer: _Answer) -> Any:
    if answer is None:
        return None
    value = decode(answer[1], _ANSWERS.get(answer[0], Any))
    return value.outcome() if isinstance(value, SentOutcome) else value
