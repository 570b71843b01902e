import subprocess
from pathlib import Path

import pytest
from prompt_toolkit.history import FileHistory

from snaffle.services.sessions import Deleted
from snaffle.services.store import NoSession, SessionBusy, StoreError
from snaffle.support import chat_history
from snaffle.support.chat_history import ChatHistory
from snaffle.testing import call
from tests.agent_rig import scripted
from tests.plugins.core.test_sessions import said


def holding(home, text):
    """Another process reads the files, since closing one here would drop SQLite's locks on it."""
    return subprocess.run(["grep", "-rlai", text, home], capture_output=True, text=True).stdout.split()


def remembered(home):
    return list(FileHistory(home / "chat-history").load_history_strings())[::-1]


@pytest.mark.parametrize("store", ["jsonl_store", "sqlite_store"])
async def test_no_file_holds_the_text_of_a_deleted_session(home, store):
    script = [
        call("subagent", prompt="Zebra 1"),
        call("subagent", prompt="Zebra 2"),
        *["Zebra."] * 3,
        "Fine.",
    ]
    rows = [
        {"id": "session-store", "name": f"snaffle.plugins.{store}"},
        {"insert": [{"id": "subagent", "name": "snaffle.plugins.context.subagent"}]},
    ]
    events = []
    async with scripted(script, overrides=rows, on={Deleted: events.append}) as (harness, _):
        ids = []
        for prompt in ("Find the zebra." + " " * 5000, "Keep me."):
            agent = await harness.agent()
            ChatHistory(home).add(agent.id, prompt)
            await agent.run(prompt)
            await agent.aclose()
            ids.append(agent.id)
        await harness.sessions.rename(ids[0], "Zebra plans")
        ChatHistory(home).add(ids[0], "a zebra draft\nthat was never sent")
        assert len(holding(home, "zebra")) > 1
        deleted = await harness.sessions.delete(ids[0])
        assert holding(home, "zebra") == []
        assert [info.id for info in await harness.sessions.list()] == ids[1:]
    assert (len(deleted), deleted[-1]) == (3, ids[0])
    assert [event.session for event in events] == deleted
    assert remembered(home) == ["Keep me."]
    assert (home / "chat-history").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_entries_that_name_no_session_are_known_by_their_text(home, newline):
    old = FileHistory(file := home / "chat-history")
    for text in ("Other", " 北京\n\n+ plans ", "/title My  name", "北京", "/help", "# Last"):
        old.store_string(text)
    file.write_bytes(file.read_bytes().replace(b"\n", newline))
    async with scripted([]) as (harness, _):
        await said(harness.sessions, "s", "北京\n\n+ plans")
        await harness.sessions.rename("s", "My name")
        await harness.sessions.delete("s")
    assert [text.strip() for text in remembered(home)] == ["Other", "北京", "/help", "# Last"]


async def test_nothing_is_deleted_while_a_subagent_is_open_or_the_history_cannot_be_saved(home, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with scripted([]) as (harness, _):
        sessions = harness.sessions
        await said(sessions, "parent", "Hi")
        await said(sessions, "done", "Hi", parent="parent")
        ChatHistory(home).add("parent", "Hi")
        child = await sessions.create(Path("/"), id="child", parent="parent")
        with pytest.raises(SessionBusy, match="child"):
            await sessions.delete("parent")
        await child.aclose()
        monkeypatch.setattr(chat_history, "write_atomically", full)
        with pytest.raises(StoreError, match=r"chat-history: No space .* Nothing was deleted"):
            await sessions.delete("parent")
        assert (len(await sessions.list()), remembered(home)) == (3, ["Hi"])


async def test_a_loop_over_the_listing_deletes_everything():
    async with scripted([]) as (harness, _):
        sessions = harness.sessions
        for id, parent in (("child", "parent"), ("parent", None), ("own", "own")):
            await said(sessions, id, "Hi", parent=parent)
        for id in ("parent", "child", "own"):
            await sessions.delete(id)
        assert not await sessions.list()
        with pytest.raises(NoSession):
            await sessions.delete("parent")
