"""Runs a recorded session's model replies against today's plugins, and finds the results that differ."""

import codecs
import collections
import difflib
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import msgspec

from snaffle.harness import StrPath, open_harness
from snaffle.kernel import Context, Next, SnaffleError, Target
from snaffle.plugins.core.roles import TRANSFER
from snaffle.services.content import Content, Document, Image, Text, ToolCall, text_of
from snaffle.services.lines import parse
from snaffle.services.llm import Completion, ModelError, Stream
from snaffle.services.log import (
    AssistantMessage,
    SessionEvent,
    SessionStart,
    ToolCalled,
    ToolResult,
    TurnEnd,
    UserMessage,
)
from snaffle.services.tools import current_call, map_text
from snaffle.testing.model import ScriptedModel

_IN_MEMORY = {"id": "session-store", "name": "snaffle.plugins.memory_store"}
_AS_RECORDED = {"id": "replies", "disabled": True}


@attrs.frozen(repr=False)
class Difference:
    """A call whose result is not the recorded one. Its repr is a diff."""

    call: ToolCalled
    recorded: ToolResult
    replayed: ToolResult | None
    """None if the call was not reached, because a plugin ended the turn."""

    def __repr__(self) -> str:
        arguments = msgspec.json.encode(self.call.arguments).decode()
        diff = difflib.unified_diff(
            _lines(self.recorded), _lines(self.replayed), "recorded", "replayed", lineterm=""
        )
        return "\n".join([f"event {self.call.seq}: {self.call.name} {arguments}", *diff])


@attrs.frozen
class Replay:
    """What a replay found."""

    calls: int
    """How many were run and compared."""
    differences: Sequence[Difference]

    def check(self) -> None:
        """Raise AssertionError, with a diff of each result that differs."""
        if self.differences:
            heading = f"{len(self.differences)} of {self.calls} tool results differ."
            raise AssertionError("\n\n".join([heading, *map(repr, self.differences)]))


async def replay(
    recording: StrPath | Sequence[SessionEvent],
    *,
    plugins: Iterable[Target] = (),
    workspace: StrPath | None = None,
    overrides: Sequence[Mapping[str, Any]] = (),
    **options: Any,
) -> Replay:
    """Replay a log file, or its events. The other options are those of `open_harness`.

    No model is asked and no session is kept, but the tools really run, under today's policies. So unless
    `workspace` is given they run in an empty scratch folder.
    """
    events = _read(Path(recording)) if isinstance(recording, str | os.PathLike) else recording
    recorded = {e.call_id: e for e in events if type(e) is ToolResult and _replayable(e)}
    for result in reversed([*recorded.values()]):  # A call that is not made again makes no nested ones.
        if result.parent and result.parent not in recorded:
            del recorded[result.call_id]
    model, main = ScriptedModel(), ""

    def offline(ctx: Context) -> None:
        async def answer(event: Stream, next: Next[Stream, Completion]) -> Completion:
            if event.session == main:
                return await model.stream(event.request, event.on_chunk)
            try:  # What a tool's own model said, as a subagent's does, is known only from the tool's result.
                return Completion((Text(text_of(recorded[current_call().call_id].content)),))
            except (SnaffleError, KeyError):
                raise ModelError(
                    "A replay asks no model, and this request is not in the recording."
                ) from None

        ctx.on(Stream, answer)

    with tempfile.TemporaryDirectory(prefix="snaffle-replay-") as scratch:
        async with open_harness(
            plugins=[*plugins, model, offline],
            workspace=workspace or scratch,
            overrides=[*overrides, _IN_MEMORY, _AS_RECORDED],
            **options,
        ) as harness:
            agent = await harness.agent(model=model.name, max_steps=len(events) + 1)
            main, here = agent.id, str(agent.workspace)
            there = next((event.workspace for event in events if type(event) is SessionStart), here)
            for prompt, replies in _exchanges(events, recorded):
                model.script[:] = [_relocated(reply, there, here) for reply in replies]
                await agent.run(prompt)
                model.requests.clear()
            again = agent.session.events
    back = _mover(here, there)
    keys, keys_again = _keys(events, str), _keys(again, back)
    replayed = {
        keys_again.get(result.call_id): msgspec.structs.replace(
            result, content=map_text(result.content, back)
        )
        for result in again
        if type(result) is ToolResult
    }
    calls = [event for event in events if type(event) is ToolCalled and event.call_id in recorded]
    pairs = [Difference(call, recorded[call.call_id], replayed.get(keys[call.call_id])) for call in calls]
    return Replay(len(calls), [pair for pair in pairs if _seen(pair.recorded) != _seen(pair.replayed)])


