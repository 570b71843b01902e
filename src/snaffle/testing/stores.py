"""The tests that every session store must pass. They need pytest and pytest-trio.

class TestMyStore(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return MyStore(tmp_path)
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from snaffle.kernel import open_kernel
from snaffle.plugins.core import sessions as service
from snaffle.services.content import Text
from snaffle.services.lines import encode
from snaffle.services.log import FORMAT, PluginEvent, SessionStart, UserMessage
from snaffle.services.sessions import Sessions
from snaffle.services.store import Lines, NoSession, SessionBusy, SessionStore

_PATIENCE = 60


def _lines(session: str, count: int, parent: str | None = None) -> list[bytes]:
    header = SessionStart(FORMAT, "/work", parent, session=session, seq=1)
    rest = [PluginEvent("note", seq, session=session, seq=seq) for seq in range(2, count + 1)]
    return [encode(header), *map(encode, rest)]


async def _put(store: SessionStore, session: str, lines: Lines, title: str | None = None) -> None:
    writer = await store.create(session)
    try:
        await writer.append(lines, sync=True, title=title)
    finally:
        await writer.aclose()


@asynccontextmanager
async def open_sessions(store: SessionStore) -> AsyncIterator[Sessions]:
    """The `sessions` service on `store`, with no other plugin."""
    async with open_kernel() as kernel:
        kernel.provide(SessionStore, store)
        await kernel.load(service)
        yield kernel.get(Sessions)


@pytest.mark.trio
class StoreContract:
    """Give it a `store` fixture that starts empty. Override `replica` if stores can share their sessions."""

    @pytest.fixture
    def replica(self, store: SessionStore) -> SessionStore:
        """A second store on the same sessions, as another process would have."""
        return store

    async def test_lines_come_back_byte_for_byte(self, store: SessionStore, replica: SessionStore) -> None:
        odd = '{"type":"x", "z":1.50,"a":"北京 \\u0000 \u2028 \\n","a":1e400,"seq":3}'.encode()
        lines = [*_lines("a", 2), odd, encode(PluginEvent("big", "x" * 3_000_000, seq=4))]
        await _put(store, "a", lines)
        assert list(await replica.read("a")) == lines

    async def test_lines_are_readable_once_appended(self, store: SessionStore, replica: SessionStore) -> None:
        lines, writer = _lines("a", 3), await store.create("a")
        try:
            for count, line in enumerate(lines, 1):
                await writer.append([line], sync=False)
                assert list(await replica.read("a")) == lines[:count]
            await writer.append([], sync=True)
            assert list(await replica.read("a")) == lines
        finally:
            await writer.aclose()

    async def test_the_next_writer_goes_on(self, store: SessionStore, replica: SessionStore) -> None:
        lines = _lines("a", 5)
        await _put(store, "a", lines[:3])
        writer, found = await replica.open("a")
        await writer.append(lines[3:], sync=True)
        await writer.aclose()
        assert list(found) == lines[:3]
        assert list(await store.read("a")) == lines

    async def test_there_is_one_writer_at_a_time(self, store: SessionStore, replica: SessionStore) -> None:
        writer = await store.create("a")
        try:
            with pytest.raises(SessionBusy):
                await replica.create("a")
            await writer.append(_lines("a", 1), sync=True)
            for other in (store, replica):
                for attempt in (other.create, other.open, other.delete):
                    with pytest.raises(SessionBusy):
                        await attempt("a")
            await _put(replica, "b", _lines("b", 1))
        finally:
            await writer.aclose()
        await (await replica.open("a"))[0].aclose()

    async def test_one_of_many_rivals_wins(self, store: SessionStore, replica: SessionStore) -> None:
        await _put(store, "a", _lines("a", 1))
        winners = []

        async def compete(rival: SessionStore) -> None:
            try:
                winners.append((await rival.open("a"))[0])
            except SessionBusy:
                return

        async with trio.open_nursery() as nursery:
            for rival in [store, replica] * 4:
                nursery.start_soon(compete, rival)
        for writer in winners:
            await writer.aclose()
        assert len(winners) == 1

    async def test_a_taken_id_is_refused_and_its_log_is_kept(self, store: SessionStore) -> None:
        await _put(store, "a", _lines("a", 2))
        with pytest.raises(SessionBusy):
            await store.create("a")
        assert list(await store.read("a")) == _lines("a", 2)
        await (await store.open("a"))[0].aclose()

    async def test_a_missing_session_is_named(self, store: SessionStore) -> None:
        for attempt in (store.open, store.read, store.delete):
            with pytest.raises(NoSession, match="nowhere"):
                await attempt("nowhere")
        with trio.fail_after(_PATIENCE), pytest.raises(NoSession, match="nowhere"):
            await store.follow("nowhere", 0, trio.open_memory_channel[Lines](1)[0].send)
        assert not await store.list()

    async def test_a_log_that_never_got_a_line_is_no_session(self, store: SessionStore) -> None:
        await (await store.create("a")).aclose()
        assert not await store.list()
        for attempt in (store.open, store.read):
            with pytest.raises(NoSession):
                await attempt("a")
        await _put(store, "a", _lines("a", 1))
        assert [info.id for info in await store.list()] == ["a"]

    async def test_deleting_frees_the_id(self, store: SessionStore, replica: SessionStore) -> None:
        await _put(store, "a", _lines("a", 3), "Old title")
        await replica.delete("a")
        assert not await store.list()
        await _put(store, "a", _lines("a", 1))
        assert list(await replica.read("a")) == _lines("a", 1)
        assert [info.title for info in await store.list()] == [""]

    async def test_the_listing_is_newest_first(self, store: SessionStore, replica: SessionStore) -> None:
        for session in "abc":
            await _put(store, session, _lines(session, 1, "a" if session == "b" else None))
            await trio.sleep(0.03)  # File times are coarse.
        writer, _ = await store.open("a")
        await writer.append(_lines("a", 2)[1:], sync=True)
        await writer.aclose()
        found = [(info.id, info.workspace, info.parent, info.problem) for info in await replica.list()]
        assert found == [("a", "/work", None, None), ("c", "/work", None, None), ("b", "/work", "a", None)]

    async def test_sessions_are_found_by_metadata(self, store: SessionStore, replica: SessionStore) -> None:
        async with open_sessions(store) as sessions:
            for id, tenant in {"a": "acme", "b": "other"}.items():
                session = await sessions.create(Path("/work"), id=id, metadata={"tenant": tenant, "user": 1})
                await session.aclose()
        async with open_sessions(replica) as sessions:
            [found] = await sessions.list(metadata={"tenant": "acme"})
        assert (found.id, found.metadata) == ("a", {"tenant": "acme", "user": 1})

    async def test_a_bad_header_does_not_break_the_listing(self, store: SessionStore) -> None:
        await _put(store, "good", _lines("good", 1))
        await _put(store, "bad", [b"not JSON"])
        await _put(store, "new", [b'{"type":"session/start","seq":1,"format":99}'])
        problems = {info.id: info.problem for info in await store.list()}
        assert problems["good"] is None
        assert "damaged at line 1" in str(problems["bad"])
        assert "format 99" in str(problems["new"])

    @pytest.mark.parametrize("padding", [0, 100_000])
    async def test_titles_follow_the_log(
        self, store: SessionStore, replica: SessionStore, padding: int
    ) -> None:
        async with open_sessions(store) as sessions:
            session = await sessions.create(Path("/work"))
            session.append(UserMessage((Text("Some context"),)), "plugin")
            session.append(UserMessage((Text("First\nquestion" + " " * padding),)), "user")
            await session.flush()
            assert [info.title for info in await replica.list()] == ["First question"]
            await sessions.rename(session.id, "北京")
            assert [info.title for info in await replica.list()] == ["北京"]
            await session.aclose()
            await sessions.rename(session.id, "First question")
            await sessions.fork(session.id, at=4)
            assert {info.title for info in await replica.list()} == {"First question", "北京"}

    async def test_search_finds_any_phrase_until_it_is_deleted(
        self, store: SessionStore, replica: SessionStore
    ) -> None:
        """A store with an index must find what one without finds, also while the session is open."""
        async with open_sessions(store) as sessions, open_sessions(replica) as others:

            async def found(*queries: str) -> list[int]:
                return [len(await others.search(query)) for query in queries]

            session = await sessions.create(Path("/work"))
            session.append(UserMessage((Text('The "Élan"\n  of 我在北京工作, 100%'),)), "user")
            await session.flush()
            for _ in ("open", "closed"):
                assert await found('HE "éLAN" O', "北京", "京", "0%", "of the", "work") == [1, 1, 1, 1, 0, 0]
                await session.aclose()
            await sessions.rename(session.id, "Later words")
            assert await found("later", "北京") == [1, 1]
            await sessions.delete(session.id)
            assert await found("later", "北京") == [0, 0]

    @pytest.mark.parametrize("after", [0, 2, 5])
    @pytest.mark.parametrize("beside_the_writer", [False, True])
    async def test_a_follower_gets_each_line_once(
        self, store: SessionStore, replica: SessionStore, after: int, beside_the_writer: bool
    ) -> None:
        lines, writer, seen = _lines("a", 40), await store.create("a"), list[bytes]()
        await writer.append(lines[:3], sync=False)
        send, receive = trio.open_memory_channel[Lines](0)

        async def follow() -> None:
            with pytest.raises(NoSession):
                await (store if beside_the_writer else replica).follow("a", after, send.send)

        with trio.fail_after(_PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(follow)
                try:
                    for start, end in ((3, 10), (10, 11), (11, 40)):
                        for line in lines[start:end]:  # The follower is stalled, and the writer is not.
                            await writer.append([line], sync=False)
                        while len(seen) < end - after:
                            seen += await receive.receive()
                finally:
                    await writer.aclose()
                await store.delete("a")
        assert seen == lines[after:]
