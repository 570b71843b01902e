import json

import msgspec
import pytest

from snaffle.plugins.models.wire.messages import Reader
from snaffle.services.content import Reasoning, Text, ToolCall
from snaffle.services.llm import ModelError, ReasoningDelta, TextDelta
from snaffle.services.log import AssistantMessage, ToolSchema, Usage
from tests.model_server import Raw
from tests.plugins.models.rig import TOOLS, at, open_llm, read, request, result, said, user

MODEL = "anthropic/claude"


def stream(*blocks, stop="end_turn"):
    """Each block is its start, followed by its deltas."""
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    events = [{"type": "message_start", "message": {"content": [], "usage": usage}}, {"type": "ping"}]
    for index, (start, *deltas) in enumerate(blocks):
        events += [{"type": "content_block_start", "index": index, "content_block": start}]
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    if stop:
        events += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 9}}]
        events += [{"type": "message_stop"}]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def thinking(text, signature):
    return {"type": "thinking", "thinking": ""}, {"thinking": text}, {"signature": signature}


def use(call_id, *pieces):
    return {"type": "tool_use", "id": call_id, "name": "weather"}, *({"partial_json": p} for p in pieces)


HELLO = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Hello"}
REDACTED = ({"type": "redacted_thinking", "data": "sealed"},)
UNKNOWN = {"type": "server_tool_use", "id": "s"}, {"partial_json": "{}"}


def test_text_thinking_calls_and_usage_are_read():
    completion, chunks = read(
        Reader, stream(thinking("Hm", "s"), UNKNOWN, HELLO, use("1", '{"a"', ":1}"), use("2"))
    )
    assert chunks == [ReasoningDelta("Hm"), TextDelta("Hello")]
    assert completion.content[1:] == (
        Text("Hello"),
        ToolCall("1", "weather", '{"a":1}'),
        ToolCall("2", "weather"),
    )
    assert completion.usage == Usage(321, 9, 20, 300)


@pytest.mark.parametrize(
    "stop, finish",
    [("max_tokens", "length"), ("model_context_window_exceeded", "length"), ("refusal", "refusal")],
)
def test_a_call_that_the_reply_stopped_in_never_runs(stop, finish):
    completion, _ = read(Reader, stream(use("1", "{}"), use("2"), stop=stop))
    assert (completion.finish, [bool(call.fault) for call in completion.content]) == (
        finish,
        [finish == "refusal", True],
    )


@pytest.mark.parametrize(
    "end, says",
    [
        (b"", "ended before"),
        (b'event: error\ndata: {"error": {"type": "overloaded_error", "message": "Busy"}}\n\n', "Busy"),
    ],
)
def test_a_cut_or_overloaded_stream_is_a_retryable_failure(end, says):
    with pytest.raises(ModelError, match=says) as caught:
        read(Reader, stream(HELLO, stop=None) + end)
    assert caught.value.retryable


def test_a_plain_json_message_is_accepted():
    content = [
        {"type": "text", "text": "Hi"},
        {"type": "tool_use", "id": "1", "name": "t", "input": {"a": 1}},
    ]
    body = json.dumps({"type": "message", "content": content, "stop_reason": "tool_use"}).encode()
    assert read(Reader, body)[0].content == (Text("Hi"), ToolCall("1", "t", '{"a": 1}'))


async def test_the_key_the_version_and_the_cache_markers_are_sent(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    server.script = lambda received: Raw(stream(HELLO))
    plain = at(server, "plain", api="messages", body={"cache_control": None})
    async with open_llm(at(server, "anthropic") | plain) as llm:
        await llm.stream(request(MODEL))
        await llm.stream(request("plain/x"))
    first, second = server.requests
    assert (first.headers["x-api-key"], first.headers["anthropic-version"]) == ("key", "2023-06-01")
    assert first.body["cache_control"] == first.body["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert b"cache_control" not in second.raw


@pytest.mark.parametrize(
    "change", [{"system": "New."}, {"tools": (*TOOLS, ToolSchema("t", "", {}))}, {"first": user("Summary")}]
)
async def test_thinking_goes_back_exactly_until_what_preceded_it_changes(server, change):
    server.script += [
        Raw(stream(thinking("Hm", "s1"), REDACTED, thinking("", "s2"), use("1"))),
        Raw(stream(HELLO)),
        Raw(stream(thinking("Again", "s3"), use("2"))),
        Raw(stream(HELLO)),
    ]
    history, memo = [user("Hi")], {}

    async def step(first=history[0], **fields):
        messages = [first, *history[1:]]
        completion = await llm.stream(request(MODEL, *messages, memo=memo, **fields))
        assert (
            llm.provider(MODEL).adapter.body(request(MODEL, *messages, **fields)) == server.requests[-1].raw
        )
        logged = msgspec.json.encode(said(MODEL, *completion.content))
        history.append(msgspec.json.decode(logged, type=AssistantMessage))
        last = completion.content[-1]
        history.append(result(last.call_id, "ok") if isinstance(last, ToolCall) else user("Go on"))
        blocks = [block for message in server.requests[-1].messages for block in message["content"]]
        return [block for block in blocks if "thinking" in block["type"]]

    async with open_llm(at(server, "anthropic")) as llm:
        await step()
        assert await step() == [
            {"type": "thinking", "thinking": "Hm", "signature": "s1"},
            {"type": "redacted_thinking", "data": "sealed"},
            {"type": "thinking", "thinking": "", "signature": "s2"},
        ]
        assert await step(**change) == []
        assert await step(**change) == [{"type": "thinking", "thinking": "Again", "signature": "s3"}]


async def test_thinking_that_nothing_followed_is_left_out(server):
    server.script += [Raw(stream(thinking("Hm", "s"), stop="max_tokens"))]
    async with open_llm(at(server, "anthropic")) as llm:
        (thought,) = (await llm.stream(request(MODEL))).content
        body = llm.provider(MODEL).adapter.body(request(MODEL, user("Hi"), said(MODEL, thought), user("So?")))
    assert isinstance(thought, Reasoning)
    assert [message["role"] for message in json.loads(body)["messages"]] == ["user"]