def _keys(events: Sequence[SessionEvent], move: Callable[[str], str]) -> dict[str, object]:
    """Say by call id what a call is known by in both runs. Timing decides a nested call's id, so not that."""
    keys: dict[str, object] = {}
    seen: collections.Counter[object] = collections.Counter()
    for call in events:
        if type(call) is ToolCalled and call.parent:
            arguments = msgspec.json.encode(map_text(call.arguments, move), order="sorted")
            seen[key := (keys.get(call.parent), call.name, arguments)] += 1
            keys[call.call_id] = key, seen[key]
        elif type(call) is ToolCalled:
            keys[call.call_id] = call.call_id
    return keys


def _read(path: Path) -> Sequence[SessionEvent]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SnaffleError(f"Cannot read {path}: {error.strerror}.") from None
    return parse(path.stem, data.removeprefix(codecs.BOM_UTF8).split(b"\n")).whole().events


def _replayable(result: ToolResult) -> bool:
    """Leave out what no tool gave: a call that was cut short or imported, a typed answer and a hand-off."""
    stopped = result.is_error and text_of(result.content).startswith("The turn ended ")
    return not (
        stopped or result.source in ("session", "history", "output") or result.name.startswith(TRANSFER)
    )


def _exchanges(
    events: Sequence[SessionEvent], recorded: Mapping[str, ToolResult]
) -> Iterator[tuple[Sequence[Content], list[Completion]]]:
    """Yield each prompt, with the replies up to the first that calls no tool."""
    prompt: Sequence[Content] = (Text("Go on."),)
    replies: list[Completion] = []
    for event in [*events, TurnEnd("interrupted")]:
        if type(event) is UserMessage and event.source == "user" and not replies:
            prompt = event.content
        elif type(event) is AssistantMessage and event.source != "history":
            content = tuple(b for b in event.content if type(b) is not ToolCall or b.call_id in recorded)
            replies.append(Completion(content))
            if ToolCall not in map(type, content):
                yield prompt, replies
                replies = []
        elif type(event) is TurnEnd and event.reason != "paused" and replies:
            yield prompt, [*replies, Completion((Text("(The recorded turn ends here.)"),))]
            replies = []


def _mover(old: str, new: str) -> Callable[[str], str]:
    """Return a function that moves the absolute paths in a text from one workspace to another."""
    pattern = re.compile(rf"{re.escape(old)}(?![\w-]|\.\w)")
    return lambda text: text if "/" in (old, new) else pattern.sub(lambda _: new, text)


def _relocated(reply: Completion, old: str, new: str) -> Completion:
    def relocate(block: ToolCall) -> ToolCall:
        before = msgspec.json.decode(block.arguments)
        after = map_text(before, _mover(old, new))
        arguments = block.arguments if after == before else msgspec.json.encode(after).decode()
        return msgspec.structs.replace(block, arguments=arguments)

    return Completion(tuple(relocate(block) if type(block) is ToolCall else block for block in reply.content))


def _seen(result: ToolResult | None) -> object:
    return result and (result.is_error, result.content)


def _lines(result: ToolResult | None) -> list[str]:
    if result is None:
        return ["(not reached)"]
    lines = ["(error)"] if result.is_error else []
    for block in result.content:
        if isinstance(block, Image | Document):
            lines.append(f"({block.media_type}, {len(block.data):,} bytes, CRC {zlib.crc32(block.data):08x})")
        else:
            lines += block.text.split("\n")
    return lines
