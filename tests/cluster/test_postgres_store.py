import contextlib
import json
from collections import Counter

import pytest
import trio

pytest.importorskip("psycopg", reason="needs the postgres extra")

from snaffle import open_harness, tool
from snaffle.cluster.turn import Turn
from snaffle.plugins.postgres_store import schema
from snaffle.plugins.postgres_store.database import Database
from snaffle.plugins.postgres_store.store import open_store
from snaffle.services.agents import TurnEnded
from snaffle.services.store import NewerFormat, SessionBusy, StoreError
from snaffle.testing import ScriptedModel, call
from snaffle.testing.stores import StoreContract
from tests.cluster.servers import PASSWORD, free_port, sql, store_row
from tests.model_server import ModelServer
from tests.plugins.core.test_long_sessions import check_reads_as_a_list
from tests.plugins.test_busy_threads import assert_a_bystander_goes_on

pytestmark = pytest.mark.cluster


def connect(url, patience=120):
    return open_store(Database(url, 4, patience), 30)


async def eventually(attempt, failure=SessionBusy):
    with trio.fail_after(60):
        while True:
            with contextlib.suppress(failure):
                return await attempt()
            await trio.sleep(0.05)


@contextlib.asynccontextmanager
async def replica_with(url, script, function, **config):
    model = ScriptedModel(script)
    options = {"profile": "minimal", "model": model.name, "overrides": [store_row(url, **config)]}
    async with open_harness(plugins=[model], **options) as harness:
        harness.tools.register(tool(name="act", description="Act.")(function))
        yield harness


class TestContract(StoreContract):
    @pytest.fixture
    async def store(self, url):
        async with connect(url) as store:
            yield store

    @pytest.fixture
    async def replica(self, url):
        async with connect(url) as store:
            yield store


async def test_a_log_that_is_opened_in_pages_reads_as_a_list(url, monkeypatch):
    monkeypatch.setattr("snaffle.plugins.postgres_store.store._PAGE_SIZE", 5000)
    monkeypatch.setattr("snaffle.support.spool.CHUNK", 2000)
    async with connect(url) as store:
        await check_reads_as_a_list(store, 0)


async def test_replicas_that_start_together_make_the_schema_once(url):
    async def start():
        async with connect(url) as store:
            assert await store.list() == []

    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(start)
    assert sql(url, "TABLE snaffle_schema") == [(1,)]


async def test_an_older_schema_is_migrated_and_a_newer_one_is_refused(url, monkeypatch):
    async with connect(url) as store:
        await (await store.create("a")).append([b"one"], sync=True)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, "ALTER TABLE snaffle_events ADD more text"))
        async with connect(url) as store:
            assert await store.read("a") == [b"one"]
    assert sql(url, "SELECT more FROM snaffle_events") == [(None,)]
    with pytest.raises(NewerFormat, match="schema version 2"):
        async with connect(url):
            pass


async def test_lines_whose_answer_was_lost_are_stored_once(url):
    async with connect(url) as store:
        writer = await store.create("a")
        await writer.append([b"one", b"two"], sync=True, title="a\0b")
        writer.count = 0  # As it is when the connection breaks after the commit.
        await writer.append([b"one", b"two", b"three"], sync=True)
        assert await store.read("a") == [b"one", b"two", b"three"]
        assert [info.title for info in await store.list()] == ["a\0b"]


async def test_a_closed_store_opens_no_connection(url):
    async with connect(url) as store:
        await store.list()
    with pytest.raises(StoreError, match="unloaded"):
        await store.create("a")


async def test_a_database_that_lost_lines_gets_no_gap(url):
    async with connect(url) as store:
        writer = await store.create("a")
        await writer.append([b"one", b"two"], sync=True)
        sql(url, "DELETE FROM snaffle_events WHERE seq = 2; UPDATE snaffle_sessions SET lines = 1")
        with pytest.raises(SessionBusy, match="Open it again"):
            await writer.append([b"three"], sync=True)


async def test_a_writer_that_lost_its_lock_starts_no_tool(url, snaffle, tmp_path):
    """The replica freezes, as a paused machine does, while another process takes its session over."""
    ran = []
    (tmp_path / "pg.yml").write_text(json.dumps([store_row(url)]))

    async def act() -> None:
        ran.append(True)

    def freeze(request):
        with ModelServer(["From the second."]) as server:
            run = ["run", "--profile", "minimal", "--patch", "pg.yml", "--session", "a", "Go on."]
            assert any(snaffle(*run, server=server).returncode == 0 for _ in range(30))
        return call("act")

    async with replica_with(url, [freeze], act, lease=1) as harness:
        agent = await harness.agent(session="a", create=True)
        with pytest.raises(SessionBusy, match="lost its lock on session a"):
            await agent.run("Act.")
        events = await harness.sessions.read("a")
    assert not ran
    assert [event.reason for event in events if event.type == "turn/end"] == ["interrupted", "completed"]
    assert "tool/call" not in [event.type for event in events]


async def test_an_idle_writer_keeps_its_lock_past_the_lease(url):
    async with open_store(Database(url, 1, 60), 3) as store, connect(url) as rival:
        await (await store.create("a")).append([b"one"], sync=True)
        await trio.sleep(4)
        with pytest.raises(SessionBusy):
            await rival.open("a")


