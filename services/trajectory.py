"""A log in words, for people: to show and to export."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, assert_never

import attrs
import msgspec

from snaffle.services import log
from snaffle.services.cards import TerminalCard
from snaffle.services.content import Document, Image, Reasoning, ReplyBlock, Text, ToolCall
from snaffle.services.history import History
from snaffle.services.lines import Log, title_of
from snaffle.services.log import SessionEvent

ExportFormat = Literal["markdown", "jsonl"]

_MARKUP = re.compile(r"[\\`*_\[\]<>&#|~!$]")


@attrs.frozen
class Entry:
    """One event, as a headline and the text that goes with it. Both are plain text."""

    headline: str
    body: str = ""


def describe(event: SessionEvent) -> Entry:
    """Put an event in words."""
    match event:
        case log.SessionStart():
            origin = f", forked from {event.forked_from}" if event.forked_from else ""
            parent = f", a subagent of {event.parent}" if event.parent else ""
            return Entry(f"in {event.workspace}{origin}{parent}")
        case log.SessionFormat():
            return Entry(f"format {event.format}")
        case log.AgentSetup():
            tools = (*(("all shared tools",) if event.tools is None else event.tools), *event.own_tools)
            return Entry(f"{event.role}, with {', '.join(tools) or 'no tools'}", event.instructions or "")
        case log.Answered():
            return Entry("", event.text)
        case log.SessionTitle():
            return Entry(event.title)
        case log.TurnStart():
            return Entry(f"turn {event.turn}" + (f", key {event.key}" if event.key else ""))
        case log.UserMessage():
            return Entry("", _words(event.content))
        case log.UserQueued():
            return Entry(
                f"waits for {'the next step' if event.steering else 'its turn'}", _words(event.content)
            )
        case log.UserUnqueued():
            return Entry(f"event {event.queued} was taken back")
        case log.ToolStarted():
            return Entry(f"{event.call_id} was allowed")
        case log.Discarded():
            spent = f"{event.usage.input} tokens in, {event.usage.output} out"
            return Entry(f"a reply from {event.model} was not kept, {spent}")
        case log.SubagentUsage():
            return Entry(f"{event.subagent}, {event.usage.input} tokens in, {event.usage.output} out")
        case log.PromptSnapshot():
            parts = [f"section {part.name}{_by(part.owner)}: {part.text}" for part in event.sections]
            for tool in event.tools:
                parts += [f"tool {tool.name}{_by(tool.owner)}: {tool.description}"]
                parts += [f"  parameters: {_json(tool.parameters)}"]
            return Entry(f"{event.model}, {_count(len(event.tools), 'tool')} offered", "\n".join(parts))
        case log.StepStart():
            return Entry(f"step {event.step}")
        case log.RequestRewrite():
            changed = [
                part for part in ("model", "system", "tools", "options") if getattr(event, part) is not None
            ]
            return Entry(f"the request has other {', '.join([*changed, f'messages after {event.keep}'])}")
        case log.RequestRetry():
            return Entry(f"retry {event.attempt} after {event.delay:g} s", event.reason)
        case log.AssistantMessage():
            finish = "" if event.finish == "stop" else f", {event.finish}"
            tokens = f", {event.usage.input} tokens in, {event.usage.output} out" if event.usage.input else ""
            return Entry(f"{event.model}, {event.seconds:.2f} s{tokens}{finish}", _words(event.content))
        case log.ToolCalled():
            return Entry(f"{event.name}{_by(event.owner)}", _json(event.arguments))
        case log.ToolPaused():
            waits = [f"{call.call_id} {call.name}: {call.question or call.reason}" for call in event.pending]
            return Entry("waits for an answer" if waits else "waits for an earlier call", "\n".join(waits))
        case log.ToolResult():
            parts = [_words(event.content)]
            if event.value is not None and _json(event.value) != _json_or_text(parts[0]):
                parts.append(f"value: {_json(event.value)}")
            for decision in event.decisions:
                reason = f": {decision.reason}" if decision.reason else ""
                parts.append(f"{decision.verdict} by {decision.by} at {decision.stage}{reason}")
            took = f", {event.timings['execute']:.3f} s" if "execute" in event.timings else ""
            code = event.card.exit_code if isinstance(event.card, TerminalCard) else None
            status = f"failed with exit status {code}" if code else "failed" if event.is_error else "ok"
            return Entry(f"{event.name} {status}{took}", "\n".join(parts))
        case log.Compaction():
            done = "tool output pruned" if event.summary is None else "summarised"
            return Entry(f"{done} through event {event.through}", event.summary or "")
        case log.Rewound():
            return Entry(f"back to before event {event.before}", "")
        case log.ModeChosen():
            mode = f"{event.sandbox} mode" if event.sandbox else "the configured mode"
            return Entry("plan mode" if event.planning else mode)
        case log.PluginEvent():
            return Entry(event.name, "" if event.data is None else _json(event.data))
        case log.TurnEnd():
            return Entry(event.reason, event.detail)
        case _:
            assert_never(event)


def export(session: Log, format: ExportFormat) -> bytes:
    """`jsonl` is the log as it is stored. `markdown` is the conversation, to read."""
    if format == "jsonl":
        return b"".join([line + b"\n" for line in session.lines])
    cut = (
        ["**The log is damaged or too new, and cannot be read past this point.**"] if session.problem else []
    )
    return ("\n\n".join([*_markdown(session.events), *cut]) + "\n").encode()


def _markdown(events: Sequence[SessionEvent]) -> Iterator[str]:
    """All that users, models and tools wrote is fenced or escaped, so that it cannot pose as anything."""
    yield f"# {_inline(title_of(events) or 'Session')}"
    waiting = History(events).queued
    for event in events:
        entry = describe(event)
        match event:
            case log.SessionStart():
                yield _inline(f"Session {event.session}, {entry.headline}")
            case log.TurnStart():
                yield f"## Turn {event.turn}"
            case log.UserMessage():
                yield "### User" if event.source == "user" else f"### Context from {_inline(event.source)}"
                yield _fenced(entry.body)
            case log.AssistantMessage():
                cut = ", cut short" if event.finish in ("stopped", "length") else ""
                if said := _words([block for block in event.content if type(block) is not ToolCall]):
                    yield f"### Assistant ({_inline(event.model)}{cut})"
                    yield _fenced(said)
            case (
                log.TurnEnd(reason="completed") | log.StepStart() | log.RequestRewrite() | log.SessionFormat()
            ):
                pass
            case log.UserUnqueued() | log.ToolStarted() | log.SubagentUsage() | log.Discarded():
                pass
            case log.UserQueued() if event.seq not in waiting:
                pass
            case log.PromptSnapshot():
                yield f"**Model** {_inline(entry.headline)}"
            case _:
                yield f"**{event.type}** {_inline(entry.headline)}"
                if entry.body:
                    yield _fenced(entry.body)


def _inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def _words(blocks: Sequence[ReplyBlock | Document]) -> str:
    parts = []
    for block in blocks:
        match block:
            case Text():
                parts.append(block.text)
            case Reasoning(text) if text:
                parts.append(f"(thinking) {text}")
            case Image():
                parts.append(f"({block.media_type}, {len(block.data):,} bytes)")
            case Document():
                parts.append(f"({block.name}, {len(block.data):,} bytes)")
            case ToolCall():
                parts.append(f"(calls {block.name}{f': {block.fault}' if block.fault else ''})")
    return "\n".join(parts)


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _json_or_text(text: str) -> str:
    try:
        return msgspec.json.format(text, indent=0)
    except (msgspec.DecodeError, RecursionError):
        return text


def _by(owner: str) -> str:
    return f" (from {owner})" if owner else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
