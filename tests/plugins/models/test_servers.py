"""The many ways in which servers refuse, overflow, ask for a wait and shape a whole reply."""

import gzip
import json

import pytest

from snaffle import open_harness
from snaffle.plugins.models.wire import chat, chat_reader, messages, responses
from snaffle.plugins.models.wire.errors import failure as explain
from snaffle.services.content import Reasoning, Text, ToolCall, text_of
from snaffle.services.llm import ContextOverflow, ModelError
from snaffle.services.log import AssistantMessage
from tests.model_server import Raw, chunk, sse
from tests.plugins.models.rig import at, open_llm, read, request, result, said, user
from tests.plugins.models.test_sdk_types import ADAPTERS

FUNCTION = {"name": "weather", "arguments": "{}"}
CHAT_CALLS = [{"index": n, "id": f"c{n}", "function": FUNCTION} for n in (0, 1)]
USES = [{"type": "tool_use", "id": f"c{n}", "name": "weather", "input": {}} for n in (0, 1)]
ITEMS = [{"type": "function_call", "call_id": f"c{n}", **FUNCTION} for n in (0, 1)]
NO = {"type": "refusal", "refusal": "No."}
REASONS = ["refusal", "schema_enforcement_failed", "content_filter", "SAFETY", "content_filter: OTHER"]


def whole(value):
    return json.dumps(value).encode()


@pytest.mark.parametrize(
    "api, body",
    [
        *((chat, sse(chunk(tool_calls=CHAT_CALLS), chunk(reason))) for reason in REASONS),
        (chat, sse(chunk(refusal="No."), chunk("tool_calls", tool_calls=CHAT_CALLS))),
        (chat, sse(chunk(content=[NO]), chunk("stop", tool_calls=CHAT_CALLS))),
        (
            chat,
            sse(chunk(tool_calls=CHAT_CALLS), {"choices": [{"native_finish_reason": "refusal"}]}, "[DONE]"),
        ),
        *(
            (messages, whole({"type": "message", "content": USES, "stop_reason": reason}))
            for reason in REASONS
        ),
        *(
            (
                responses,
                whole({"status": "incomplete", "incomplete_details": {"reason": reason}, "output": ITEMS}),
            )
            for reason in REASONS
        ),
        (responses, whole({"output": [{"type": "message", "content": [NO]}, *ITEMS]})),
        (
            responses,
            sse(
                {"type": "response.refusal.delta", "output_index": 0, "delta": "No."},
                {"type": "response.completed", "response": {"output": [{"type": "message"}, *ITEMS]}},
            ),
        ),
    ],
)
def test_no_call_of_a_refused_reply_can_run(api, body):
    completion, _ = read(api.Reader, body)
    assert completion.finish == "refusal"
    assert [bool(block.fault) for block in completion.content if type(block) is ToolCall] == [True, True]


MESSAGE = {"content": "Hi", "tool_calls": [{"index": 0, "function": FUNCTION}] * 2}
COMPLETION = {"choices": [{"message": MESSAGE, "finish_reason": "stop"}]}
DELTAS = [chunk(content="Hi"), chunk("stop", tool_calls=CHAT_CALLS)]
BLOCKS = {"content": [{"type": "text", "text": "Hi"}, *USES], "stop_reason": "tool_use"}
RESPONSE = {"output": [{"type": "message", "content": "Hi"}, *ITEMS]}


@pytest.mark.parametrize(
    "api, body",
    [
        (chat, json.dumps(COMPLETION, indent=2).encode()),
        (chat, b": keep-alive\n\n: keep-alive\r\n\r\n" + whole(COMPLETION)),
        (chat, whole([COMPLETION])),
        (chat, whole({"choices": [{"delta": {}, "message": MESSAGE}]})),
        (chat, sse(COMPLETION)),
        (chat, sse(*DELTAS, COMPLETION)),
        (chat, whole(DELTAS)),
        (chat, b"\n".join(map(whole, DELTAS))),
        (messages, whole(BLOCKS)),
        (messages, sse({"type": "message_start", "message": BLOCKS}, {"type": "message_stop"})),
        (responses, whole(RESPONSE)),
        (responses, sse(RESPONSE)),
        (responses, whole({"type": "response.completed", "response": RESPONSE})),
        (
            responses,
            sse(
                {"type": "response.output_text.delta", "output_index": 0, "delta": "Hi"},
                {"type": "response.completed", "response": RESPONSE},
            ),
        ),
    ],
)
def test_a_whole_reply_is_read_however_it_is_shaped(api, body):
    for pieces in ([body], [bytes([byte]) for byte in body]):
        completion, _ = read(api.Reader, *pieces)
        assert text_of(completion.content) == "Hi"
        assert [(call.name, call.fault) for call in completion.content[1:]] == [("weather", None)] * 2


