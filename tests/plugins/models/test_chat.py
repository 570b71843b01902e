"""Streams as chat-completions servers really send them, and the requests that they accept."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.plugins.models.wire import chat, chat_reader, draft
from snaffle.plugins.models.wire import sse as splitting
from snaffle.services.content import Image, Reasoning, Text, ToolCall, text_of
from snaffle.services.llm import ModelError, ReasoningDelta, TextDelta
from snaffle.services.log import Usage
from tests.model_server import chunk, history_fault, sse
from tests.plugins.models.rig import read, request, result, said, user

END = sse(chunk("stop"), "[DONE]")


def reply(*events, end=END):
    return read(chat_reader.Reader, sse(*events) + end)[0]


def fragment(name=..., arguments=..., **fields):
    function = {key: value for key, value in (("name", name), ("arguments", arguments)) if value is not ...}
    return chunk(tool_calls=[{**fields, "function": function}])


def calls(completion):
    found = [block for block in completion.content if isinstance(block, ToolCall)]
    assert not any(call.fault for call in found)
    return [(call.name, json.loads(call.arguments)) for call in found]


def sent(*messages, model="p/m", **options):
    return json.loads(chat.encode(request(model, *messages, system=""), **options))["messages"]


TWO = [("a", {"x": 1}), ("b", {"x": 2})]


@pytest.mark.parametrize("first, second", [({}, {}), ({"index": 1}, {"index": 2}), ({"index": 0},) * 2])
def test_a_new_id_with_a_name_starts_a_call_whatever_the_index(first, second):
    completion = reply(
        fragment("a", '{"x"', id="1", **first),
        fragment(arguments=":1}", **first),
        fragment("b", '{"x"', id="2", **second),
        fragment(arguments=":2}", **second),
    )
    assert calls(completion) == TWO


@pytest.mark.parametrize("one, two", [({"index": 0}, {"index": 1}), ({"id": "1"}, {"id": "2"})])
def test_interleaved_calls_continue_by_index_or_id(one, two):
    completion = reply(
        fragment("a", '{"x"', **{"id": "1", **one}),
        fragment("b", '{"x"', **{"id": "2", **two}),
        fragment(arguments=":1}", **one),
        fragment(arguments=":2}", **two),
    )
    assert calls(completion) == TWO


def test_a_fresh_id_on_each_nameless_fragment_is_one_call():
    completion = reply(
        fragment("a", "", id="1"), fragment(arguments='{"x"', id="2"), fragment(arguments=":1}", id="3")
    )
    assert completion.content == (ToolCall("1", "a", '{"x":1}'),)


@pytest.mark.parametrize("name, call_id", [(None, None), ("", ""), ("a", None), ("a", "1")])
def test_the_first_id_and_name_stand(name, call_id):
    pieces = ['{"x":"}', '{"', "}", ""]
    completion = reply(
        fragment("a", "", id="1", index=0), *(fragment(name, piece, id=call_id, index=0) for piece in pieces)
    )
    assert completion.content == (ToolCall("1", "a", '{"x":"}{"}'),)


@pytest.mark.parametrize("ids", [{}, {"id": ""}, {"id": "same"}])
@pytest.mark.parametrize("indexes", [({}, {}), ({"index": 0},) * 2, ({"index": 0}, {"index": 1})])
@pytest.mark.parametrize("second", ["a", "b"])
@pytest.mark.parametrize("split", [False, True])
def test_calls_with_missing_empty_or_repeated_ids_are_all_kept(ids, indexes, second, split):
    events = []
    for name, text, index in zip(("a", second), ('{"x":1}', '{"x":2}'), indexes, strict=True):
        events += [fragment(name, "" if split else text, **ids, **index)]
        events += [fragment(arguments=text, **index)] * split
    assert calls(reply(*events)) == [("a", {"x": 1}), (second, {"x": 2})]


def test_a_name_may_come_after_the_id():
    completion = reply(fragment(id="1", index=0), fragment("a", '{"x":1}', index=0))
    assert completion.content == (ToolCall("1", "a", '{"x":1}'),)


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ({"x": "é"}, {"x": "é"}),
        (None, {}),
        ("", {}),
        (" ", {}),
        ("null", {}),
        ('""', {}),
        (json.dumps('{"x": 1}'), {"x": 1}),
        ('{}{"x": 1}', {"x": 1}),
        ('{"x": "\\ud83d"}', {"x": "\ufffd"}),
    ],
)
def test_arguments_become_an_object_and_go_back_as_a_string(arguments, expected):
    completion = reply(fragment("a", arguments, id="1"))
    assert calls(completion) == [("a", expected)]
    echoed = sent(said("p/m", *completion.content))[0]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(echoed) == expected


@pytest.mark.parametrize("cut", ["", '{"x', '{"x": "closed by the server"}'])
def test_a_call_cut_by_the_token_limit_never_runs_and_those_before_it_do(cut):
    completion = reply(
        fragment("a", '{"x":1}', id="1", index=0),
        fragment("b", cut, id="2", index=1),
        chunk(content="\n"),
        end=sse(chunk("length"), chunk("stop"), "[DONE]"),
    )
    _, whole, broken = completion.content
    assert (completion.finish, whole.fault, broken.arguments) == ("length", None, "{}")
    assert "token limit" in broken.fault


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("{x: 1}", "not valid JSON"),
        ('{"x": NaN}', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('"text"', "not a JSON object"),
        ('{"x":' + "[" * 150 + "]" * 150 + "}", "nested more than 100"),
        ('{"x":' + "[" * 100_000, "nested more than 100"),
    ],
    ids=range(6),
)
def test_arguments_that_are_not_a_json_object_get_a_fault_and_leave_valid_json(arguments, cause):
    (call,) = reply(fragment("a", arguments, id="1")).content
    assert call.arguments == "{}"
    assert cause in call.fault
    assert arguments[:6] in call.fault
    assert len(call.fault) < 600


def test_calls_run_although_the_finish_reason_is_stop():
    assert calls(reply(fragment("a", "{}", id="1"), end=sse(chunk("stop")))) == [("a", {})]


@pytest.mark.parametrize("end", [sse(chunk("stop")), sse("[DONE]"), b"data: [DONE]", sse(chunk("stop"))[:-2]])
def test_a_finish_reason_or_done_is_enough(end):
    assert reply(chunk(content="Hi"), end=end).content == (Text("Hi"),)


def test_a_stream_cut_at_any_byte_before_its_finish_is_a_retryable_failure():
    stream = sse(chunk(content="Hi"), fragment("a", "{}", id="1"), chunk("stop"))
    for size in range(len(stream) - 2):
        with pytest.raises(ModelError, match="ended before") as caught:
            read(chat_reader.Reader, stream[:size])
        assert caught.value.retryable


@pytest.mark.parametrize(
    "end",
    [
        sse({"error": {"message": "Boom"}}),
        sse(chunk("stop"), {"error": "Boom"}, "[DONE]"),
        sse({"choices": [{"error": {"message": "Boom"}}]}),
        sse({"object": "error", "message": "Boom"}),
        b'event: error\ndata: {"message": "Boom"}\n\n',
        b"event: error\ndata: Boom\n\n",
        b'error: {"message": "Boom"}\n\n',
    ],
)
def test_an_error_inside_a_stream_is_a_failure_with_the_servers_message(end):
    with pytest.raises(ModelError, match="Boom"):
        reply(chunk(content="Hi"), end=end)


@pytest.mark.parametrize("reason", ["insufficient_system_resource", "aborted", "error"])
def test_a_reply_that_the_server_abandoned_is_retried(reason):
    with pytest.raises(ModelError, match=reason) as caught:
        reply(chunk(content="Hi"), end=sse(chunk(reason), "[DONE]"))
    assert caught.value.retryable


def test_empty_choices_nulls_and_unknown_fields_and_events_are_accepted():
    nulls = dict.fromkeys(["content", "refusal", "reasoning", "reasoning_details", "tool_calls", "role"])
    stream = (
        sse({"choices": []}, {"choices": None, "usage": None, "error": None}, {"choices": [None]}, "null")
        + sse({"choices": [{"delta": None}]}, chunk(**nulls), {"new": [1]}, chunk(content=[None]))
        + sse(chunk(tool_calls=[None, {"index": None, "id": None, "function": None}]))
        + b"event: ping\ndata: alive\n\nevent: news\nid: 4\nretry: 5\ndata: [1]\n\ndata:\n\n"
        + sse(chunk(content="Hi", new=1), {"usage": {"prompt_tokens": None, "prompt_tokens_details": None}})
    )
    assert read(chat_reader.Reader, stream + END)[0].content == (Text("Hi"),)


def test_a_damaged_event_fails_the_reply_so_that_no_text_goes_missing_unseen():
    with pytest.raises(ModelError, match="cannot be read"):
        reply('{"choices": [{"delta": {"content": "lost')


def test_content_parts_and_refusals_are_text():
    completion = reply(chunk(content=[{"type": "text", "text": "A"}]), chunk(content=None, refusal="B"))
    assert completion.content == (Text("AB"),)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_goes_back_in_its_own_field_and_only_to_its_own_model(field):
    stream = sse(chunk(**{field: "Hm"}), chunk(**{field: "m."}), chunk(content="Hi")) + END
    completion, chunks = read(chat_reader.Reader, stream)
    assert chunks == [ReasoningDelta("Hm"), ReasoningDelta("m."), TextDelta("Hi")]
    message = said("p/m", *completion.content)
    assert sent(message) == [{"role": "assistant", "content": "Hi", field: "Hmm."}]
    assert sent(message, model="p/other") == [{"role": "assistant", "content": "Hi"}]


def test_reasoning_details_go_back_as_whole_blocks():
    text = {"type": "reasoning.text", "index": 0, "format": "f"}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "xyz"}
    completion = reply(
        chunk(reasoning="A", reasoning_details=[{**text, "text": "A", "signature": None}]),
        chunk(reasoning="B", reasoning_details=[{**text, "text": "B"}]),
        chunk(reasoning_details=[{**text, "signature": "sig"}, sealed]),
        chunk(content="Hi"),
    )
    (message,) = sent(said("p/m", *completion.content))
    assert message["reasoning_details"] == [{**text, "text": "AB", "signature": "sig"}, sealed]


def test_a_thought_signature_goes_back_on_its_call_or_message():
    extra = {"google": {"thought_signature": "sig"}}
    completion = reply(chunk(extra_content=extra), fragment("a", "{}", id="1", extra_content=extra))
    (own,) = sent(said("p/m", *completion.content))
    assert own["extra_content"] == own["tool_calls"][0]["extra_content"] == extra
    assert "extra_content" not in json.dumps(sent(said("q/m", *completion.content)))


def test_thinking_parts_go_back_as_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    completion = reply(chunk(content=[thinking]), chunk(content="Hi"))
    assert sent(said("p/m", *completion.content))[0]["content"] == [thinking, {"type": "text", "text": "Hi"}]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
def test_comments_line_ends_and_split_characters_are_accepted(newline, bom):
    text = "北京\u2028\u2029\u0085\x0b😀"
    data = json.dumps(chunk(content=text), ensure_ascii=False).encode()
    lines = [
        b": keep-alive",
        b"",
        b"data:" + data,
        b"",
        b'data: {"choices":',
        b"data: []}",
        b"",
        b"data:[DONE]",
    ]
    stream = bom + newline.join([*lines, b"", b""])
    for pieces in [*([stream[:n], stream[n:]] for n in range(len(stream))), [bytes([b]) for b in stream]]:
        assert read(chat_reader.Reader, *pieces)[0].content == (Text(text),)


@pytest.mark.parametrize(
    "pieces, text",
    [
        (["a\ud83d", "\ude00b"], "a😀b"),
        (["a\ud83d", "b"], "a\ufffdb"),
        (["\ude00"], "\ufffd"),
        (["a\ud83d"], "a\ufffd"),
        (["\ud83d", "\ud83d", "\ude00"], "\ufffd😀"),
    ],
    ids=range(5),
)
def test_split_surrogates_are_joined_and_lone_ones_replaced(pieces, text):
    completion, chunks = read(chat_reader.Reader, sse(*(chunk(content=piece) for piece in pieces)) + END)
    assert text_of(completion.content) == "".join(delta.text for delta in chunks) == text


def test_a_lone_surrogate_anywhere_leaves_a_reply_that_can_be_logged():
    bad = "\ud83d"
    completion = reply(
        chunk(reasoning=bad, reasoning_details=[{"type": "reasoning.text", "text": bad, bad: bad}]),
        fragment(bad, {bad: bad}, id=bad, extra_content=[bad]),
    )
    assert msgspec.json.encode(completion.content).decode().count("\ufffd") == 9


def test_bytes_that_are_not_utf8_are_replaced():
    stream = sse(chunk(content="a?b")).replace(b"?", b"\xe5\x8c") + END
    assert read(chat_reader.Reader, stream)[0].content == (Text("a\ufffdb"),)


def test_a_plain_json_completion_is_accepted():
    made = [{"function": {"name": "a", "arguments": ""}}] * 2
    body = json.dumps({"choices": [{"message": {"content": "Hi", "tool_calls": made}}]}, indent=2).encode()
    completion, chunks = read(chat_reader.Reader, b"\n\n", body[:9], body[9:])
    assert (chunks, calls(completion)) == ([TextDelta("Hi")], [("a", {})] * 2)


@pytest.mark.parametrize(
    "usage, expected",
    [
        ({"prompt_cache_hit_tokens": 7}, Usage(10, 2, 7)),
        ({"prompt_tokens_details": {"cached_tokens": 6, "cache_write_tokens": 1}}, Usage(10, 2, 6, 1)),
        ({"total_tokens": 30}, Usage(10, 20)),
    ],
)
def test_usage_counts_cache_hits(usage, expected):
    assert reply({"usage": {"prompt_tokens": 10, "completion_tokens": 2, **usage}}).usage == expected


@pytest.mark.parametrize(
    "start, endless, limit",
    [
        (b"", sse(chunk(content="x" * 2**16)), "reply went past the limit of 16 MB"),
        (b"", sse(fragment("a", "x" * 2**16, id="1")), "reply went past the limit of 16 MB"),
        (b"", sse(chunk(reasoning_details=[{"data": "x" * 2**16}])), "reply went past the limit of 16 MB"),
        (b"", sse(fragment("a", "{}")) * 100, "limit of 10,000 blocks"),
        (b"data: ", b"x" * 2**16, "event of the stream went past the limit of 32 MB"),
        (b"", b"data: " + b"x" * 2**16 + b"\n", "event of the stream went past the limit of 32 MB"),
        (b"{", b" " * 2**16, "limit of 32 MB"),
        (b"", b":" + b"x" * 2**20 + b"\n", "stream went past the limit of 64 MB"),
        (b"", b":\n" * 2**15, "limit of 4,000,000 lines"),
    ],
    ids=range(9),
)
def test_an_endless_stream_is_refused_at_a_stated_limit(start, endless, limit, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_STREAM", splitting.MAX_STREAM // 8)  # It is the slowest to reach.
    splitter = splitting.Splitter(chat_reader.Reader(lambda chunk: None).feed)
    splitter.feed(start)
    with pytest.raises(ModelError, match=limit) as caught:
        for _ in range(1000):
            splitter.feed(endless)
    assert not caught.value.retryable


def test_a_reply_just_under_the_limit_is_whole():
    pieces = [sse(chunk(content="x" * 2**20))] * 16
    assert len(text_of(read(chat_reader.Reader, *pieces, END)[0].content)) == draft.MAX_REPLY


def test_images_of_tool_results_follow_all_the_results():
    image = Image("image/png", b"png")
    made = said("p/m", ToolCall("1", "a"), ToolCall("2", "a"))
    messages = sent(user("Look"), made, result("1", "Here", image), result("2"), user("Go on"))
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool", "user"]
    assert messages[4]["content"][1]["image_url"]["url"] == "data:image/png;base64,cG5n"
    assert history_fault(messages) is None


@pytest.mark.parametrize("between", [[], [said("p/m", "")], [said("p/m", Reasoning("Hm"), " ")]])
def test_user_messages_in_a_row_are_sent_as_one(between):
    assert sent(user("One"), *between, user("Two")) == [{"role": "user", "content": "One\n\nTwo"}]


def test_a_server_that_needs_reasoning_gets_the_field_on_every_reply():
    own = said("p/m", Reasoning("Hm", {"text_in": "reasoning_content"}), "A")
    messages = sent(user("1"), own, user("2"), said("q/m", "B"), user("3"), needs_reasoning=True)
    assert [message.get("reasoning_content") for message in messages] == [None, "Hm", None, "", None]


MESSAGES = [user("a"), user("b"), said("p/m", "c"), said("p/m"), said("p/m", ToolCall("1", "t")), result("1")]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.lists(st.sampled_from(MESSAGES), max_size=4)), max_size=8))
def test_the_memo_never_changes_a_body_however_the_history_is_edited(edits):
    memo, history = {}, []
    for keep, added in edits:
        history = [*history[:keep], *added]
        assert chat.encode(request("p/m", *history, memo=memo)) == chat.encode(request("p/m", *history))


def test_each_message_is_encoded_once(monkeypatch):
    encoded, encode = [], chat._reply
    monkeypatch.setattr(chat, "_reply", lambda exchange: encoded.append(exchange) or encode(exchange))
    memo, history = {}, [user("Go")]
    for step in range(50):
        history += [said("p/m", ToolCall(str(step), "t")), result(str(step), "ok")]
        chat.encode(request("p/m", *history, memo=memo))
    assert len(encoded) == 51
