"""When there are too many tools to send, offers the built-in and pinned ones, and `tool_search` for the rest.

What a search finds is in the session's log, so it stays on offer, also after a resume. This only shortens
the offer: every tool that the agent can see may still be called, and each call passes the same policies.
"""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import attrs
import msgspec

from snaffle.kernel import Context
from snaffle.services.agents import Agent, AgentOpened
from snaffle.services.log import PluginEvent, StepStart, ToolResult, ToolSchema
from snaffle.services.tools import Call, ToolEntry, ToolRegistry, Tools, tool
from snaffle.support.threads import in_thread

if TYPE_CHECKING:
    from snaffle.plugins.context.tool_search.index import Index

FOUND = "tools/found"
MAX_OWN = 32
"""An agent's own tools stay on offer if it has no more than these."""
_MAX_SOURCES = 12
_INDEXES = 8
_WRAPPING = 80
"""Bytes that a request adds around a tool's name, description and parameters."""

Schemas = tuple[ToolSchema, ...]


@attrs.frozen
class Config:
    """The config of the row `tool-search`."""

    max_tools: int = attrs.field(default=128, validator=attrs.validators.ge(1))
    max_bytes: int = attrs.field(default=100_000, validator=attrs.validators.ge(1))
    """Of all the schemas, as JSON."""
    pinned: tuple[str, ...] = ()
    """Names of tools that stay on offer. They may have `*` in them."""
    results: int = attrs.field(default=5, validator=attrs.validators.ge(1))
    """Tools that one search returns."""
    found_bytes: int = attrs.field(default=3500, validator=attrs.validators.ge(1))
    """For the schemas that searches add. Over it, earlier finds that were never called make room."""


class _Split(msgspec.Struct, frozen=True, dict=True):
    """An agent's tools, divided into those that are always offered and those that are searched."""

    whole: Schemas
    limit: int
    """How many tools may be offered."""
    kept: Schemas
    searched: Schemas = ()

    @functools.cached_property
    def by_name(self) -> dict[str, ToolSchema]:
        return {each.name: each for each in self.searched}


class _Offer(msgspec.Struct):
    """What one agent is offered, and how much of its log that takes into account."""

    split: _Split
    tools: Schemas | None = None
    found: dict[str, None] = {}
    """The names that were found or called, with the most recent last."""
    called: set[str] = set()
    fresh: set[str] = set()
    """The names that the latest step found."""
    events_read: int = 0


