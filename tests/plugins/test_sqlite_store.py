import os
import random
import re
import sqlite3
import stat
import subprocess
import sys
import textwrap
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from snaffle import ConfigError, open_harness
from snaffle.plugins.memory_store import MemoryStore
from snaffle.plugins.sqlite_store import index, indexer
from snaffle.plugins.sqlite_store import store as module
from snaffle.plugins.sqlite_store.store import open_store
from snaffle.services.content import Text
from snaffle.services.log import UserMessage
from snaffle.services.store import NewerFormat, SessionBusy, StoreError
from snaffle.testing import ScriptedModel
from snaffle.testing.stores import StoreContract, open_sessions
from tests.plugins.test_jsonl_store import files_limited_to


@pytest.fixture
def file(tmp_path):
    return tmp_path / "odd ?#% folder/sessions.db"


@pytest.fixture
async def store(file):
    async with open_store(file) as store:
        yield store


class TestContract(StoreContract):
    @pytest.fixture
    async def replica(self, store, file):
        async with open_store(file) as replica:
            yield replica


def python(source, *arguments, **options):
    opening = """
        import sys, trio
        from pathlib import Path
        from snaffle.plugins.sqlite_store.store import open_store
        async def main():
            async with open_store(Path(sys.argv[1])) as store:
    """
    source = textwrap.dedent(opening) + textwrap.indent(textwrap.dedent(source), " " * 8) + "\ntrio.run(main)"
    return subprocess.Popen([sys.executable, "-c", source, *arguments], **options)


def on_disk(file):
    """Another process reads the files, since closing one here would drop SQLite's locks on it."""
    return subprocess.check_output(["cat", *(path for path in file.parent.iterdir() if path.is_file())])


async def say(sessions, id, *texts):
    session = await sessions.create(Path("/"), id=id)
    for text in texts:
        session.append(UserMessage((Text(text),)), "user")
    await session.aclose()


async def test_one_line_of_config_keeps_sessions_in_owner_only_files_in_the_home(home):
    model = ScriptedModel(["One.", "Two."])
    swap = [{"id": "session-store", "name": "snaffle.plugins.sqlite_store"}]
    for prompt in ("First", "Second"):
        async with open_harness(
            profile="minimal", plugins=[model], model=model.name, overrides=swap
        ) as harness:
            await (await harness.agent(session="s", create=True)).run(prompt)
            modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in home.rglob("*")}
    assert len(model.requests[1].messages) == 3
    files = dict.fromkeys(["sessions.db", "sessions.db-wal", "sessions.db-shm", "s"], 0o600)
    assert modes == files | {"sessions.db-locks": 0o700}
    assert sorted(path.name for path in home.rglob("*")) == ["sessions.db", "sessions.db-locks"]


