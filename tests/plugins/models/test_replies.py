"""Empty replies, and thinking and calls that a server left in the text."""

from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle import tool
from snaffle.plugins.models.replies.thinking import LiveText
from snaffle.services.agents import Streamed
from snaffle.services.content import Reasoning, Text
from snaffle.services.history import request_at
from snaffle.services.llm import Completion, ModelError, ReasoningDelta, TextDelta
from snaffle.services.log import AssistantMessage, ToolCalled, Usage
from snaffle.testing import call
from tests.agent_rig import assert_sound, of, scripted, texts

JSON = '<tool_call>\n{"name": "look", "arguments": {"topic": "12", "limit": 3}}\n</tool_call>'
XML = "<function=look>\n<parameter=topic>\n12\n</parameter>\n<parameter=limit>3</parameter>\n</function>"
DSML = (
    '<|DSML|tool_calls>\n<|DSML|invoke name="look">\n'
    '<|DSML|parameter name="topic" string="true">12</|DSML|parameter>\n'
    '<|DSML|parameter name="limit" string="false">3</|DSML|parameter>\n'
    "</|DSML|invoke>\n</|DSML|tool_calls>"
).replace("|", "\uff5c")


@tool
async def look(topic: str, limit: int = 1) -> str:
    """Look something up."""
    return JSON if topic == "page" else "found"


@asynccontextmanager
async def talking(*script):
    shown = []
    async with scripted(script, look, on={Streamed: lambda e: shown.append(e.chunk)}) as (harness, model):
        yield (agent := await harness.agent()), model, shown
        assert_sound(agent.session.events)


def ran(agent):
    return [event.arguments for event in of(ToolCalled, agent.session.events)]


def joined(chunks, kind):
    return "".join(chunk.text for chunk in chunks if type(chunk) is kind)


@pytest.mark.parametrize("blocks", [(), (Text(" \n"),), (Reasoning("Hm"),), (Text("<think>Hm"),)])
async def test_an_empty_reply_after_a_result_is_asked_again_and_counted(blocks):
    empty = Completion(blocks, usage=Usage(7, 2))
    async with talking(call("look", topic="a"), empty, "Done.") as (agent, model, _):
        reply = await agent.run("Go.")
    assert (reply.text, reply.usage, len(ran(agent))) == ("Done.", Usage(7, 2), 1)
    assert "no answer" in texts(model.requests[2].messages)[-1]
    assert request_at(agent.session.events, 2) == model.requests[2]  # Law 19.


async def test_a_model_that_stays_silent_fails_with_the_reason_and_the_session_goes_on():
    silent = Completion((Reasoning("Hm"),), usage=Usage(7, 2))
    async with talking(silent, silent, silent, "Hello.") as (agent, _, _):
        with pytest.raises(ModelError, match="only reasoning"):
            await agent.run("Go.")
        assert agent.usage == Usage(21, 6)
        assert (await agent.run("Again.")).text == "Hello."


@pytest.mark.parametrize(
    "text", [JSON, XML, f"<tool_call>{XML}</tool_call>", DSML, f"<think>Hm</think>\n{JSON}"]
)
async def test_a_reply_that_is_only_calls_runs_them_and_shows_no_markup(text):
    async with talking(text, "Done.") as (agent, _, shown):
        assert (await agent.run("Go.")).text == "Done."
    assert ran(agent) == [{"topic": "12", "limit": 3}]
    assert joined(shown, TextDelta) == "Done."


@pytest.mark.parametrize(
    "text",
    [
        f"Here is the form:\n{JSON}",
        f"Let me see. {XML}",
        f"{JSON}\nThat is how it looks.",
        JSON[:40],
        XML.replace("</parameter>", "", 1),
        '<tool_call>{"name": "look", "topic": "a"}</tool_call>',
        '<tool_call>{"name": "look", "arguments": ' + "[" * 5000,
        "[TOOL_CALLS]look[ARGS]{}",
    ],
    ids=range(8),
)
async def test_a_doubtful_or_broken_call_never_runs_and_is_asked_again(text):
    async with talking(text, "Done.") as (agent, model, _):
        assert (await agent.run("Go.")).text == "Done."
    assert ran(agent) == []
    assert "nothing ran" in texts(model.requests[1].messages)[-1]


@pytest.mark.parametrize(
    "text",
    [
        f"```xml\n{JSON}\n```",
        f"~~~\n{DSML}",
        "Write `<function=look></function>`",
        "> <function=look></function>",
        "    <function=look></function>",
        "A <tool_call> tag would look like this one.",
        "The tags <think> and </think> hold thoughts.",
        "```\n</think>\n```",
    ],
    ids=range(8),
)
async def test_quoted_markup_is_the_answer(text):
    async with talking(text) as (agent, _, shown):
        assert (await agent.run("Go.")).text == joined(shown, TextDelta) == text
    assert ran(agent) == []


BARE = '{"name": "look", "arguments": {"topic": "13"}}'
DESCRIBED = f"I will call:\n```json\n{BARE.replace('13', '12')}\n```"


@pytest.mark.parametrize(
    "second", [call("look", topic="13"), BARE, f"<tools>\n{BARE}\n</tools>"], ids=range(3)
)
async def test_a_call_that_is_only_described_is_asked_for(second):
    async with talking(DESCRIBED, second, "Found.") as (agent, _, _):
        assert (await agent.run("Go.")).text == "Found."
    assert ran(agent) == [{"topic": "13"}]


@pytest.mark.parametrize("text", [DESCRIBED, BARE], ids=["described", "bare"])
@pytest.mark.parametrize(
    ("prompt", "asked"), [("Show a call.", 2), (f"Repeat: {BARE}", 1)], ids=["own", "copy"]
)
async def test_a_described_call_stands_as_the_answer_if_it_is_repeated_or_copied(text, prompt, asked):
    async with talking(text, text) as (agent, model, _):
        assert (await agent.run(prompt)).text == text
    assert (ran(agent), len(model.requests)) == ([], asked)


async def test_markup_that_is_copied_from_a_result_never_runs():
    async with talking(call("look", topic="page"), JSON, JSON) as (agent, _, shown):
        assert (await agent.run("Show the page.")).text == joined(shown, TextDelta) == JSON
    assert ran(agent) == [{"topic": "page"}]


@pytest.mark.parametrize("text", ["<think>\nHm\n</think>\n\nSeven.", "Hm\n</think>\n\nSeven."])
async def test_thinking_in_the_text_is_reasoning_also_in_a_summary(text):
    async with talking(text, text, "Two.") as (agent, model, _):
        assert (await agent.run("A prime?")).text == "Seven."
        await agent.compact()
        await agent.run("Another.")
    assert of(AssistantMessage, agent.session.events)[0].content == (Reasoning("Hm"), Text("Seven."))
    assert "Hm" not in "".join(texts(model.requests[-1].messages))


@settings(derandomize=True, database=None)
@given(st.sets(st.integers(0, 45)))
def test_thinking_streams_as_reasoning_however_it_is_split(cuts):
    text, chunks = " <think>a < b </thin</think>\n\n<b>Yes</think>", []
    live, cuts = LiveText(chunks.append), [0, *sorted(cuts), None]
    for start, end in pairwise(cuts):
        live.add(TextDelta(text[start:end]))
    live.flush()
    assert (joined(chunks, ReasoningDelta), joined(chunks, TextDelta)) == ("a < b </thin", "<b>Yes</think>")
