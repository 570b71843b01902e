from pathlib import Path

import pytest
import trio

from snaffle import tool
from snaffle.plugins.jsonl_store import FileWriter, JsonlStore
from snaffle.plugins.memory_store import MemoryStore
from snaffle.services.content import Text
from snaffle.services.host import Notice
from snaffle.services.log import UserMessage
from snaffle.services.store import NoSession, SessionBusy, StoreError
from snaffle.testing import call
from snaffle.testing.stores import open_sessions
from tests.agent_rig import scripted, texts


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


async def test_search_gives_every_match_unless_it_is_given_a_limit():
    async with open_sessions(MemoryStore()) as sessions:
        for number in range(60):
            await said(sessions, f"s{number}", "Hi")
        assert [len(await sessions.search("hi")), len(await sessions.search("hi", limit=7))] == [60, 7]


async def test_search_reads_past_damage_and_names_a_log_that_it_cannot_read(home):
    notices = []
    async with scripted([], on={Notice: notices.append}) as (harness, _):
        await said(harness.sessions, "s", "A needle")
        log = home / "sessions/s.jsonl"
        log.write_bytes(log.read_bytes().replace(b"\n", b"\ngarbage\n", 1))
        (home / "sessions/folder.jsonl").mkdir()
        assert [hit.excerpt for hit in await harness.sessions.search("needle")] == ["A needle"]
    assert "Session folder was not searched" in notices[-1].text


async def test_search_fails_with_its_store_rather_than_find_nothing():
    class Failing(MemoryStore):
        async def read(self, session):
            raise StoreError("The database has gone.")

    async with open_sessions(Failing()) as sessions:
        await said(sessions, "s", "Hi")
        with pytest.raises(StoreError, match="has gone"):
            await sessions.search("hi")


async def test_search_covers_what_was_cut_from_a_long_result():
    @tool
    async def long() -> str:
        """Say a lot."""
        return "hay " * 20_000 + "needle" + " hay" * 20_000

    async with scripted([call("long"), "Done."], long) as (harness, model):
        await (await harness.agent()).run("Go.")
        assert "needle" not in texts(model.requests[1].messages)[-1]
        assert len(await harness.sessions.search("hay needle")) == 1


@pytest.mark.parametrize("extended", [False, True])
async def test_a_cancelled_flush_stores_all_the_same_also_if_a_writer_adds_an_await(tmp_path, extended):
    class Slower(FileWriter):
        async def append(self, lines, **options):
            await trio.lowlevel.checkpoint()
            await super().append(lines, **options)

    class Store(JsonlStore):
        async def create(self, session):
            return (Slower if extended else FileWriter)(self, session, create=True)

    async with open_sessions(Store(tmp_path)) as sessions:
        session = await sessions.create(tmp_path, id="s")
        session.append(UserMessage((Text("Hi"),)), "user")
        with trio.CancelScope() as scope:
            scope.cancel()
            await session.flush(sync=True)
        assert len(await sessions.store.read("s")) == 2
        await session.aclose()
