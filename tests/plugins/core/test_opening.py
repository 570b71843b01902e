"""What a session starts with: a history and metadata. And files in a prompt."""

import base64
import sqlite3

import pytest

from snaffle import ConfigError, Document, Image, SnaffleError, Text
from snaffle.services.store import NoSession
from snaffle.services.trajectory import export
from tests.agent_rig import assert_sound, scripted, texts

PNG, PDF = b"\x89PNG\r\n\x1a\nimage", b"%PDF-1.7 text"


def url(kind, data):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def calling(id, arguments="{}"):
    made = {"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [made]}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": "Seen."}


FILES = [
    {"type": "text", "text": "What are these?"},
    {"type": "image_url", "image_url": {"url": url("image/png", PNG)}},
    {"type": "file", "file": {"filename": "a.pdf", "file_data": url("application/pdf", PDF)}},
]
HISTORY = [
    {"role": "user", "content": FILES},
    calling("a"),
    result("a"),
    {"role": "assistant", "content": "Files."},
]


async def test_a_history_goes_in_once_and_comes_out_the_same():
    given = [{"role": "system", "content": "Be brief."}, *HISTORY]
    async with scripted(["Yes."]) as (harness, model):
        async with harness.agent(session="s", create=True, history=given) as agent:
            assert agent.messages() == HISTORY
        async with harness.agent(session="s", create=True, history=given) as agent:
            await agent.run("Sure?")
        with pytest.raises(ConfigError, match="has a history already"):
            await harness.agent(session="s", history=HISTORY)
        assert b"a.pdf" in export(await harness.sessions.load("s"), "markdown")
    assert agent.messages() == [
        *HISTORY,
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Yes."},
    ]
    assert model.requests[0].system == "Be brief."
    assert texts(model.requests[0].messages) == ["What are these?", "", "Seen.", "Files.", "Sure?"]
    assert_sound(agent.session.events)


async def test_call_ids_that_repeat_are_made_unique():
    async with scripted([]) as (harness, _), harness.agent(history=[*HISTORY, *HISTORY]) as agent:
        assert_sound(agent.session.events)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ("Hi", "takes a list"),
        ([{"content": "Hi"}], r"history\[0\] lacks the key 'role'"),
        ([{"role": "user", "text": "Hi"}], r"history\[0\] lacks the key 'content'"),
        ([{"role": "assistant", "parts": ["Hi"]}], "lacks the key 'content'"),
        ([{"role": "robot"}], "its role is 'robot'"),
        ([calling("a")], 'the call "a" needs a tool message'),
        ([calling("a"), HISTORY[0]], r"history\[1\] .* needs a tool message"),
        ([result("a")], 'no call "a"'),
        ([calling("a", "[1"), result("a")], r"history\[0\] cannot be used"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": "https://a.test/b"}]}],
            "not fetched",
        ),
    ],
)
async def test_a_history_that_no_provider_would_take_is_refused(history, message):
    async with scripted([]) as (harness, _):
        with pytest.raises(ConfigError, match=message):
            await harness.agent(history=history)
        assert await harness.sessions.list() == []


async def test_a_prompt_takes_files_by_path_or_as_bytes(tmp_path):
    (pdf := tmp_path / "report.pdf").write_bytes(PDF)
    (notes := tmp_path / "notes.png").write_text("words")
    async with scripted(["Seen."]) as (harness, model), harness.agent() as agent:
        for bad, message in {notes: "notes.png is not a PNG", tmp_path: "There is no file"}.items():
            with pytest.raises(SnaffleError, match=message):
                await agent.run(["Look.", bad])
        await agent.run(["Look.", pdf, PNG])
        stored = await harness.sessions.read(agent.id)
    expected = (Text("Look."), Document("application/pdf", PDF, "report.pdf"), Image("image/png", PNG))
    assert model.requests[0].messages[0].content == expected
    assert stored == agent.session.events


@pytest.mark.parametrize("store", ["jsonl", "memory", "sqlite"])
async def test_sessions_are_listed_by_metadata(store):
    row = {"id": "session-store", "name": f"snaffle.plugins.{store}_store"}
    labels = {
        "a": {"tenant": "acme", "user": 1},
        "b": {"tenant": "acme", "user": True, "pad": "x" * 9000},
        "c": None,
    }

    async def found(**metadata):
        return sorted(info.id for info in await harness.sessions.list(metadata=metadata))

    async with scripted(lambda _: "Hi.", overrides=[row]) as (harness, _):
        for id, metadata in labels.items():
            async with harness.agent(session=id, create=True, metadata=metadata) as agent:
                await agent.run("Hello.")
        assert [await found(), await found(tenant="acme")] == [["a", "b", "c"], ["a", "b"]]
        assert [await found(tenant="acme", user=1), await found(tenant="other")] == [["a"], []]
        assert {info.title for info in await harness.sessions.list()} == {"Hello."}
        fork = await harness.sessions.fork("a")
        await harness.sessions.delete("a")
        assert await found(user=1) == [fork]


async def test_a_session_is_not_resumed_under_other_metadata():
    async with scripted([]) as (harness, _):
        await (await harness.agent(session="s", create=True, metadata={"tenant": "acme"})).aclose()
        with pytest.raises(NoSession, match="with this metadata"):
            await harness.agent(session="s", create=True, metadata={"tenant": "other"})
        for bad in ({"a": object()}, {1: 2}, {"a": "x" * 20_000}):
            with pytest.raises(ConfigError, match="metadata"):
                await harness.agent(metadata=bad)
        await harness.agent(session="s", metadata={"tenant": "acme"})


async def test_a_sqlite_file_from_before_the_index_gains_it(home):
    rows = [{"id": "session-store", "name": "snaffle.plugins.sqlite_store"}]
    async with scripted(["Hi."], overrides=rows) as (harness, _):
        await (await harness.agent(session="old", create=True)).run("Hello.")
    connection = sqlite3.connect(next(home.glob("*.db")))
    connection.executescript("DROP TABLE metadata; PRAGMA user_version = 1")
    connection.close()
    async with scripted([], overrides=rows) as (harness, _):
        await harness.agent(session="new", create=True, metadata={"a": 1})
        assert [info.id for info in await harness.sessions.list(metadata={"a": 1})] == ["new"]
        assert len(await harness.sessions.list()) == 2


@pytest.mark.parametrize("option, value", [("session", 5), ("model", object()), ("max_steps", "3")])
async def test_an_option_of_the_wrong_type_is_named(option, value):
    async with scripted([]) as (harness, _):
        with pytest.raises(ConfigError, match=f"^{option} takes"):
            await harness.agent(**{option: value})
