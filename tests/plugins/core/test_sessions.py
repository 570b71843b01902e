from pathlib import Path

import pytest

from snaffle.plugins.jsonl_store import JsonlStore
from snaffle.plugins.memory_store import MemoryStore
from snaffle.services.content import Text
from snaffle.services.log import UserMessage
from snaffle.services.store import NoSession, SessionBusy
from snaffle.testing.stores import open_sessions


async def said(sessions, id, text, workspace="/a", parent=None):
    session = await sessions.create(Path(workspace), id=id, parent=parent)
    if text:
        session.append(UserMessage((Text(text),)), "user")
    await session.aclose()
    return session


async def test_the_latest_session_is_a_conversation_of_that_workspace():
    async with open_sessions(MemoryStore()) as sessions:
        await said(sessions, "mine", "Hi")
        await said(sessions, "other", "Hi", "/b")
        await said(sessions, "child", "Hi", parent="mine")
        await said(sessions, "empty", "")
        assert [await sessions.latest(Path(folder)) for folder in ("/a", "/b", "/c")] == [
            "mine",
            "other",
            None,
        ]


async def test_the_start_of_an_id_must_name_one_session():
    async with open_sessions(MemoryStore()) as sessions:
        for id in ("ab", "abc"):
            await said(sessions, id, "Hi")
        assert await sessions.resolve("ab") == "ab"
        with pytest.raises(NoSession, match="2 sessions start with a"):
            await sessions.resolve("a")


async def test_a_session_in_which_nothing_happened_is_kept_only_under_a_chosen_id():
    async with open_sessions(MemoryStore()) as sessions:
        await said(sessions, None, "")
        await said(sessions, "chosen", "")
        assert [info.id for info in await sessions.list()] == ["chosen"]


async def test_a_copy_catches_up_and_never_overwrites(tmp_path):
    async with open_sessions(MemoryStore()) as here, open_sessions(JsonlStore(tmp_path)) as there:
        await said(here, "s", "Hi")
        await here.copy("s", there.store)
        await here.rename("s", "One")
        await here.copy("s", there.store)
        assert list(await there.store.read("s")) == list(await here.store.read("s"))
        await there.rename("s", "Two")
        with pytest.raises(SessionBusy, match="events that this one lacks"):
            await here.copy("s", there.store)
        assert [info.title for info in await there.list()] == ["Two"]
