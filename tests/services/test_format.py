"""Every version opens `format-1.jsonl` and reads it this way. The file and these values never change."""

import json
import typing
import zlib
from pathlib import Path

import msgspec
import pytest

from snaffle import Document, ModelSettings
from snaffle.services.history import request_at
from snaffle.services.lines import BadEvent, decode, encode, parse
from snaffle.services.log import (
    AgentSetup,
    EndReason,
    FinishReason,
    ModeChosen,
    PluginEvent,
    Rewound,
    SessionEvent,
    ToolPaused,
    TurnEnd,
    UserMessage,
    format_of,
)
from snaffle.services.store import NewerFormat
from snaffle.services.trajectory import describe
from tests.agent_rig import assert_sound, scripted, texts

SAMPLE = (Path(__file__).parent / "format-1.jsonl").read_bytes()
LINES = SAMPLE.splitlines()
SUMMARY = "A summary of the conversation so far:\n\nAda was greeted, and Eve was refused."


def plant(home, data):
    (home / "sessions").mkdir()
    (path := home / "sessions/sample.jsonl").write_bytes(data)
    return path


def test_the_sample_is_untouched_and_nothing_in_it_is_dropped():
    assert zlib.crc32(SAMPLE) == 0x27F99CF3
    events = parse("sample", LINES).whole().events
    assert [json.loads(encode(event)) for event in events] == [json.loads(line) for line in LINES]
    assert_sound(events)


def test_a_change_to_the_events_needs_a_thought_for_the_format():
    """A new block, card or named value stops older readers, so `format_of` must know of it."""
    definitions = msgspec.json.schema(SessionEvent)["$defs"]
    fields = [(name, field) for each in definitions.values() for name, field in each["properties"].items()]
    words = {word for _, field in fields for word in field.get("enum", ())}
    assert {*typing.get_args(EndReason), *typing.get_args(FinishReason), "tool_call", "diff"} <= words
    harmless = {
        "stop",
        "user/queued",
        "user/unqueued",
        "tool/start",
        "subagent/usage",
        "llm/discarded",
        "turn/answer",
    }
    newer = {
        "session/format": None,
        "agent/setup": AgentSetup(),
        "session/mode": ModeChosen(),
        "history/rewind": Rewound(2),
        "tool/pause": ToolPaused("a"),
        "paused": TurnEnd("paused"),
        "budget": TurnEnd("budget"),
        "document": UserMessage((Document("application/pdf", b""),)),
    }
    assert {word for word in words if f'"{word}"'.encode() not in SAMPLE} == {*harmless, *newer}
    assert {format_of(event) for event in newer.values() if event} == {2}
    assert {format_of(event) for event in parse("sample", LINES).events} == {1}
    header = decode(b'{"type":"session/start","format":1,"workspace":"/project","parent":"a","seq":1}')
    assert header.parent == "a"


def test_the_requests_of_the_sample_are_rebuilt_as_they_were_sent():
    events = parse("sample", LINES).events
    second, summarising, redacted, rerouted, pruned = (request_at(events, step) for step in range(2, 7))
    assert texts(second.messages) == ["Greet Ada and Eve.", "", "Hello, Ada!", "Denied by greeter: Not Eve."]
    assert (second.system[:28], [tool.name for tool in second.tools]) == (
        "You are a helpful assistant.",
        ["greet"],
    )
    assert (summarising.system[:9], summarising.tools, len(summarising.messages)) == ("Summarise", (), 1)
    assert texts(redacted.messages) == [SUMMARY, "It is Monday.", "My PIN is [redacted]."]
    assert texts(rerouted.messages) == [*texts(redacted.messages), "Noted.", "Tidy notes.txt."]
    assert (redacted.model, rerouted.model) == ("scripted/model", "scripted/other")
    assert texts(pruned.messages)[6:9] == ["notes.txt", "[This output was removed to save space.]", "g" * 200]


async def test_the_sample_resumes(home):
    path = plant(home, SAMPLE)
    async with scripted(["Hello again."]) as (harness, model):
        agent = await harness.agent(session="sample")
        assert agent.session.title == "Greetings"
        assert (await agent.run("Hello.")).text == "Hello again."
    assert texts(model.requests[0].messages)[0] == SUMMARY
    assert path.read_bytes().startswith(SAMPLE)


async def test_a_log_moves_to_format_2_only_when_it_needs_to(home):
    path = plant(home, SAMPLE)
    async with scripted(["One.", "Two.", "Three."]) as (harness, model):
        async with harness.agent(session="sample") as agent:
            await agent.run("Hello.")
            assert b"session/format" not in path.read_bytes()
            await agent.run("Hello.", settings=ModelSettings(seed=1))
        async with harness.agent(session="sample", instructions="Be brief.") as agent:
            await agent.run("Hello.")
        events = await harness.sessions.read("sample")
    [moved] = [event for event in events if event.type == "session/format"]
    assert (moved.format, events[moved.seq].settings.seed) == (2, 1)
    assert request_at(events, agent.session.history.step - 1) == model.requests[1]
    assert path.read_bytes().startswith(SAMPLE)


async def test_unknown_events_and_fields_are_shown_and_survive_a_fork(home):
    unknown = b'{"type":"later/thing","size":3,"seq":%d,"source":"gone"}\n' % (len(LINES) + 1)
    plant(home, SAMPLE.replace(b'"turn":1,', b'"turn":1,"mood":"calm",') + unknown)
    async with scripted([]) as (harness, _):
        log = await harness.sessions.load(await harness.sessions.fork("sample"))
    shown = describe(log.whole().events[-1])
    assert (shown.headline, shown.body) == ("later/thing", '{"size": 3}')
    assert b'"mood":"calm"' in log.lines[1]


async def test_a_log_that_a_later_version_went_on_with_is_refused_by_name(home):
    path = plant(home, data := SAMPLE + b'{"type":"session/format","format":3,"seq":%d}\n' % (len(LINES) + 1))
    async with scripted([]) as (harness, _):
        for attempt in (harness.sessions.open, harness.sessions.fork):
            with pytest.raises(NewerFormat, match="Session sample is in log format 3"):
                await attempt("sample")
        assert len(await harness.sessions.read(await harness.sessions.fork("sample", at=14))) == 14
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    "event", [PluginEvent("x", object()), PluginEvent("x", "\ud800"), UserMessage("text")]
)
async def test_an_event_that_could_not_be_read_back_is_never_logged(event):
    async with scripted(["Hi."]) as (harness, _):
        agent = await harness.agent()
        with pytest.raises(BadEvent):
            agent.session.append(event, "test")
        await agent.run("Go.")
        assert_sound(await harness.sessions.read(agent.id))
