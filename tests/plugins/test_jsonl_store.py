import codecs
import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import trio

from snaffle import tool
from snaffle.plugins import jsonl_store
from snaffle.plugins.jsonl_store import JsonlStore
from snaffle.services.log import PluginEvent, ToolResult, TurnEnd
from snaffle.services.store import Damaged, NewerFormat, NoSession, StoreError
from snaffle.testing import StoreContract, call
from snaffle.testing.stores import open_sessions
from tests.agent_rig import assert_sound, of, scripted, texts

SAMPLE = (Path(__file__).parents[1] / "services/format-1.jsonl").read_bytes()
EVENTS = SAMPLE.count(b"\n")


@pytest.fixture
def store(tmp_path):
    return JsonlStore(tmp_path / "home/sessions")


def plant(store, data, session="sample"):
    store.folder.mkdir(parents=True, exist_ok=True)
    store.path(session).write_bytes(data)
    return store.path(session)


@contextmanager
def files_limited_to(size):
    """The system then writes what fits and fails the rest, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def python(source, *arguments, **options):
    opening = """
        import os, resource, sys, time, trio
        from pathlib import Path
        from snaffle.plugins.jsonl_store import JsonlStore
        store = JsonlStore(Path(sys.argv[1]))
    """
    source = textwrap.dedent(opening) + textwrap.dedent(source)
    return subprocess.Popen([sys.executable, "-c", source, *arguments], **options)


class TestContract(StoreContract):
    @pytest.fixture
    def replica(self, store):
        return JsonlStore(store.folder)


@pytest.mark.parametrize(
    "id", ["../outside", "/abs", "a/b", "..", ".hidden", "", "a\0", "a\n", "-x", "x" * 129, "北"]
)
async def test_an_id_never_becomes_a_path(store, id):
    plant(store, SAMPLE)
    (outside := store.folder.parent / "outside.jsonl").write_bytes(SAMPLE)
    for attempt in (store.create, store.open, store.read, store.delete):
        with pytest.raises(NoSession, match="cannot be a session's id"):
            await attempt(id)
    assert outside.read_bytes() == SAMPLE
    assert os.listdir(store.folder) == ["sample.jsonl"]


async def test_everything_is_for_the_owner_alone(store):
    async with open_sessions(store) as sessions:
        session = await sessions.create(Path("/"))
        session.append(PluginEvent("pad", "x" * 9000), "test")
        await sessions.rename(session.id, "Secret plans")
    modes = {
        path.suffix: stat.S_IMODE(path.stat().st_mode) for path in [store.folder, *store.folder.iterdir()]
    }
    assert modes == {"": 0o700, ".jsonl": 0o600, ".title": 0o600}


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + SAMPLE,
        SAMPLE.rstrip(),
        SAMPLE.replace(b"\n", b"\n\n"),
        SAMPLE + b"  ",
        SAMPLE + b'{"type":"user/mess' + b"x" * 5000,
        SAMPLE + b"\0" * 4096,
    ],
    ids=["crlf", "bom", "no final newline", "blank lines", "spaces", "torn", "zeros"],
)
async def test_a_log_opens_as_editors_and_crashes_leave_it(store, data):
    path = plant(store, data)
    async with open_sessions(store) as sessions:
        before = await sessions.read("sample")
        [info] = await sessions.list()
        assert (len(before), info.problem, path.read_bytes()) == (EVENTS, None, data)
        await sessions.rename("sample", "New")
        *after, renamed = await sessions.read("sample")
    assert (after, renamed.title) == (before, "New")
    assert path.read_bytes().endswith(b"}\n")


@pytest.mark.parametrize(
    "bad", [b"garbage", b'{"type":"turn/end","seq":7}', b"\xff\xfe", b"\0" * 50, b"[" * 100_000, b"[]", None]
)
async def test_damage_is_reported_by_line_never_overwritten_and_can_be_forked(store, bad):
    lines = SAMPLE.splitlines()
    lines[6:7] = [] if bad is None else [bad]
    path = plant(store, data := b"\n".join(lines) + b'\n{"type":"torn')
    async with open_sessions(store) as sessions:
        for attempt in (sessions.open, sessions.read, sessions.open):
            with pytest.raises(Damaged, match=r"sample is damaged at line 7: .*snaffle sessions fork sample"):
                await attempt("sample")
        fork = await sessions.fork("sample")
        assert_sound(events := await sessions.read(fork))
        assert [e.time for e in events[:6]] == [e.time for e in (await sessions.load("sample")).events]
        assert {info.id for info in await sessions.list()} == {"sample", fork}
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("data", "line"), [(SAMPLE.replace(b"\n", b"\r"), 1), (SAMPLE[:-1] + b"?", EVENTS)], ids=["all", "last"]
)
async def test_a_damaged_line_end_is_not_taken_for_a_torn_write(store, data, line):
    path = plant(store, data)
    async with open_sessions(store) as sessions:
        with pytest.raises(Damaged, match=f"line {line}:"):
            await sessions.open("sample")
        with pytest.raises(StoreError, match="already"):
            await sessions.create(Path("/"), id="sample")
    assert path.read_bytes() == data


async def test_a_log_copied_without_its_title_is_listed_by_its_first_message(store):
    plant(
        store, SAMPLE.partition(b'{"type":"plugin')[0].replace(b"Greet Ada and Eve.", b"Long" + b" " * 5000)
    )
    assert [info.title for info in await store.list()] == ["Long"]


async def test_a_file_that_is_no_log_is_left_alone(store):
    path = plant(store, b"my notes")
    (store.folder / "folder.jsonl").mkdir()
    async with open_sessions(store) as sessions:
        with pytest.raises(Damaged, match="line 1"):
            await sessions.open("sample")
        with pytest.raises(StoreError, match="already"):
            await sessions.create(Path("/"), id="sample")
        assert [bool(info.problem) for info in await sessions.list()] == [True, True]
    assert path.read_bytes() == b"my notes"


async def test_a_newer_format_is_refused_by_name(store):
    plant(store, b'{"type":"session/start","format":3,"workspace":["changed"]}\n')
    async with open_sessions(store) as sessions:
        for attempt in (sessions.open, sessions.read, sessions.fork):
            with pytest.raises(NewerFormat, match=r"log format 3, .* up to format 2"):
                await attempt("sample")


async def test_a_full_disk_stops_the_turn_before_the_next_tool_and_the_session_recovers(home):
    ran = []

    @tool
    async def act() -> str:
        """Act."""
        ran.append(1)
        return "x" * 5000

    async with scripted([[call("act"), call("act"), call("act")], "Done."], act) as (harness, _):
        agent = await harness.agent()
        agent.session.append(PluginEvent("pad", "x" * 2**22), "test")  # The limit binds pytest's files too.
        await agent.session.flush()
        path = home / f"sessions/{agent.id}.jsonl"
        seen = []
        with (
            files_limited_to(path.stat().st_size + 4000),
            pytest.raises(StoreError, match=f"Cannot write {path}"),
        ):
            await agent.run("Go.", on_event=seen.append)
        assert len(ran) == 1
        assert not of(ToolResult, seen), "what was not stored must not be published"
        assert not path.read_bytes().endswith(b"\n")
        assert (await agent.run("There is room now.")).text == "Done."
        events = await harness.sessions.read(agent.id)
    assert events == agent.session.events
    assert_sound(events)
    assert [text[:20] for text in texts(of(ToolResult, events))] == ["x" * 20, *["The turn ended befor"] * 2]
    assert [end.reason for end in of(TurnEnd, events)] == ["error", "completed"]


async def test_a_fork_that_does_not_fit_leaves_nothing(store):
    async with open_sessions(store) as sessions:
        session = await sessions.create(Path("/"))
        session.append(PluginEvent("pad", "x" * 2**23), "test")
        await session.aclose()
        with files_limited_to(2**22), pytest.raises(StoreError):
            await sessions.fork(session.id)
    assert os.listdir(store.folder) == [f"{session.id}.jsonl"]


async def test_a_failed_sync_is_not_papered_over_by_the_next(store, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    writer = await store.create("a")
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="Input/output error"):
        patch.setattr(jsonl_store, "_sync_data", fail)
        await writer.append([b"{}"], sync=True)
    with pytest.raises(StoreError, match="Open the session again"):
        await writer.append([b"{}"], sync=True)
    await writer.aclose()


async def test_lines_are_stored_once_although_the_syncs_thread_could_not_start(store, monkeypatch):
    def refuse(fn, deliver):
        raise RuntimeError("can't start new thread")

    writer = await store.create("a")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(trio.lowlevel, "start_thread_soon", refuse)
        await writer.append([b"[1]"], sync=True)
    await writer.append([b"[1]", b"[2]"], sync=True)
    await writer.aclose()
    assert await store.read("a") == [b"[1]", b"[2]"]


async def test_a_sync_is_skipped_only_if_nothing_was_written_since_the_last(store, monkeypatch):
    sizes = []
    monkeypatch.setattr(jsonl_store, "_sync_data", lambda fd: sizes.append(os.fstat(fd).st_size))
    writer = await store.create("a")
    for lines, sync in [([b"{}"], True), ([], True), ([b"{}"], False), ([], True), ([], True)]:
        await writer.append(lines, sync=sync)
    await writer.aclose()
    assert sizes == [3, 6]


async def test_law_20_the_call_and_the_new_folders_are_synced_before_the_tool_runs(home, monkeypatch):
    synced, threads = [], set()

    def spy(fd):
        synced.append((os.fstat(fd).st_ino, os.fstat(fd).st_size))
        threads.add(threading.current_thread())

    @tool
    async def act() -> str:
        """Act."""
        [log] = home.glob("sessions/*.jsonl")
        assert b'"tool/call"' in log.read_bytes().splitlines()[-1]
        assert (log.stat().st_ino, log.stat().st_size) in synced
        assert {home.stat().st_ino, log.parent.stat().st_ino} <= {inode for inode, _ in synced}
        synced.clear()
        return "ok"

    monkeypatch.setattr(os, "fsync", spy)
    monkeypatch.setattr(jsonl_store, "_sync_data", spy)
    async with scripted([call("act"), "Done."], act) as (harness, model):
        await (await harness.agent()).run("Go.")
    assert texts(model.requests[1].messages)[-1] == "ok"
    assert len(synced) == 1, "the turn's end, and no more"
    assert threading.current_thread() not in threads


async def test_a_forked_child_does_not_keep_a_dead_writers_lock(store):
    plant(store, SAMPLE)
    source = """
        trio.run(store.open, "sample")
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with python(source, store.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        with pytest.raises(StoreError, match="open elsewhere"):
            await store.open("sample")
        parent.send_signal(signal.SIGKILL)
        parent.wait()
        await (await store.open("sample"))[0].aclose()


def test_2000_sessions_are_open_at_once_under_the_usual_limit(store):
    source = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))
        async def main():
            for writer in [await store.create(f"s{n}") for n in range(2000)]:
                await writer.aclose()
            assert len(os.listdir("/dev/fd")) < 20
        trio.run(main)
    """
    assert python(source, store.folder).wait() == 0
