"""Cuts a long result to its head and tail. The whole goes in the session's log, for `read_result`."""

import weakref
from typing import Annotated

import attrs
import msgspec

from snaffle.kernel import Context
from snaffle.services.agents import Agent
from snaffle.services.content import Content, Image, Text, text_of
from snaffle.services.log import PluginEvent
from snaffle.services.tools import Call, PostExecute, Rewrite, ToolError, Tools, map_text, tool

KEPT = "result/kept"
MAX_KEPT = 32_000_000
"""Characters of one result."""
MAX_IMAGE = 3_750_000
"""Bytes. In base64 that is the 5 MB that the strictest provider takes."""
_NOTE_ROOM = 300


@attrs.frozen
class Config:
    max_chars: int = attrs.field(default=30_000, validator=attrs.validators.ge(2 * _NOTE_ROOM))


def apply(ctx: Context, tools: Tools, config: Config) -> None:
    limit, room = config.max_chars, config.max_chars - _NOTE_ROOM
    indexes: weakref.WeakKeyDictionary[Agent, dict[str, str]] = weakref.WeakKeyDictionary()

    def kept(agent: Agent) -> dict[str, str]:
        if (index := indexes.get(agent)) is None:
            events = [e for e in agent.session.events if type(e) is PluginEvent and e.name == KEPT]
            index = indexes[agent] = {event.data["id"]: event.data["text"] for event in events}
        return index

    def keep(agent: Agent, call: Call, text: str) -> str:
        index = kept(agent)
        id = f"result-{len(index) + 1}"
        index[id] = text = _shorten(text, MAX_KEPT, "They were not kept.")
        agent.session.append(PluginEvent(KEPT, {"id": id, "call_id": call.call_id, "text": text}), ctx.name)
        return id

    def cut(event: PostExecute) -> Rewrite | None:
        call, outcome = event.call, event.outcome
        if not call.agent or call.background:  # There is no model, or it reads through job_output.
            return None
        content = tuple([_bounded(block) for block in outcome.content])
        if len(text := text_of(content)) > limit:
            way = f'read_result(id="{keep(call.agent, call, text)}", offset={room // 2}) reads them.'
            content = (Text(_shorten(text, room, way)), *(block for block in content if type(block) is Image))
        card = outcome.card and map_text(outcome.card, lambda part: _shorten(part, limit, ""))
        if content == outcome.content and card == outcome.card:
            return None
        return Rewrite(content, card, "It was over the limit.")

    @tool(parallel=True)
    async def read_result(
        call: Call, id: str, offset: Annotated[int, msgspec.Meta(ge=0), "In characters."] = 0
    ) -> str:
        """Read a page of an earlier result that was too long to show whole."""
        results = kept(call.agent) if call.agent else {}
        if id not in results:
            raise ToolError(f"There is no such result. The latest is result-{len(results)}.")
        text, end = results[id], offset + room
        if offset >= len(text):
            raise ToolError(f"The offset is past the end of {id}, which has {len(text)} characters.")
        more = f"\n[{len(text) - end} more characters. Go on with offset={end}.]" if end < len(text) else ""
        return text[offset:end] + more

    ctx.on(PostExecute, cut)
    tools.register(
        read_result,
        unneeded=lambda agent: None if agent and kept(agent) else "It is offered once a result has been cut.",
    )


def _shorten(text: str, size: int, note: str) -> str:
    if len(text) <= size:
        return text
    half = size // 2
    middle = f"{len(text) - 2 * half} of {len(text)} characters are left out here. {note}".strip()
    return f"{text[:half]}\n[{middle}]\n{text[-half:]}"


def _bounded(block: Content) -> Content:
    if type(block) is Image and len(block.data) > MAX_IMAGE:
        return Text(f"[An image of {len(block.data):,} bytes is left out: the limit is {MAX_IMAGE:,}.]")
    return block
