"""Translates a session's events and cards into the updates that an editor shows."""

import base64
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from snaffle.services.cards import Card, DiffCard, GenericCard, ReadCard, SearchCard, TerminalCard
from snaffle.services.content import Image, Reasoning, Text, text_of
from snaffle.services.control import clean
from snaffle.services.log import (
    AssistantMessage,
    SessionEvent,
    ToolCalled,
    ToolResult,
    ToolStarted,
    UserMessage,
)

Update = dict[str, Any]
"""As it goes over the wire. The SDK checks it on the way out."""

_KINDS = {"web_fetch": "fetch", "todo_write": "think", "propose_plan": "switch_mode", "read": "read"}
_HUNK = re.compile(r"^@@ -(\d+),\d+ \+(\d+),\d+ @@\n", re.MULTILINE)


def chunk(kind: str, text: str) -> Update:
    """Return more of a `user_message`, an `agent_message` or an `agent_thought`."""
    return {"sessionUpdate": f"{kind}_chunk", "content": {"type": "text", "text": text}}


def joined(waiting: Iterable[Update]) -> Iterator[Update]:
    """Yield the updates with each run of the agent's text as one, so that a burst is sent quickly."""

    def kind_of_text(update: Update) -> str | None:
        kind: str = update["sessionUpdate"].removesuffix("_chunk")
        return kind if kind.startswith("agent_") and update["content"]["type"] == "text" else None

    for kind, run in itertools.groupby(waiting, kind_of_text):
        if kind:
            yield chunk(kind, "".join(each["content"]["text"] for each in run))
        else:
            yield from run


def call_id(session: str, call: str) -> str:
    """Subagents' calls are shown too, and their ids are unique only in their own sessions."""
    return f"{session}/{call}"


def messages(event: SessionEvent) -> Iterator[Update]:
    """Yield what was said in an event, for a session that is loaded. Live, it comes as chunks."""
    if isinstance(event, AssistantMessage) or (isinstance(event, UserMessage) and event.source == "user"):
        kind = "user_message" if isinstance(event, UserMessage) else "agent_message"
        for block in event.content:
            if isinstance(block, Text | Reasoning) and block.text:
                yield chunk(kind if isinstance(block, Text) else "agent_thought", block.text)
            elif isinstance(block, Image):
                yield {"sessionUpdate": f"{kind}_chunk", "content": _image(block)}


def calls(event: SessionEvent, workspace: Path) -> Iterator[Update]:
    """Yield what an event says of a tool call."""
    if not isinstance(event, ToolCalled | ToolStarted | ToolResult):
        return
    update = {"sessionUpdate": "tool_call_update", "toolCallId": call_id(event.session, event.call_id)}
    if isinstance(event, ToolCalled):
        status = "pending" if event.waiting else "in_progress"
        shown = describe(event.name, event.arguments, event.card, workspace)
        yield update | shown | {"sessionUpdate": "tool_call", "status": status}
    elif isinstance(event, ToolStarted):
        yield update | {"status": "in_progress"}
    else:
        failed = event.is_error or (isinstance(event.card, TerminalCard) and event.card.exit_code)
        if isinstance(event.card, DiffCard) and not failed:
            content = _content(event.card, workspace)
        else:
            images = [
                {"type": "content", "content": _image(b)} for b in event.content if isinstance(b, Image)
            ]
            content = [verbatim(text_of(event.content)), *images]
        yield update | {"status": "failed" if failed else "completed", "content": content}


def plan(arguments: dict[str, Any]) -> Update:
    """Return the list of a `todo_write` call that succeeded as the editor's plan."""
    return {
        "sessionUpdate": "plan",
        "entries": [todo | {"priority": "medium"} for todo in arguments["todos"]],
    }


def describe(name: str, arguments: dict[str, Any], card: Card | None, workspace: Path) -> Update:
    """Return how a call is shown before it has a result."""
    title, kind, locations = name, _KINDS.get(name, "other"), []
    match card:
        case GenericCard(title):
            pass
        case TerminalCard(command):
            title, kind = command, "execute"
        case SearchCard(query):
            title, kind = f"Search for {query}", "search"
        case ReadCard(path, _, line):
            title, kind, locations = f"Read {path}", "read", [{"path": str(workspace / path), "line": line}]
        case DiffCard(path):
            title, kind, locations = f"Change {path}", "edit", [{"path": str(workspace / path)}]
    content = _content(card, workspace) if card else [verbatim(msgspec.json.encode(arguments).decode())]
    return {
        "title": clean(title),
        "kind": kind,
        "locations": locations,
        "rawInput": arguments,
        "content": content,
    }


def verbatim(text: str) -> Update:
    """Return a call's content that shows this text as it is. Editors read content as Markdown."""
    return {"type": "content", "content": {"type": "text", "text": fenced(text)}}


def fenced(text: str) -> str:
    """Put text in a Markdown code block that nothing in it can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{clean(text).rstrip()}\n{fence}"


def _content(card: Card, workspace: Path) -> list[Update]:
    match card:
        case DiffCard(path, diff):
            return [{"type": "diff", "path": str(workspace / path), **sides} for sides in _hunks(diff)]
        case GenericCard(_, text) | TerminalCard(text) if text:  # A long command's title is cut short.
            return [verbatim(text)]
    return []


def _hunks(diff: str) -> Iterator[dict[str, str | None]]:
    """Yield the text before and after each hunk. A new file has none before."""
    parts = _HUNK.split(diff)
    for start, body in zip(parts[1::3], parts[3::3], strict=True):
        lines = re.findall(r"([ +-])([^\n]*)(?:\n\\[^\n]*\n|(\n)|\Z)", body)
        old, new = ("".join(text + end for mark, text, end in lines if mark != other) for other in "+-")
        yield {"oldText": None if start == "0" else old, "newText": new}


def _image(image: Image) -> Update:
    return {"type": "image", "mimeType": image.media_type, "data": base64.b64encode(image.data).decode()}
