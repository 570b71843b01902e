"""Takes registrations and calls: checks each, and hands it to the registry or to the pipeline."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec
import trio

from snaffle.kernel import Context, Handle, PluginError, Service, SnaffleError, suggest, ungroup
from snaffle.plugins.core.tools.arguments import call_with, converted, decoded
from snaffle.plugins.core.tools.fallbacks import Fallbacks
from snaffle.plugins.core.tools.journal import Journal
from snaffle.plugins.core.tools.nesting import Siblings
from snaffle.plugins.core.tools.outcomes import present
from snaffle.plugins.core.tools.pipeline import Pipeline
from snaffle.plugins.core.tools.policies import Policies
from snaffle.plugins.core.tools.visibility import Restriction, Visibility
from snaffle.services.agents import Agent, AgentClosed
from snaffle.services.approval import Answer
from snaffle.services.content import ToolCall, well_formed
from snaffle.services.jobs import Jobs
from snaffle.services.log import ToolResult, ToolSchema
from snaffle.services.tools import (
    Call,
    Guard,
    Listing,
    Outcome,
    Resumed,
    Tool,
    ToolEntry,
    ToolRegistry,
    map_text,
)
from snaffle.services.tools.call import BACKGROUND, Trace, running
from snaffle.services.tools.conversion import Converter
from snaffle.services.tools.schemas import Invalid
from snaffle.services.tools.service import ToolChoice
from snaffle.services.tools.stages import POLICY

LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")

_BACKGROUND = {"type": "boolean", "description": "Start it as a job, and go on without waiting."}
_AS_FLAG = Converter(_BACKGROUND)
_CUT_WAITING = Outcome.error("The turn ended while this call waited for an answer. It had started.")
_shared_schema = functools.lru_cache(maxsize=1024)(msgspec.json.decode)


class PipelineTools(Service):
    """The default `Tools`. That protocol says what each method does."""

    gate_methods = ("guard", "restrict")

    def __init__(
        self,
        ctx: Context,
        registry: ToolRegistry,
        policies: Policies,
        jobs: Jobs | None,
        new_trace: Callable[[], Trace],
        max_parallel: int,
    ) -> None:
        super().__init__(ctx)
        self._registry = registry
        self._fallbacks = Fallbacks(registry)
        self._visibility = Visibility(registry)
        self._pipeline = Pipeline(ctx, policies, jobs, new_trace, self._withdrawn)
        self._choices: list[tuple[int, ToolChoice]] = []
        self._has_jobs = jobs is not None
        self._new_trace = new_trace
        self._max_parallel = max_parallel
        self._direct_calls = itertools.count(1)
        self._nested: weakref.WeakKeyDictionary[Call, Siblings] = weakref.WeakKeyDictionary()
        ctx.on(AgentClosed, lambda event: self._visibility.forget(event.agent))

    def register(
        self,
        definition: Tool,
        *,
        agent: Agent | None = None,
        unneeded: Callable[[Agent | None], str | None] | None = None,
        fallback: bool = False,
    ) -> Handle:
        plugin = self.owner.name
        if not isinstance(definition, Tool):
            raise PluginError(
                f"{plugin}: {definition!r} is not a tool. Make one with @tool or define_tool()."
            )
        definition = definition.complete(definition) if definition.complete else definition
        name = definition.name
        if not (isinstance(name, str) and LEGAL_NAME.fullmatch(name)):
            raise PluginError(f'{plugin}: the tool name "{name}" must be 1 to 64 of a-z, A-Z, 0-9, _ and -.')
        if fault := _fault(definition):
            raise PluginError(f'{plugin}: cannot register the tool "{name}": {fault.removesuffix(".")}.')
        parameters = _well_formed_copy(definition.parameters)
        if definition.background and self._has_jobs:
            properties = {**parameters.get("properties", {}), BACKGROUND: _BACKGROUND}
            parameters = parameters | {"properties": properties}
        schema = ToolSchema(name, well_formed(definition.description), parameters, plugin)
        entry = ToolEntry(definition, self.owner, schema, agent, unneeded, fallback and not agent)
        if rival := self._fallbacks.add(entry):
            raise PluginError(
                f'{plugin}: a tool named "{name}" is already registered, by {rival.owner.name}.'
            )

        def withdraw() -> None:
            self._fallbacks.remove(entry)
            self._visibility.forget(agent)

        try:
            return self._own(agent, withdraw, "tool", name)
        except BaseException:
            withdraw()
            raise

    def restrict(self, agent: Agent, names: Iterable[str]) -> Handle:
        if isinstance(names, str):
            raise PluginError(f"{self.owner.name}: restrict() takes a list of names, such as [{names!r}].")
        restriction = Restriction(agent, frozenset(names), self.owner.name)

        def lift() -> None:
            self._visibility.lift(restriction)
            keeper.undo()

        handle = self._own(agent, lift, "restriction", agent.id)
        keeper = self.owner.keep(POLICY)
        self._visibility.restrict(restriction)
        return handle

    def narrow(self, choose: ToolChoice, *, order: int = 0) -> Handle:
        if not (callable(choose) and type(order) is int):
            raise PluginError(
                f"{self.owner.name}: narrow() takes a function of the agent and its tools,"
                " and a whole number for order."
            )
        choice = order, choose
        handle = self.owner.register(lambda: self._choices.remove(choice), "choice of tools", self.owner.name)
        self._choices.append(choice)
        self._choices.sort(key=lambda choice: choice[0])
        return handle

    def narrowed(self, agent: Agent, offered: tuple[ToolSchema, ...]) -> tuple[ToolSchema, ...]:
        for _, choose in self._choices:
            offered = choose(agent, offered)
        return offered

    def guard(self, check: Callable[[Call], Any]) -> Handle:
        if not callable(check):
            raise PluginError(f"{self.owner.name}: guard() takes a function, not {check!r}.")
        return self.owner.on(Guard, lambda event: check(event.call))

    def schemas(self, agent: Agent | None = None) -> tuple[ToolSchema, ...]:
        return self._visibility.schemas(agent)

    def has_background(self, agent: Agent | None = None) -> bool:
        return self._visibility.has_background(agent)

    async def run_calls(
        self, calls: Sequence[ToolCall], agent: Agent, answers: Mapping[str, Answer | str] | None = None
    ) -> Sequence[ToolResult]:
        journal, outer = Journal(agent.session, len(calls)), running.get(None)
        # A subagent can pause only if the call that runs it can.
        can_wait = not (outer and agent.parent) or outer.trace.can_wait

        def prepare(wanted: ToolCall) -> Call:
            trace = (call := self._prepare(wanted, agent)).trace
            trace.can_wait = can_wait
            if paused := agent.session.history.paused.get(call.call_id):
                trace.resumed = Resumed.of(paused, answers or {})
                trace.outcome = _CUT_WAITING if paused.started else trace.outcome
                trace.pause = paused if trace.resumed.unanswered else None
            return call

        try:
            with journal.scope:
                for batch in self._batches(calls, agent, prepare):
                    journal.add(shown := [await _previewed(call) for call in batch])
                    await self._run_batch(shown, journal)
                    journal.holding = journal.holding or any(call.trace.pause for call in shown)
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        finally:
            journal.add([prepare(wanted) for wanted in calls[len(journal.calls) :]])
            results = journal.close()
            for call in journal.calls:
                if not call.trace.ended:  # It never got as far as the pipeline.
                    self._pipeline.finish(call)
        if journal.failure:
            raise journal.failure
        return results

    async def call(self, name: str, arguments: dict[str, Any], agent: Agent | None = None) -> ToolResult:
        wanted = call_with(f"direct_{next(self._direct_calls)}", name, arguments)
        await self._pipeline.run(call := await _previewed(self._prepare(wanted, agent)))
        return _with_value(call)

    async def call_nested(self, parent: Call, name: str, arguments: dict[str, Any]) -> ToolResult:
        if parent.background:
            raise SnaffleError(f"{parent.name} runs in the background, so it cannot call other tools.")
        siblings = self._nested.setdefault(parent, Siblings(self._max_parallel))
        entry = self._registry.find(name, parent.agent)
        async with siblings.place(alone=not (entry and entry.tool.parallel)):
            if parent.trace.ended or parent.cancelled:
                raise SnaffleError(f"The call of {parent.name} has ended, so it cannot call other tools.")
            wanted = call_with(siblings.next_id(parent), name, arguments)
            call = attrs.evolve(await _previewed(self._prepare(wanted, parent.agent)), parent=parent)
            if not (parent.agent and parent.call_id in parent.agent.session.history.started):
                await self._pipeline.run(call)  # Its parent is a direct call, which has no log.
                return _with_value(call)
            journal = Journal(parent.agent.session, 1)
            journal.add([call])
            try:
                with journal.scope:
                    await self._pipeline.run(call, journal)
            finally:
                journal.close()
        if journal.failure:
            raise journal.failure
        await parent.agent.session.flush()
        return _with_value(call)

    def list(self, agent: Agent | None = None) -> Sequence[Listing]:
        return [
            Listing(
                entry.tool,
                entry.owner.name,
                self._visibility.hidden(entry, agent),
                entry.schema,
                entry.fallback,
            )
            for entry in self._registry.entries()
        ]

    async def _run_batch(self, batch: Sequence[Call], journal: Journal) -> None:
        waiting = iter(batch)

        async def work() -> None:
            for call in waiting:
                if not call.trace.pause:
                    await self._pipeline.run(call, journal)
                await journal.ended(call)

        await trio.lowlevel.checkpoint_if_cancelled()
        if len(batch) == 1:
            return await work()
        async with trio.open_nursery() as nursery:
            for _ in range(min(len(batch), self._max_parallel)):
                nursery.start_soon(work)

    def _batches(
        self, calls: Sequence[ToolCall], agent: Agent, prepare: Callable[[ToolCall], Call]
    ) -> Iterator[Sequence[Call]]:
        """Group calls that may overlap. Each is looked up late, as an earlier one may change the tools."""
        batch: list[Call] = []
        for wanted in calls:
            entry = self._registry.find(wanted.name, agent)
            alone = not (entry and entry.tool.parallel)
            if batch and alone:
                yield batch
                batch = []
            batch.append(call := prepare(wanted))
            if alone or not (call.tool and call.tool.parallel):
                yield batch
                batch = []
        if batch:
            yield batch

    def _own(self, agent: Agent | None, withdraw: Callable[[], None], kind: str, label: str) -> Handle:
        """Make a registration that ends with the calling plugin or with `agent`, whichever goes first."""
        if agent is None:
            return self.owner.register(withdraw, kind, label)
        handles: Any = []

        def end() -> None:
            if handles:  # Empty until both have admitted it.
                withdraw()
                handles[0].undo()

        handle = self.owner.register(end, kind, label)
        try:
            handles.append(agent.ctx.register(handle.undo, kind, label))
        except BaseException:
            handle.undo()
            raise
        return handle

    def _prepare(self, wanted: ToolCall, agent: Agent | None) -> Call:
        name, entry = well_formed(wanted.name), self._registry.find(wanted.name, agent)
        trace = self._new_trace()
        try:
            json, fault = wanted.arguments, wanted.fault
            arguments = decoded(json)
        except Invalid as error:
            json, arguments, fault = "{}", {}, fault or f"Invalid arguments for {name}: {error}"
        if entry is None or self._visibility.hidden(entry, agent):
            offered = [schema.name for schema in self.schemas(agent)]
            fault = f'There is no tool named "{name[:100]}".{suggest(name[:100], offered)}'
            return Call(wanted.call_id, name, json, agent, None, None, fault, trace=trace)
        tool, background = entry.tool, None
        if tool.background and self._has_jobs and BACKGROUND in arguments:
            if isinstance(background := _AS_FLAG(arguments.pop(BACKGROUND)), bool | None):
                json = msgspec.json.encode(arguments).decode()
            else:
                fault = f"Invalid arguments for {name}: {BACKGROUND}: expected true or false"
        if not fault:
            json = converted(tool, json, arguments)
        call = Call(
            wanted.call_id, name, json, agent, tool, entry.owner, fault, background is True, trace=trace
        )
        if not tool.present_call or fault:
            return call
        try:
            tool.input.parse(json)  # A presenter can count on valid arguments.
        except Exception:
            return call  # The pipeline says what is wrong.
        return attrs.evolve(call, card=map_text(present(call, tool.present_call), trace.mask))

    def _withdrawn(self, call: Call) -> str | None:
        entry = self._registry.find(call.name, call.agent)
        if entry is None or entry.tool is not call.tool or entry.owner is not call.owner:
            return "It was unloaded or replaced after it was called."
        return self._visibility.hidden(entry, call.agent)


async def _previewed(call: Call) -> Call:
    """Give a call the card of its tool's `preview`. One that fails is reported, as a presenter is."""
    if call.fault or not (call.tool and call.tool.preview and call.owner):
        return call
    try:
        call.tool.input.parse(call.json)
        return attrs.evolve(call, card=map_text(await call.tool.preview(call), call.trace.mask))
    except Invalid:
        pass  # The pipeline says what is wrong.
    except Exception as error:
        call.owner.report(error, f"presenter for {call.name}")
    return call


def _well_formed_copy(schema: dict[str, Any]) -> Any:
    """Return a copy that equal schemas share, as each agent that opens registers its own tools anew."""
    try:
        return _shared_schema(msgspec.json.encode(schema))
    except (TypeError, ValueError):  # It holds a lone surrogate, say.
        return map_text(schema, well_formed)


def _with_value(call: Call) -> ToolResult:
    return msgspec.structs.replace(call.result(), value=call.trace.outcome.value)


def _fault(tool: Tool) -> str | None:
    timeout = tool.timeout
    if tool.fault:
        return tool.fault
    if not isinstance(tool.description, str):
        return "its description must be a string"
    if not callable(tool.execute):
        return "execute must be a function"
    if not (timeout is None or callable(timeout) or (isinstance(timeout, int | float) and timeout > 0)):
        return f"its timeout must be a number of seconds above 0, not {timeout!r}"
    if tool.background and BACKGROUND in tool.parameters.get("properties", {}):
        return f"background=True adds the parameter {BACKGROUND}, so the tool must not declare it"
    return None