@pytest.mark.parametrize("body", [whole(DELTAS)[:-9], whole(DELTAS[0]) + b"\n" + whole(DELTAS[0])])
def test_plain_json_that_was_cut_is_asked_for_again(body):
    with pytest.raises(ModelError) as caught:
        read(chat_reader.Reader, body)
    assert caught.value.retryable


async def test_a_reply_that_was_compressed_unasked_is_read(server):
    server.script += [Raw(gzip.compress(whole(COMPLETION)), headers={"content-encoding": "gzip"})]
    async with open_llm(at(server)) as llm:
        assert text_of((await llm.stream(request())).content) == "Hi"


@pytest.mark.parametrize(
    "words, overflow",
    [
        ("request exceeded model token limit: 3000", True),
        ("tokens in request more than max tokens allowed", True),
        ("The input token count (9) exceeds the maximum number of tokens allowed (8)", True),
        ("Please reduce the length of the messages or completion", True),
        ("prompt token count of 9 exceeds the limit of 8", True),
        ("Range of input length should be [1, 30720]", True),
        ("Too many tokens, please wait before trying again.", False),
        ("max_tokens: 64000 > 8192, which exceeds the maximum allowed number of output tokens", False),
        ("Unknown parameter: 'seed'", False),
    ],
)
def test_an_overflow_is_told_from_other_failures(words, overflow):
    assert isinstance(explain({"message": words}, 400), ContextOverflow) == overflow


@pytest.mark.parametrize(
    "error, seconds",
    [
        ({"code": "rate_limit_exceeded", "message": "Please try again in 30.0s."}, 30),
        ({"code": 429, "message": "Please try again in 1m2.5s. Need more?"}, 62.5),
        ({"code": 429, "message": "Please try again in 250ms."}, 0.25),
        ({"code": 429, "message": "Please retry after 20 seconds."}, 20),
        ({"code": 429, "message": "Quota.", "details": [{}, {"retryDelay": "7s"}]}, 7),
        ({"code": 429, "message": "Try again later."}, None),
    ],
)
async def test_a_wait_in_an_errors_body_is_read(server, error, seconds):
    server.script += [Raw(sse({"error": error})), Raw(whole([{"error": error}]), 429)]
    async with open_llm(at(server)) as llm:
        for _ in range(2):
            with pytest.raises(ModelError) as caught:
                await llm.stream(request())
            assert (caught.value.retryable, caught.value.retry_after) == (True, seconds)


async def test_openai_gets_one_cache_key_for_each_session(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-0123456789")
    server.script = lambda received: Raw(whole({"output": RESPONSE["output"][:1]}))
    async with open_harness(profile="minimal", model="openai", base_url=server.url) as harness:
        first, second = await harness.agent(), await harness.agent()
        for agent in (first, second, first):
            await agent.run("Hi")
    one, two, three = (received.body["prompt_cache_key"] for received in server.requests)
    assert one == three != two
    assert first.id not in one


@pytest.mark.parametrize("model", ADAPTERS)
def test_a_cut_reply_goes_back_without_its_unsigned_reasoning_and_never_last(model):
    cut = AssistantMessage((Reasoning("Unsigned"), Text("Half ")), model, "stopped")
    body = json.loads(ADAPTERS[model].body(request(model, user("Hi"), cut, system="")))
    history = body.get("messages") or body["input"]
    assert [message["role"] for message in history] == ["user", "assistant", "user"]
    assert "Half" in str(history) and "Unsigned" not in str(history)


@pytest.mark.parametrize("model", ADAPTERS)
def test_results_are_sent_in_the_order_of_their_calls(model):
    calls = said(model, ToolCall("a", "weather"), ToolCall("b", "weather"))
    body = ADAPTERS[model].body(
        request(model, user("Hi"), calls, result("b", "Second"), result("a", "First"))
    )
    assert body.index(b"First") < body.index(b"Second")