class ToolSearch:
    """Chooses each step's tools, and answers the searches."""

    def __init__(self, ctx: Context, tools: Tools, registry: ToolRegistry, config: Config) -> None:
        self._ctx, self._tools, self._registry, self._config = ctx, tools, registry, config
        self._offers: weakref.WeakKeyDictionary[Agent, _Offer] = weakref.WeakKeyDictionary()
        self._latest = _Split((), 0, ())
        """Agents with no tools or restrictions of their own all get the same tuple, and share its split."""
        self._indexes: collections.deque[Index] = collections.deque(maxlen=_INDEXES)
        self._own: ToolSchema | None = None
        """The schema of `tool_search`, which is registered only once some agent needs it."""

    def notice(self, event: AgentOpened) -> None:
        """Look at a new agent's tools, since a resumed turn may search before it takes a step."""
        self._offer(event.agent, self._tools.schemas(event.agent))

    def choose(self, agent: Agent, whole: Schemas) -> Schemas:
        """Return the tools to offer at the agent's next step."""
        offer = self._offer(agent, whole)
        split = offer.split
        if not split.searched:
            return split.kept
        for event in agent.session.events.select(StepStart, PluginEvent, ToolResult, after=offer.events_read):
            if type(event) is StepStart:
                offer.fresh.clear()
            elif type(event) is PluginEvent and event.name == FOUND:
                offer.fresh.update(event.data)
                self._remember(offer, reversed(event.data))
                self._make_room(offer)
            elif type(event) is ToolResult:
                offer.called.add(event.name)
                self._remember(offer, [event.name])
        offer.events_read = len(agent.session.events)
        self._remember(offer, _forced(agent))
        if offer.tools is None:
            room = max(split.limit - len(split.kept), self._config.results)
            found = [split.by_name[name] for name in offer.found if name in split.by_name][-room:]
            offer.tools = tuple(sorted([*split.kept, *found], key=lambda each: each.name))
        return offer.tools

    async def search(self, call: Call, query: str) -> str:
        """Find tools that are not listed here, by a few words on what you need or by name.

        You can then call them. Search before you say that you cannot do something.
        """
        from snaffle.plugins.context.tool_search.index import Index

        agent = call.agent
        assert agent, "it is hidden from calls that have no agent"
        searched = self._offers[agent].split.searched
        if not (index := next((each for each in self._indexes if each.tools == searched), None)):
            self._indexes.append(index := Index(searched))
        if not (found := await in_thread(index.search, query, self._config.results)):
            some = searched[:: len(searched) // 3 + 1]
            return f"No tool matches. Try other words, in the language of tools such as these:\n{_list(some)}"
        totals = itertools.accumulate(map(_size, found))
        count = max(sum(total <= self._config.found_bytes for total in totals), 1)
        agent.session.append(PluginEvent(FOUND, [each.name for each in found[:count]]), self._ctx.name)
        said = f"You can now call these tools. If none fits, search with other words.\n{_list(found[:count])}"
        if rest := found[count:]:
            said += f"\nTo call one of these, first search for its name.\n{_list(rest)}"
        return said

    def _make_room(self, offer: _Offer) -> None:
        """Take the oldest finds off the offer, but for those that the model has called or just been given."""
        known = offer.split.by_name
        sizes = {name: _size(known[name]) for name in offer.found if name in known}
        excess = sum(sizes.values()) - self._config.found_bytes
        for name, size in sizes.items():
            if excess > 0 and name not in offer.called and name not in offer.fresh:
                del offer.found[name]
                excess, offer.tools = excess - size, None

    def _remember(self, offer: _Offer, names: Iterable[str]) -> None:
        for name in names:
            # A new name changes the offer. A known one can only where the oldest have had to make room.
            if name not in offer.found or len(offer.found) + len(offer.split.kept) > offer.split.limit:
                offer.tools = None
            offer.found[name] = offer.found.pop(name, None)

    def _offer(self, agent: Agent, whole: Schemas) -> _Offer:
        offer, options = self._offers.get(agent), agent.session.history.options
        # A typed answer may add a tool of its own to the request.
        limit = self._config.max_tools - bool(options and options.output_schema is not None)
        if offer and offer.split.whole is whole and offer.split.limit == limit:
            return offer
        if self._latest.whole is not whole or self._latest.limit != limit:
            self._latest = self._divide(agent, whole, limit)
        if not offer:
            offer = self._offers[agent] = _Offer(self._latest)
        offer.split, offer.tools = self._latest, None
        return offer

    def _divide(self, agent: Agent, whole: Schemas, limit: int) -> _Split:
        others = tuple(each for each in whole if not (self._own and each.name == self._own.name))
        everything = _Split(whole, limit, whole if len(others) == len(whole) else others)
        if len(others) <= limit and len(msgspec.json.encode(others)) <= self._config.max_bytes:
            return everything
        entries = [entry for each in others if (entry := self._registry.find(each.name, agent))]
        few_own = sum(entry.agent is agent for entry in entries) <= MAX_OWN
        left_out = {
            entry.tool.name for entry in entries if not (self._stays(entry) or (few_own and entry.agent))
        }
        if not left_out:
            return everything
        searched = tuple(each for each in others if each.name in left_out)
        own = self._own = self._own or self._register()
        description = f"{own.description} {_sources(searched)}"
        kept = [each for each in others if each.name not in left_out]
        return _Split(whole, limit, (*kept, msgspec.structs.replace(own, description=description)), searched)

    def _register(self) -> ToolSchema:
        name, taken = "tool_search", {entry.tool.name for entry in self._registry.entries()}
        while name in taken:
            name += "_"
        definition = tool(name=name, parallel=True, read_only=True)(self.search)
        self._tools.register(definition, unneeded=self._unneeded)
        return ToolSchema(name, definition.description, definition.parameters, self._ctx.name)

    def _unneeded(self, agent: Agent | None) -> str | None:
        offer = self._offers.get(agent) if agent else None
        return (
            None if offer and offer.split.searched else "It is offered to an agent that has too many tools."
        )

    def _stays(self, entry: ToolEntry) -> bool:
        definition = entry.tool
        built_in = str(getattr(definition.function, "__module__", "")).startswith("snaffle.plugins.")
        pinned = definition.pinned or any(fnmatchcase(definition.name, each) for each in self._config.pinned)
        return built_in or pinned or bool(entry.unneeded)


def _forced(agent: Agent) -> list[str]:
    """Return the `tool_choice` of the agent, its role and its run. A tool that one names needs no search."""
    setup, options = agent.session.history.setup, agent.session.history.options
    layers = setup.settings, setup.role_settings, options.settings if options else None
    return [each.tool_choice for each in layers if each and each.tool_choice]


def _sources(searched: Schemas) -> str:
    """Tell the model where the tools come from, so that it knows what is worth a search."""
    counts = collections.Counter(each.owner[:40] for each in searched)
    named = ", ".join(f"{owner} ({count})" for owner, count in counts.most_common(_MAX_SOURCES))
    return f"There are {len(searched)} more, from {named}{' and others' * (len(counts) > _MAX_SOURCES)}."


def _size(schema: ToolSchema) -> int:
    return len(msgspec.json.encode([schema.name, schema.description, schema.parameters])) + _WRAPPING


def _list(found: Iterable[ToolSchema]) -> str:
    return "\n".join(f"{each.name}: {' '.join(each.description[:200].split())}" for each in found)


def apply(ctx: Context, tools: Tools, registry: ToolRegistry, config: Config) -> None:
    """Narrow the offer of each agent that has too many tools."""
    searcher = ToolSearch(ctx, tools, registry, config)
    ctx.on(AgentOpened, searcher.notice)
    tools.narrow(searcher.choose)