async def test_a_killed_writer_frees_its_session_and_loses_nothing(store, file):
    source = """
        writer = await store.create("a")
        await writer.append([b'{"type":"session/title","seq":1,"title":"Last words"}'], sync=False)
        print(flush=True)
        sys.stdin.read()
    """
    with python(source, file, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        for attempt in (store.open, store.create, store.delete):
            with pytest.raises(SessionBusy):
                await attempt("a")
        writer.kill()
    assert [hit.excerpt for hit in await store.search_text("last WORDS", None)] == ["Last words"]
    mine, lines = await store.open("a")
    await mine.aclose()
    assert len(lines) == 1


async def test_a_writer_whose_lock_file_was_removed_cannot_mix_its_lines_with_a_rivals(store, file):
    first = await store.create("a")
    await first.append([b"1"], sync=False)
    os.unlink(f"{file}-locks/a")
    second, _ = await store.open("a")
    await second.append([b"2"], sync=False)
    with pytest.raises(SessionBusy, match="lost its lock"):
        await first.append([b"other", b"3"], sync=False)
    for writer in (first, second):
        await writer.aclose()
    assert await store.read("a") == [b"1", b"2"]


async def test_processes_start_write_and_delete_together(file):
    source = """
        for number in range(10):
            writer = await store.create(id := f"{sys.argv[2]}{number}")
            for sync in (False, False, True):
                await writer.append([b"{}"], sync=sync)
            await writer.aclose()
            if number % 2:
                await store.delete(id)
    """
    assert [process.wait() for process in [python(source, file, name) for name in "abc"]] == [0] * 3
    async with open_store(file) as store:
        assert [len(await store.read(info.id)) for info in await store.list()] == [3] * 15


@pytest.fixture
def statements(monkeypatch):
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    return statements


async def test_appends_that_wait_together_share_a_commit_but_not_a_failure(file, statements):
    async def append(writer, line, sync):
        try:
            await writer.append([line], sync=sync)
        except SessionBusy:
            refused.append(writer)

    async with open_store(file) as store:
        refused, writers = [], [await store.create(f"s{number}") for number in range(20)]
        statements.clear()
        async with trio.open_nursery() as nursery:
            for writer in writers:
                nursery.start_soon(append, writer, b"1", writer is writers[7])
        assert statements.count("COMMIT") == statements.count("PRAGMA synchronous = FULL") == 1
        writers[3].count = 5  # As if a rival had changed its log.
        async with trio.open_nursery() as nursery:
            for writer in writers:
                nursery.start_soon(append, writer, b"2", True)
        assert refused == [writers[3]]
        for number, writer in enumerate(writers):
            assert await store.read(f"s{number}") == ([b"1"] if number == 3 else [b"1", b"2"])
            await writer.aclose()


async def test_a_commit_whose_thread_cannot_start_fails_only_the_append_that_led_it(file, monkeypatch):
    failed = []

    async def refuse_once(*args):
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    async def append(name):
        try:
            await writers[name].append([b"{}"], sync=True)
        except RuntimeError:
            failed.append(name)
        await writers[name].aclose()

    async with open_store(file) as store:
        writers = {name: await store.create(name) for name in "abc"}
        monkeypatch.setattr("snaffle.plugins.sqlite_store.database.in_thread", refuse_once)
        async with trio.open_nursery() as nursery:
            for name in writers:
                nursery.start_soon(append, name)
        assert len(failed) == 1
        assert {info.id for info in await store.list()} == writers.keys() - failed


async def test_a_sync_is_a_full_commit_even_with_no_new_line(file, statements):
    async with open_store(file) as store:
        writer = await store.create("a")
        await writer.append([b"{}"], sync=False)
        size = os.path.getsize(f"{file}-wal")
        statements.clear()
        await writer.append([], sync=True)
        assert (statements[0], statements[-1]) == ("PRAGMA synchronous = FULL", "COMMIT")
        assert os.path.getsize(f"{file}-wal") > size, "SQLite syncs only a commit that writes"
        await writer.aclose()


async def test_a_full_disk_fails_the_append_whole_and_the_next_stores_it_once(store, file):
    lines, writer = [b"1", b"2", b"3" * 2**23], await store.create("a")
    await writer.append(lines[:1], sync=True)
    with files_limited_to(2**22), pytest.raises(StoreError, match=re.escape(str(file))):
        await writer.append(lines[1:], sync=True)
    assert await store.read("a") == lines[:1]
    await writer.append(lines[1:], sync=True)
    await writer.aclose()
    assert await store.read("a") == lines


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (None, StoreError, "not a database"),
        ("CREATE TABLE mine (x)", StoreError, "another program's database"),
        (f"PRAGMA application_id = {int.from_bytes(b'Snfl')}; PRAGMA user_version = 99", NewerFormat, "99"),
    ],
)
async def test_a_file_that_is_not_ours_to_use_is_refused_and_left_alone(tmp_path, script, error, message):
    file = tmp_path / "other.db"
    if script:
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript(script)
    else:
        file.write_text("my notes\n" * 100)
    before = file.read_bytes()
    with pytest.raises(error, match=message):
        async with open_store(file):
            pass
    assert file.read_bytes() == before


async def test_a_folder_is_refused_as_the_file(tmp_path):
    with pytest.raises(StoreError, match="is not a file"):
        async with open_store(tmp_path):
            pass


async def test_search_finds_what_a_store_with_no_index_finds(store):
    rng = random.Random(1)
    texts = [
        "".join(rng.choices('abAB İıiIßẞσςΣ北京市\n\t\0"*%_😀', k=rng.randrange(1, 30))) for _ in range(140)
    ]
    async with open_sessions(store) as indexed, open_sessions(MemoryStore()) as plain:
        for sessions in (indexed, plain):
            for number in range(70):  # More than one block of the index.
                await say(sessions, f"s{number}", *texts[2 * number : 2 * number + 2])
            await sessions.delete("s3")
        for text in texts:
            start = rng.randrange(len(text))
            if (
                query := rng.choice([str, str.swapcase])(text[start : start + rng.choice([1, 2, 3, 5, 12])])
            ).strip():
                ours, theirs = [
                    [
                        (hit.info.id, hit.seq, hit.excerpt, hit.matches)
                        for hit in await each.search(query, limit=9)
                    ]
                    for each in (indexed, plain)
                ]
                assert ours == theirs, query


def test_the_index_folds_together_all_letters_that_a_search_takes_for_equal():
    cased = "".join(c for c in map(chr, range(0x20000)) if c.lower() != c or c.upper() != c)
    for letter in cased:
        assert {index.fold(same) for same in re.findall(letter, cased, re.IGNORECASE)} == {index.fold(letter)}