async def test_a_crash_in_mid_turn_loses_nothing(postgres, url):
    """The server is set to commit lazily, and is still down when the tool's result is to be stored."""
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    ran, seen, followed = [], [], []

    async def restart():
        await trio.sleep(0.5)
        await trio.to_thread.run_sync(postgres.start)

    async def act() -> None:
        ran.append(postgres.crash())
        nursery.start_soon(restart)

    async def collect(lines):
        followed.extend(lines)

    async with replica_with(url, [call("act"), "Done."], act) as harness, connect(url) as other:
        agent = await harness.agent()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other.follow, agent.id, 0, collect)
            assert (await agent.run("Act.", on_event=seen.append)).text == "Done."
            stored = await other.read(agent.id)
            with trio.fail_after(60):
                while followed != stored:
                    await trio.sleep(0.05)
            nursery.cancel_scope.cancel()
        assert len(ran) == 1
        assert (await harness.sessions.read(agent.id))[1:] == [e for e in seen if hasattr(e, "seq")]
        with trio.fail_after(60):
            while len(sql(url, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")) < 2:
                await trio.sleep(0.05)
        with pytest.raises(SessionBusy):
            await other.open(agent.id)


async def test_a_crash_as_a_turn_ends_neither_fails_it_nor_keeps_its_session(postgres, url):
    notices, model = [], ScriptedModel(["Done."])
    options = {"profile": "minimal", "model": model.name, "overrides": [store_row(url)]}
    async with open_harness(plugins=[model], on_notice=notices.append, **options) as harness:
        turn = Turn("a", "first", "Go.")
        crashing = harness.kernel.on(TurnEnded, lambda _: postgres.crash())
        try:
            reply = await turn.take(harness)
        finally:
            postgres.start()
        crashing.undo()
        assert (reply.reason, reply.text, notices) == ("completed", "Done.", [])
        assert await turn.take(harness) == reply


async def test_closing_does_not_wait_for_a_server_that_is_silent(url):
    import psycopg

    async with connect(url) as store, connect(url) as other:
        writer = await store.create("a")
        await writer.append([b"one"], sync=True)
        with psycopg.connect(url) as blocker:
            blocker.execute("SELECT FROM snaffle_sessions FOR UPDATE")
            await writer.aclose()
        _, lines = await eventually(lambda: other.open("a"))
        assert lines == [b"one"]


async def test_a_long_outage_fails_and_leaves_no_lock_behind(postgres, url):
    async with connect(url, patience=0.3) as store, connect(url) as other:
        writer = await store.create("a")
        await writer.append([b"one"], sync=False)
        with postgres.down():
            with pytest.raises(StoreError, match="PostgreSQL: connection") as caught:
                await writer.append([b"two"], sync=True)
            await writer.aclose()
        assert PASSWORD not in str(caught.value)
        writer, lines = await eventually(lambda: store.open("a"))
        assert lines == await other.read("a") == [b"one"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("postgresql://snaffle:{secret}@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://snaffle:{secret}@127.0.0.1:{closed}/postgres", "Connection refused"),
        ("host=127.0.0.1 port={port} user=snaffle password={right} dbname=none", '"none" does not exist'),
        ("postgresql://snaffle:a@{secret}@127.0.0.1:{port}/postgres", "write @ as %40"),
        ("postgresql://snaffle:a/{secret}@127.0.0.1:{port}/postgres", "/ as %2F"),
        ("postgresql://snaffle:%zz{secret}@127.0.0.1:{port}/postgres", "% as %25"),
        ("postgresql+psycopg://snaffle:{secret}@127.0.0.1:{port}/postgres", "not of the form"),
        ("", "not of the form"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(postgres, snaffle, tmp_path, template, cause):
    url = template.format(secret="Wr0ng-horse", right=PASSWORD, port=postgres.port, closed=free_port())
    (tmp_path / "pg.yml").write_text(json.dumps([store_row(url)]))
    done = snaffle("sessions", "list", "--profile", "minimal", "--patch", "pg.yml")
    assert done.returncode == 2
    assert cause in done.stderr
    shown = done.stderr + snaffle("config", "--profile", "minimal", "--patch", "pg.yml").stdout
    assert "Wr0ng-horse" not in shown
    assert PASSWORD not in shown


def test_sessions_are_copied_there_and_back(url, snaffle, tmp_path, home):
    files = {"id": "session-store", "name": "snaffle.plugins.jsonl_store", "config": {"folder": "back"}}
    (tmp_path / "pg.yml").write_text(json.dumps([store_row(url)]))
    (tmp_path / "files.yml").write_text(json.dumps([files]))
    with ModelServer(lambda request: "Done.") as server:
        for prompt in ("北京", "Two"):
            snaffle("run", "--profile", "minimal", prompt, server=server)
        (home / "sessions/broken.jsonl").write_text("not a log\n")
        for _ in range(2):
            done = snaffle("sessions", "copy", "--all", "--to", "pg.yml")
            assert done.returncode == 1
            assert "session broken is damaged" in done.stderr
            assert "Copied 2 of 3" in done.stderr
        assert snaffle("sessions", "copy", "--all", "--patch", "pg.yml", "--to", "files.yml").returncode == 0
        (home / "sessions/broken.jsonl").unlink()
        before, after = (
            Counter((path.name, path.read_bytes()) for path in folder.glob("*.jsonl"))
            for folder in (home / "sessions", tmp_path / "back")
        )
        assert before == after
        assert snaffle("run", "--patch", "pg.yml", "--continue", "More", server=server).returncode == 0
    assert server.requests[-1].user_texts == ["Two", "More"]


def test_a_copy_to_the_same_store_is_refused(snaffle, tmp_path):
    (tmp_path / "other.yml").write_text("- {id: retry, disabled: true}")
    done = snaffle("sessions", "copy", "--all", "--to", "other.yml")
    assert done.returncode == 2
    assert "does not change the row session-store" in done.stderr


async def test_forty_blocked_threads_stall_no_other_session(url):
    await assert_a_bystander_goes_on("threads", store_row(url))
