"""How the `local` provider reads calls from a reply."""

import json

import pytest

from snaffle.plugins.models.local.dialect import Reader
from snaffle.plugins.models.local.protocol import Done, Piece
from snaffle.services.content import Reasoning, Text, ToolCall
from snaffle.services.log import Usage

ADA = '{"name": "greet", "arguments": {"name": "Ada"}}'
BOB = '{"name": "greet", "arguments": {"name": "Bob"}}'


def greet(name):
    return ToolCall("", "greet", json.dumps({"name": name}))


def read(reply, size=1, *, cut=False, tools=("greet",)):
    chunks = []
    reader = Reader(chunks.append, tools)
    for start in range(0, len(reply), size):
        reader.feed(Piece(reply[start : start + size]))
    content = reader.completion(Done(cut, 0, 0, 0)).content
    assert "".join(chunk.text for chunk in chunks) == "".join(b.text for b in content if type(b) is Text)
    return list(content)


@pytest.mark.parametrize("size", [1, 4, 1000])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("1 < 2, and <tool> is no call. <tool_", [Text("1 < 2, and <tool> is no call. <tool_")]),
        (f"<tool_call>[{ADA}]</tool_call>", [greet("Ada")]),
        (f"<tool_call>[\n{ADA},\n{BOB}\n]</tool_call>\n", [greet("Ada"), greet("Bob")]),
        (f"<tool_call>\n{ADA}\n</tool_call>\n<tool_call>\n{BOB}\n</tool_call>", [greet("Ada"), greet("Bob")]),
        (f"<tool_call>[{ADA}", [greet("Ada")]),
        (f"One. <<tool_call>{ADA}</tool_call>Two, {BOB}", [Text(f"One. <Two, {BOB}"), greet("Ada")]),
        (f"<tool_call>{ADA.replace('Ada', '</tool_call>')}</tool_call>", [greet("</tool_call>")]),
        ("<tool_call>" + ADA.replace("Ada", "A\nda"), [greet("A\nda")]),
        ('<tool_call>{"name": "now"}</tool_call>', [ToolCall("", "now")]),
        (f"[{ADA}]", [greet("Ada")]),
        (f"Like so: [{ADA}]", [Text(f"Like so: [{ADA}]")]),
        ('[{"name": "Ada", "age": 36}]', [Text('[{"name": "Ada", "age": 36}]')]),
        ("<tool_call>[]</tool_call>", []),
    ],
)
def test_calls_are_read_however_the_reply_is_split(reply, expected, size):
    assert read(reply, size) == expected


@pytest.mark.parametrize("quoted", ["Write `{}`.", "So:\n```\n{}\n```", "It says:\n> {}"])
def test_a_call_that_is_only_quoted_does_not_run(quoted):
    reply = quoted.format(f"<tool_call>{ADA}</tool_call>")
    assert read(reply) == [Text(reply)]


def test_text_is_passed_on_before_the_reply_ends():
    chunks = []
    Reader(chunks.append, ["greet"]).feed(Piece("Let me see. <tool"))
    assert [chunk.text for chunk in chunks] == ["Let me see. "]


def test_without_tools_a_call_is_only_text():
    assert read(f"<tool_call>{ADA}", tools=()) == [Text(f"<tool_call>{ADA}")]


@pytest.mark.parametrize(
    ("written", "name"),
    [('{"name": "greet", "arguments": {name: Ada}}', "greet"), ('greet("Ada")', ""), ('{"a":' * 5000, "")],
    ids=["unquoted", "python", "deep"],
)
def test_a_broken_call_gets_a_fault_and_the_next_one_stands(written, name):
    broken, whole = read(f"<tool_call>{written}</tool_call><tool_call>{BOB}</tool_call>", 50)
    assert (broken.name, broken.arguments) == (name, "{}")
    assert written[:30] in broken.fault
    assert whole == greet("Bob")


def test_a_call_cut_by_the_token_limit_does_not_run():
    whole, cut = read(f"<tool_call>[{ADA}, {BOB[:-5]}", cut=True)
    assert whole == greet("Ada")
    assert "token limit" in cut.fault


def test_thinking_and_usage_are_kept():
    reader = Reader(lambda chunk: None, ["greet"])
    reader.feed(Piece("Maybe <tool_call>", thinking=True))
    reader.feed(Piece("No."))
    completion = reader.completion(Done(False, 30, 7, 20))
    assert completion.content == (Reasoning("Maybe <tool_call>"), Text("No."))
    assert completion.usage == Usage(30, 7, 20)
