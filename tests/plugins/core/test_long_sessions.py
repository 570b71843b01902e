"""An open session keeps little in memory, and reads as if it kept everything."""

import contextlib
import gc
import os
import random
import tracemalloc
from pathlib import Path

import pytest

from snaffle import open_harness, tool
from snaffle.plugins.jsonl_store import JsonlStore
from snaffle.plugins.memory_store import MemoryStore
from snaffle.plugins.sqlite_store.store import open_store
from snaffle.services import events as events_module
from snaffle.services.content import Text, text_of
from snaffle.services.history import History
from snaffle.services.log import AssistantMessage, Compaction, PluginEvent, Rewound, ToolResult, UserMessage
from snaffle.services.store import Damaged
from snaffle.support import spool
from snaffle.testing import ScriptedModel, call
from snaffle.testing.stores import open_sessions

MB = 2**20


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(spool, "CHUNK", 2000)
    monkeypatch.setattr(events_module, "_WINDOW", 16)


def opened(kind, folder):
    if kind == "sqlite":
        return open_store(folder / "sessions.db")
    return contextlib.nullcontext(JsonlStore(folder) if kind == "jsonl" else MemoryStore())


@contextlib.contextmanager
def traced():
    """Yield a function that returns the bytes held now, and the most that were."""
    tracemalloc.start()
    try:
        yield lambda: (gc.collect(), tracemalloc.get_traced_memory())[1]
    finally:
        tracemalloc.stop()


def some_event(rng, count):
    text = (Text("é\n" * rng.choice([1, 20, 150, 1500])),)
    return rng.choice(
        [
            *[UserMessage(text), AssistantMessage(text), ToolResult(f"c{count}", "read", False, text)] * 2,
            PluginEvent(rng.choice("ab"), {"n": count}),
            Compaction(rng.randint(1, count), rng.choice([None, f"Summary {count}"])),
            Rewound(rng.randint(0, count + 2)),
        ]
    )


def check_same(session, plain, rng):
    events, size = session.events, len(plain)
    assert events == plain and list(reversed(events)) == plain[::-1]
    assert session.history.messages == History(plain).messages
    for _ in range(5):
        at, after = rng.randrange(-size, size), rng.randint(0, size + 1)
        part = slice(*(rng.randint(-size - 2, size + 2) for _ in "ab"), rng.choice([None, None, 3, -1]))
        assert (events[at], events[part]) == (plain[at], plain[part])
        said = [each for each in plain[after:] if type(each) in (UserMessage, Rewound)]
        assert list(events.select(UserMessage, Rewound, after=after)) == said
        named = [each for each in plain[after:] if type(each) is PluginEvent and each.name == "a"]
        assert list(events.named("a", after=after, reverse=True)) == named[::-1]
    for past in (size, -size - 1):
        with pytest.raises(IndexError):
            events[past]


async def check_reads_as_a_list(store, seed):
    """Append, flush and reopen at random, beside a plain list of the same events."""
    rng = random.Random(seed)
    async with open_sessions(store) as sessions:
        session = await sessions.create(Path("/a"), id=f"s{seed}")
        plain = list(session.events)
        for _ in range(150):
            event = session.append(some_event(rng, len(plain)), "user")
            plain += [*session.events[len(plain) : -1], event]  # A `session/format` may have come first.
            if (luck := rng.random()) < 0.3:
                await session.flush()
            if luck < 0.04:
                await session.aclose()
                session = await sessions.open(session.id)
            if type(event) is Rewound or rng.random() < 0.05:
                check_same(session, plain, rng)
        await session.aclose()
        assert await sessions.read(session.id) == plain
        await sessions.delete(session.id)
        check_same(session, plain, rng)


@pytest.mark.parametrize("kind", ["jsonl", "sqlite", "memory"])
async def test_events_and_history_are_those_of_a_plain_list(kind, tmp_path, small_chunks):
    async with opened(kind, tmp_path) as store:
        for seed in range(4):
            await check_reads_as_a_list(store, seed)


async def test_nothing_is_lost_while_the_temporary_file_cannot_be_written(
    small_chunks, monkeypatch, tmp_path
):
    write, rng = os.pwrite, random.Random(0)

    def unreliable(fd, data, offset):
        if not os.fstat(fd).st_nlink and rng.random() < 0.4:
            raise OSError(28, "No space left on device")
        return write(fd, data[:1500], offset)

    monkeypatch.setattr(os, "pwrite", unreliable)
    await check_reads_as_a_list(JsonlStore(tmp_path), 0)


async def test_the_memory_store_leaves_the_disk_alone(small_chunks, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **options: pytest.fail("It made a file."))
    await check_reads_as_a_list(MemoryStore(), 0)


async def grow(sessions, megabytes):
    session = await sessions.create(Path("/a"), id="long")
    for _ in range(megabytes * 10):
        for number in range(10):
            session.append(UserMessage((Text(str(number) * 10_000),)), "user")
        session.append(Compaction(len(session.events), "Digits."), "compaction")
        await session.flush()
    return session


@pytest.mark.parametrize("kind", ["jsonl", "sqlite"])
async def test_what_is_compacted_is_not_held_as_a_session_grows_or_is_resumed(kind, tmp_path):
    async with opened(kind, tmp_path) as store, open_sessions(store) as sessions:
        with traced() as memory:
            await (await grow(sessions, 30)).aclose()
            session = await sessions.open("long")
            held, most = memory()
        assert held < 2 * MB and most < 6 * MB
        session.append(Rewound(5), "user")
        assert [text_of(each.content) for each in session.history.messages] == [n * 10_000 for n in "012"]


async def test_a_long_log_that_an_editor_saved_opens_and_its_damage_is_found_by_line(tmp_path):
    async with open_sessions(store := JsonlStore(tmp_path)) as sessions:
        await (await grow(sessions, 2)).aclose()
        events, lines = await sessions.read("long"), list(await store.read("long"))
        store.path("long").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
        session = await sessions.open("long")
        added = session.append(PluginEvent("a"), "test")
        await session.aclose()
        assert session.events == await sessions.read("long") == [*events, added]
        store.path("long").write_bytes(b"\n\n".join([*lines[:200], b"oops", *lines[200:]]))
        with pytest.raises(Damaged, match="at line 401"):
            await sessions.open("long")


async def test_a_cut_result_is_not_held_and_can_still_be_read(tmp_path):
    @tool
    async def count(n: int) -> str:
        """Count."""
        return f"{n:010}" * 110_000

    calls = [call("count", n=n) for n in range(20)]
    model = ScriptedModel(
        ["Hi.", *calls, "Done.", call("read_result", id="result-4", offset=499_990), "Read."]
    )
    limits = {"id": "result-limits", "config": {"max_chars": 1000}}
    options = {"plugins": [model], "model": model.name, "home": tmp_path, "overrides": [limits]}
    async with open_harness(profile="minimal", **options) as harness:
        harness.tools.register(count)
        agent = await harness.agent()
        await agent.run("Hi")
        with traced() as memory:
            await agent.run("Count.")
            held, most = memory()
        assert held < MB and most < 12 * MB
        await agent.run("Read.")
        page = text_of(next(agent.session.events.select(ToolResult, reverse=True)).content)
        assert page.startswith("0000000003" * 70 + "\n[599310 more characters.")
