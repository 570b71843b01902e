import json

import pytest

from snaffle.plugins.models.wire.responses import Reader
from snaffle.services.content import ToolCall, text_of
from snaffle.services.llm import ContextOverflow, ModelError, ReasoningDelta, TextDelta
from snaffle.services.log import Usage
from tests.model_server import Raw, sse
from tests.plugins.models.rig import at, open_llm, read, request, result, said, user

MODEL = "openai/gpt"
SUMMARY = [{"type": "summary_text", "text": "A"}, {"type": "summary_text", "text": "B"}]
REASONING = {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "whole"}
MESSAGE = {
    "type": "message",
    "id": "msg_1",
    "role": "assistant",
    "status": "completed",
    "phase": "commentary",
    "content": [{"type": "output_text", "text": "Looking.", "annotations": []}],
}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "weather", "arguments": '{"a":1}'}
USAGE = {"input_tokens": 30, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 20}}


def event(kind, index=None, **fields):
    return {"type": f"response.{kind}", "output_index": index, **fields}


EVENTS = [
    event("created", response={"output": [], "usage": None, "error": None}),
    event("output_item.added", 0, item={**REASONING, "summary": [], "encrypted_content": "part"}),
    event("reasoning_summary_part.added", 0, summary_index=0),
    event("reasoning_summary_text.delta", 0, delta="A"),
    event("reasoning_summary_part.added", 0, summary_index=1),
    event("reasoning_summary_text.delta", 0, delta="B"),
    event("output_item.done", 0, item=REASONING),
    event("output_item.added", 1, item={**MESSAGE, "content": []}),
    event("output_text.delta", 1, delta="Looking."),
    event("output_item.done", 1, item=MESSAGE),
    event("output_item.added", 2, item={**CALL, "arguments": ""}),
    event("function_call_arguments.delta", 2, delta='{"a"'),
    event("function_call_arguments.delta", 2, delta=":1}"),
    event("output_item.done", 2, item=CALL),
]
RESPONSE = {"status": "completed", "output": [REASONING, MESSAGE, CALL], "usage": USAGE}
STREAM = sse(*EVENTS, event("completed", response=RESPONSE))


def test_text_reasoning_calls_and_usage_are_read_however_they_come():
    completion, chunks = read(Reader, STREAM)
    assert chunks == [*map(ReasoningDelta, ["A", "\n\n", "B"]), TextDelta("Looking.")]
    assert completion.content[-1] == ToolCall("call_1", "weather", '{"a":1}', None, {"id": "fc_1"})
    assert (text_of(completion.content), completion.usage) == ("Looking.", Usage(30, 9, 20))
    assert read(Reader, *(bytes([byte]) for byte in STREAM))[0] == completion
    assert read(Reader, json.dumps(RESPONSE).encode())[0] == completion
    assert read(Reader, sse(event("completed", response=RESPONSE)))[0] == completion


def test_calls_without_an_output_index_stay_apart():
    second = {**CALL, "id": "fc_2", "call_id": "call_2", "arguments": ""}
    events = [
        event("output_item.added", item={**CALL, "arguments": ""}),
        event("function_call_arguments.delta", delta='{"a":1}'),
        event("output_item.added", item=second),
        *(event("output_item.done", item=item) for item in (CALL, second)),
    ]
    completion, _ = read(Reader, sse(*events, event("completed")))
    assert [(c.call_id, c.arguments) for c in completion.content] == [("call_1", '{"a":1}'), ("call_2", "{}")]


@pytest.mark.parametrize("reason, finish", [("max_output_tokens", "length"), ("content_filter", "refusal")])
def test_a_call_in_an_incomplete_response_never_runs(reason, finish):
    end = event("incomplete", response={"incomplete_details": {"reason": reason}})
    completion, _ = read(Reader, sse(*EVENTS[:-3], end))
    assert completion.finish == finish
    assert completion.content[-1].fault


@pytest.mark.parametrize(
    "end, kind, retryable",
    [
        ([], ModelError, True),
        (
            [event("failed", response={"error": {"code": "server_error", "message": "Oops"}})],
            ModelError,
            True,
        ),
        ([{"type": "error", "code": "context_length_exceeded", "message": "Long"}], ContextOverflow, False),
    ],
)
def test_a_cut_or_failed_response_is_a_failure(end, kind, retryable):
    with pytest.raises(kind) as caught:
        read(Reader, sse(*EVENTS, *end))
    assert caught.value.retryable == retryable


async def test_items_go_back_as_received_to_their_own_model_and_nothing_is_stored(server):
    server.script = lambda received: Raw(STREAM)
    async with open_llm(at(server, "openai")) as llm:
        history = [
            user("Hi"),
            said(MODEL, *(await llm.stream(request(MODEL))).content),
            result("call_1", "ok"),
        ]
        await llm.stream(request(MODEL, *history))
        await llm.stream(request("openai/other", *history))
    _, own, other = (received.body for received in server.requests)
    assert (own["store"], own["include"]) == (False, ["reasoning.encrypted_content"])
    assert own["input"][1:4] == [REASONING, MESSAGE, CALL]
    assert other["input"][1:] == [
        {"type": "message", "role": "assistant", "content": "Looking."},
        {name: value for name, value in CALL.items() if name != "id"},
        {"type": "function_call_output", "call_id": "call_1", "output": "ok"},
    ]
