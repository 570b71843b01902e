"""Any history, from any mix of providers, makes a body that fits the SDKs' types and the APIs' rules."""

import collections.abc
import functools
import json
import re
import types
import typing

import pytest
import typing_extensions
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.plugins.models.wire import chat, chat_reader, messages, responses
from snaffle.plugins.models.wire.http import Endpoint
from snaffle.services.content import Image, Reasoning, Text, ToolCall
from tests.model_server import chunk, history_fault, sse
from tests.plugins.models import test_messages, test_responses
from tests.plugins.models.rig import TOOLS, read, request, result, said, user

NOWHERE = Endpoint("nowhere", "")
ADAPTERS = {
    "chat/x": chat.ChatAdapter(NOWHERE),
    "messages/x": messages.MessagesAdapter(NOWHERE),
    "responses/x": responses.ResponsesAdapter(NOWHERE),
}
EXAMPLES = settings(derandomize=True, max_examples=80, deadline=None, database=None)


@functools.cache
def fields_of(kind):
    hints = typing.get_type_hints(kind, include_extras=True)
    required = {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}
    return typing.get_type_hints(kind), required


def conforms(value, kind):
    """Check JSON against a type. Unlike the SDKs themselves, this refuses unknown keys."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints, required = fields_of(kind)
        fits = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return fits and all(conforms(item, hints[name]) for name, item in value.items())
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, collections.abc.Iterable):
        return isinstance(value, list) and all(conforms(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(conforms(item, arguments[1]) for item in value.values())
    return kind is object or type(value) is kind


def thoughts(model, before):
    """Return the reasoning that this model's reader makes, after these messages."""
    match model:
        case "chat/x":
            stream, reader = sse(chunk("stop", reasoning_content="Hm")), chat_reader.Reader
        case "responses/x":
            stream, reader = test_responses.STREAM, responses.Reader
        case "messages/x":
            stream = test_messages.stream(test_messages.thinking("Hm", "s"), test_messages.REDACTED)
            _, checksum = ADAPTERS[model]._encode(request(model, *before))
            reader = functools.partial(messages.Reader, checksum=checksum)
    return [block for block in read(reader, stream)[0].content if isinstance(block, Reasoning)]


TEXTS = st.sampled_from([Text("Hi"), Text(""), Text(" \n"), Text("北京")])
CONTENT = st.lists(TEXTS | st.just(Image("image/png", b"png")), max_size=3)
NAMES = st.sampled_from(["weather", "", "made.up name", "x" * 99])


@st.composite
def histories(draw):
    history = [user("Start")]
    for step in range(draw(st.integers(0, 4))):
        model = draw(st.sampled_from(list(ADAPTERS)))
        stopped = [Reasoning("A thought that was stopped part-way")]
        reasoning = draw(st.sampled_from([[], stopped, thoughts(model, history)]))
        # Only chat-completions servers make odd ids, such as Kimi's.
        stem = (
            draw(st.sampled_from(["call", "functions.weather:", "x" * 99])) if model == "chat/x" else "call"
        )
        calls = [ToolCall(f"{stem}{step}{n}", draw(NAMES), '{"a":1}') for n in range(draw(st.integers(0, 2)))]
        history += [said(model, *reasoning, *draw(st.lists(TEXTS, max_size=2)), *calls)]
        history += [result(call.call_id, *draw(CONTENT), is_error=draw(st.booleans())) for call in calls]
        history += [user(*content) for content in draw(st.lists(CONTENT, max_size=2))]
    return [*history, user("End")]


def body(model, history, tools=TOOLS):
    return json.loads(ADAPTERS[model.replace("other", "x")].body(request(model, *history, tools=tools)))


@EXAMPLES
@given(histories(), st.sampled_from([TOOLS, ()]))
def test_chat_completions(history, tools):
    sdk = pytest.importorskip("openai.types.chat.completion_create_params")
    sent = body("chat/other", history, tools)
    assert conforms(sent, sdk.CompletionCreateParamsStreaming)
    assert not conforms({**sent, "messages": [{"role": "tool"}]}, sdk.CompletionCreateParamsStreaming)
    assert history_fault(sent["messages"]) is None
    assert history_fault(body("chat/x", history)["messages"]) is None
    for call in (call for message in sent["messages"] for call in message.get("tool_calls", ())):
        assert len(call["id"]) <= 40
        assert re.fullmatch(r"[\w-]{1,64}", call["function"]["name"])


@EXAMPLES
@given(histories())
def test_anthropic_messages(history):
    sdk = pytest.importorskip("anthropic.types.message_create_params")
    sent = body("messages/x", history)
    assert conforms(sent, sdk.MessageCreateParamsStreaming)
    assert sent["messages"][0]["role"] == sent["messages"][-1]["role"] == "user"
    calls = []
    for message in sent["messages"]:
        content = message["content"]
        assert "thinking" not in content[-1]["type"]
        assert [block["tool_use_id"] for block in content[: len(calls)]] == calls
        inner = [block for outer in content[: len(calls)] for block in outer["content"]]
        assert all(block["text"].strip() for block in content + inner if block["type"] == "text")
        calls = [block["id"] for block in content if block["type"] == "tool_use"]
        assert all(re.fullmatch(r"[\w-]+", call_id) for call_id in calls)


@EXAMPLES
@given(histories())
def test_openai_responses(history):
    sdk = pytest.importorskip("openai.types.responses.response_create_params")
    sent = body("responses/x", history)
    assert conforms(sent, sdk.ResponseCreateParamsStreaming)
    kinds = [item.get("type") or item["role"] for item in sent["input"]]
    assert all(kinds[n + 1] != "user" for n, kind in enumerate(kinds) if kind == "reasoning")
    calls, outputs = (
        [item["call_id"] for item in sent["input"] if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    assert calls == outputs
    assert all(len(call_id) <= 64 for call_id in calls)
