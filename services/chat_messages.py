"""A conversation as chat-completions messages, the form in which most programs keep one."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from snaffle.kernel import ConfigError, SnaffleError
from snaffle.services.content import (
    Content,
    Document,
    Image,
    Text,
    ToolCall,
    attachment,
    text_of,
    well_formed,
)
from snaffle.services.log import AssistantMessage, Message, ToolCalled, ToolResult, UserMessage
from snaffle.support.nesting import MAX_DEPTH, too_deep

ChatMessage = Mapping[str, Any]
"""Such as `{"role": "user", "content": "Hi"}`."""


def to_chat(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Return messages in the chat-completions form. Reasoning has no place there, and is left out.

    to_chat(History(await harness.sessions.read(session)).messages)
    """
    return [_chat(message) for message in messages]


def _chat(message: Message) -> dict[str, Any]:
    match message:
        case UserMessage():
            return {"role": "user", "content": _content(message.content)}
        case ToolResult():
            return {"role": "tool", "tool_call_id": message.call_id, "content": _content(message.content)}
    text = text_of(message.content)
    if not message.calls:
        return {"role": "assistant", "content": text}
    calls = [
        {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    return {"role": "assistant", "content": text or None, "tool_calls": calls}


def _content(blocks: Sequence[Content]) -> str | list[dict[str, Any]]:
    if len(blocks) <= 1 and all(type(block) is Text for block in blocks):
        return text_of(blocks)
    return [_part(block) for block in blocks]


def _part(block: Content) -> dict[str, Any]:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    url = f"data:{block.media_type};base64,{base64.b64encode(block.data).decode()}"
    if isinstance(block, Image):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": block.name, "file_data": url}}


class Imported(msgspec.Struct):
    """Chat-completions messages, read as the events of a log. `from_chat` makes one."""

    system: list[str] = []
    """The texts of the system and developer messages."""
    events: list[Message | ToolCalled] = []
    _open: dict[str, ToolCall] = {}
    """The calls that have no result yet, by the id that the messages give them."""
    _ids: set[str] = set()

    def add(self, message: ChatMessage) -> None:
        """Read one more message."""
        role, content = message["role"], tuple(_blocks(message.get("content") or message.get("refusal")))
        if role != "tool":
            self.check_answered()
        match role:
            case "system" | "developer":
                self.system.append(text_of(content))
            case "user":
                self.events += [UserMessage(content, source="user")] if content else []
            case "assistant":
                if any(type(block) is not Text for block in content) or message.get("function_call"):
                    raise ValueError("an assistant's message holds only text and tool_calls")
                calls = [self._call(call) for call in message.get("tool_calls") or ()]
                said: list[Text | ToolCall] = [block for block in content if type(block) is Text]
                if said or calls:
                    self.events.append(AssistantMessage((*said, *calls), source="history"))
                for call in calls:
                    arguments = msgspec.json.decode(call.arguments)
                    self.events.append(ToolCalled(call.call_id, call.name, arguments, source="history"))
            case "tool":
                if not (made := self._open.pop(message["tool_call_id"], None)):
                    raise ValueError(f'no call "{message["tool_call_id"]}" is waiting for this result')
                self.events.append(ToolResult(made.call_id, made.name, False, content, source="history"))
            case _:
                raise ValueError(f"its role is {role!r}, and not system, developer, user, assistant or tool")
        if not message.keys() & {"content", "refusal", "tool_calls"}:
            raise KeyError("content")  # Under another key, such as `parts`, its words would be lost.

    def check_answered(self) -> None:
        """Raise `ValueError` if a call lacks its result, as no provider takes that."""
        if self._open:
            raise ValueError(f'the call "{next(iter(self._open))}" needs a tool message before this point')

    def _call(self, call: ChatMessage) -> ToolCall:
        given, function = call["id"], call["function"]
        if given in self._open:
            raise ValueError(f'two of its calls have the id "{given}"')
        arguments = function.get("arguments") or "{}"
        text = (
            well_formed(arguments) if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        )
        if too_deep(text, msgspec.json.decode(text, type=dict[str, Any])):
            raise ValueError(f"a call's arguments are nested more than {MAX_DEPTH} deep")
        call_id = given
        while not call_id or call_id in self._ids:  # Some servers count from 0 in each reply.
            call_id = f"{call_id or 'call'}_{len(self._ids)}"
        self._ids.add(call_id)
        self._open[given] = made = ToolCall(well_formed(call_id), well_formed(function["name"]), text)
        return made


def from_chat(messages: Sequence[ChatMessage]) -> Imported:
    """Read chat-completions messages. Raises `ConfigError`, naming the one that cannot be used."""
    if not isinstance(messages, list | tuple):
        raise ConfigError('history takes a list of messages, such as [{"role": "user", "content": "Hi"}].')
    imported, where = Imported(), ""
    try:
        for index, message in enumerate(messages):
            where = f"history[{index}]"
            if not isinstance(message, Mapping):
                raise ValueError(f"it is a {type(message).__name__}. Give a dict, as model_dump() makes")
            imported.add(message)
        where = "The end of history"
        imported.check_answered()
    except KeyError as error:
        raise ConfigError(f"{where} lacks the key {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError, SnaffleError) as error:
        raise ConfigError(f"{where} cannot be used: {str(error).removesuffix('.')}.") from None
    return imported


def _blocks(content: Any) -> Iterator[Content]:
    for part in [content] if isinstance(content, str | Mapping) else content or ():
        match part:
            case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                if text.strip():
                    yield Text(well_formed(text))
            case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
                yield _file(url, None)
            case {"type": "file", "file": {"file_data": str(url)}}:
                yield _file(url, part["file"].get("filename"))
            case _:
                raise ValueError("a part of its content is not text, an image_url or a file with file_data")


def _file(url: str, name: str | None) -> Image | Document:
    if url.startswith(("http:", "https:")):
        raise ValueError("links are not fetched. Give the file as a data: URL")
    return attachment(base64.b64decode(url.rpartition(",")[2]), name)