async def test_search_reads_only_the_logs_that_may_match(store, monkeypatch):
    read, find = [], module.find
    monkeypatch.setattr(module, "find", lambda lines, query: read.append(query) or find(lines, query))
    async with open_sessions(store) as sessions:
        for id, text in {"a": "我在北京工作", "b": "Hello there", "c": "The red fox and the old dog"}.items():
            await say(sessions, id, text)
    found = [
        len(await store.search_text(query, None)) for query in ("北京", "LO  TH", "nowhere", "the red dog")
    ]
    assert (found, read) == ([1, 1, 0, 0], ["北京", "LO  TH"])


def behind(file):
    with closing(sqlite3.connect(file)) as connection:
        return [id for (id,) in connection.execute("SELECT id FROM sessions WHERE indexed < lines")]


async def caught_up(file):
    with trio.fail_after(60):
        while behind(file):
            await trio.sleep(0.01)


@pytest.fixture
def slow_index(monkeypatch):
    """Every log counts as long, and indexing waits until the test sets `go`."""
    started, go, grams_of = threading.Event(), threading.Event(), index.grams_of

    def slowly(texts):
        if not isinstance(texts, list):  # A search's phrase comes in a list.
            started.set()
            go.wait()
        return grams_of(texts)

    monkeypatch.setattr(index, "grams_of", slowly)
    monkeypatch.setattr(indexer, "AT_ONCE", 1)
    monkeypatch.setattr(indexer, "BATCH", 1)
    yield SimpleNamespace(started=started, go=go)
    go.set()


async def test_closing_does_not_wait_for_a_long_log_to_be_indexed(file, slow_index, monkeypatch):
    monkeypatch.setattr(indexer, "WAIT", 0)
    async with open_store(file) as store, open_sessions(store) as sessions:
        await say(sessions, "long", "the first words", "and the last")
    assert behind(file) == ["long"]
    async with open_store(file) as store:
        assert len(await store.search_text("the last", None)) == 1
        slow_index.go.set()
        await caught_up(file)
        assert [len(await store.search_text(query, None)) for query in ("first w", "the last")] == [1, 1]


async def test_a_session_that_is_deleted_while_it_is_indexed_leaves_no_grams(file, slow_index, monkeypatch):
    monkeypatch.setattr(indexer, "BATCH", 2**20)
    monkeypatch.setattr(indexer, "WAIT", 60)
    async with open_store(file) as store, open_sessions(store) as sessions:
        await say(sessions, "gone", "private words")
        await trio.to_thread.run_sync(slow_index.started.wait)
        await store.delete("gone")
        slow_index.go.set()
    with closing(sqlite3.connect(file)) as connection:
        assert connection.execute("SELECT * FROM grams").fetchall() == []


async def test_memory_is_not_taken_for_the_name_of_a_file():
    row = {"id": "session-store", "name": "snaffle.plugins.sqlite_store", "config": {"file": ":memory:"}}
    with pytest.raises(ConfigError, match="memory_store"):
        async with open_harness(profile="minimal", overrides=[row]):
            pass


async def test_deleting_leaves_no_text_however_the_sessions_were_interleaved(store, file):
    rng, ids = random.Random(2), [f"s{number}" for number in range(40)]
    writers = {id: await store.create(id) for id in ids}
    for _ in range(1000):
        mark = f"<{(id := rng.choice(ids))}>"
        line = mark.encode() * rng.choice([2, 10, 30, 60, 100, 1000])
        await writers[id].append([line], sync=False, title=rng.choice([None, mark * rng.randrange(20)]))
    for writer in writers.values():
        await writer.aclose()
    full = len(on_disk(file))
    rng.shuffle(ids)
    while ids:
        await store.delete(ids.pop())
        assert set(re.findall(rb"<(s\d+)>", on_disk(file))) == {id.encode() for id in ids}
    assert len(on_disk(file)) < full / 10, "the space is given back"


async def test_deleting_empties_the_index(store, file):
    async with open_sessions(store) as sessions:
        await say(sessions, "kept", "shared words")
        with closing(sqlite3.connect(file)) as connection:
            before = connection.execute("SELECT * FROM grams").fetchall()
            await say(sessions, "gone", "shared words and private ones")
            await sessions.delete("gone")
            assert connection.execute("SELECT * FROM grams").fetchall() == before != []


async def test_a_delete_waits_for_a_reader_and_says_so_if_the_text_stays(store, file, monkeypatch):
    async with open_sessions(store) as sessions:
        for id in "ab":
            await say(sessions, id, f"private {id}")
    with closing(sqlite3.connect(file, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM texts").fetchall()
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="text is still on the disk"):
            patch.setattr(module, "ERASE_PATIENCE", 0)
            await store.delete("a")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.delete, "b")
            while await store.list():
                await trio.sleep(0.01)
            reader.execute("COMMIT")
        assert b"private" not in on_disk(file)
