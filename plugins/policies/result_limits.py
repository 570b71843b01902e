"""Cuts a long result to its head and tail. The whole goes in the session's log, for `read_result`."""

import weakref
from collections.abc import Awaitable, Iterator
from typing import Annotated

import attrs
import msgspec
import trio

from snaffle.kernel import Context
from snaffle.services.agents import Agent
from snaffle.services.content import Content, Image, Text, text_of
from snaffle.services.events import Events
from snaffle.services.log import PluginEvent
from snaffle.services.tools import Call, Outcome, PostExecute, Rewrite, ToolError, Tools, map_text, tool

KEPT = "result/kept"
MAX_KEPT = 32_000_000
"""Characters of one result."""
MAX_IMAGE = 3_750_000
"""Bytes. In base64 that is the 5 MB that the strictest provider takes."""
_NOTE_ROOM = 300
_PART = 500_000
"""Characters that are logged at a time. Other sessions get a turn in between."""


@attrs.frozen
class Config:
    """How much of a result the model is given at once."""

    max_chars: int = attrs.field(default=30_000, validator=attrs.validators.ge(2 * _NOTE_ROOM))
    whole: tuple[str, ...] = ("skill",)
    """Tools that bound their own results, and whose text is of no use with its middle left out."""


class _Part(msgspec.Struct, frozen=True):
    """Where a piece of a result is in the log, and its length in characters."""

    seq: int
    size: int


def apply(ctx: Context, tools: Tools, config: Config) -> None:
    """Cut each result that is over the limit, and register `read_result`."""
    limit, room = config.max_chars, config.max_chars - _NOTE_ROOM
    indexes: weakref.WeakKeyDictionary[Agent, dict[str, list[_Part]]] = weakref.WeakKeyDictionary()

    def kept(agent: Agent) -> dict[str, list[_Part]]:
        if (index := indexes.get(agent)) is None:
            index = indexes[agent] = {}
            for event in agent.session.events.named(KEPT):
                index.setdefault(event.data["id"], []).append(_Part(event.seq, len(event.data["text"])))
        return index

    def review(event: PostExecute) -> Awaitable[Rewrite | None] | Rewrite | None:
        call, outcome = event.call, event.outcome
        if not call.agent or call.background or call.parent:  # No model reads it, or only by job_output.
            return None
        content = tuple([_bounded(block) for block in outcome.content])
        if len(text := text_of(content)) > limit and call.name not in config.whole:
            return cut(call.agent, event, text, [block for block in content if type(block) is Image])
        return rewrite(outcome, content)

    async def cut(agent: Agent, event: PostExecute, text: str, images: list[Image]) -> Rewrite | None:
        index = kept(agent)
        parts = index[id := f"result-{len(index) + 1}"] = []
        for part in _parts(text):
            record = {"id": id, "call_id": event.call.call_id, "text": part}
            logged = agent.session.append(PluginEvent(KEPT, record), ctx.name)
            parts.append(_Part(logged.seq, len(part)))
            await trio.lowlevel.cancel_shielded_checkpoint()
        way = f'read_result(id="{id}", offset={room // 2}) reads them.'
        return rewrite(event.outcome, (Text(_shorten(text, room, way)), *images))

    def rewrite(outcome: Outcome, content: tuple[Content, ...]) -> Rewrite | None:
        card = outcome.card and map_text(outcome.card, lambda part: _shorten(part, limit, ""))
        if content == outcome.content and card == outcome.card:
            return None
        return Rewrite(content, card, "It was over the limit.")

    @tool(parallel=True, read_only=True)
    async def read_result(
        call: Call, id: str, offset: Annotated[int, msgspec.Meta(ge=0), "In characters."] = 0
    ) -> str:
        """Read a page of an earlier result that was too long to show whole."""
        results = kept(call.agent) if call.agent else {}
        if not call.agent or id not in results:
            raise ToolError(f"There is no such result. The latest is result-{len(results)}.")
        size, end = sum(part.size for part in results[id]), offset + room
        if offset >= size:
            raise ToolError(f"The offset is past the end of {id}, which has {size} characters.")
        more = f"\n[{size - end} more characters. Go on with offset={end}.]" if end < size else ""
        return "".join(_between(call.agent.session.events, results[id], offset, end)) + more

    ctx.on(PostExecute, review)
    tools.register(
        read_result,
        unneeded=lambda agent: None if agent and kept(agent) else "It is offered once a result has been cut.",
    )


def _shorten(text: str, size: int, note: str) -> str:
    if len(text) <= size:
        return text
    half = size // 2
    return text[:half] + _gap(text, half, note) + text[-half:]


def _gap(text: str, half: int, note: str) -> str:
    middle = f"{len(text) - 2 * half} of {len(text)} characters are left out here. {note}".strip()
    return f"\n[{middle}]\n"


def _parts(text: str) -> Iterator[str]:
    def span(start: int, end: int) -> Iterator[str]:
        return (text[at : min(at + _PART, end)] for at in range(start, end, _PART))

    if len(text) <= MAX_KEPT:
        yield from span(0, len(text))
    else:
        yield from span(0, half := MAX_KEPT // 2)
        yield _gap(text, half, "They were not kept.")
        yield from span(len(text) - half, len(text))


def _between(events: Events, parts: list[_Part], start: int, end: int) -> Iterator[str]:
    for part in parts:
        if start < part.size and end > 0:
            event = events[part.seq - 1]
            assert type(event) is PluginEvent
            yield event.data["text"][max(start, 0) : end]
        start, end = start - part.size, end - part.size


def _bounded(block: Content) -> Content:
    if type(block) is Image and len(block.data) > MAX_IMAGE:
        return Text(f"[An image of {len(block.data):,} bytes is left out: the limit is {MAX_IMAGE:,}.]")
    return block
