"""Release 0.1.0 wrote `released_home`, through its web UI, its chat and a run that `kill -9` cut short.

Every version opens it whole. Its files and the schema below never change.
"""

import json
import shutil
from pathlib import Path

import pytest
from prompt_toolkit.history import FileHistory

from snaffle.support.chat_history import ChatHistory
from tests.cluster.servers import open_postgres, sql, store_row
from tests.model_server import ModelServer, call

RELEASED = Path(__file__).with_name("released_home")
SESSION = "bbaa9d9473795293"
LOG = (RELEASED / f"sessions/{SESSION}.jsonl").read_bytes()
SCHEMA_1 = """
    CREATE TABLE snaffle_schema (version integer PRIMARY KEY);
    INSERT INTO snaffle_schema VALUES (1);
    CREATE TABLE snaffle_sessions (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        id text NOT NULL UNIQUE,
        title bytea NOT NULL DEFAULT '',
        updated timestamptz NOT NULL DEFAULT now(),
        lines bigint NOT NULL DEFAULT 0,
        holder bigint,
        fence uuid
    ) WITH (fillfactor = 70);
    CREATE TABLE snaffle_events (
        session bigint REFERENCES snaffle_sessions ON DELETE CASCADE,
        seq bigint,
        line bytea NOT NULL,
        PRIMARY KEY (session, seq)
    )
"""


@pytest.fixture
def server(home, tmp_path):
    """The provider that the home patch names. The log is moved to a workspace that exists."""
    shutil.copytree(RELEASED, home, dirs_exist_ok=True)
    (home / "credentials.json").chmod(0o600)
    (home / f"sessions/{SESSION}.jsonl").write_bytes(LOG.replace(b"/project", bytes(tmp_path), 1))
    with ModelServer([call("bash", command="rm notes.txt"), "Done."]) as server:
        patch = home / "patch.yml"
        patch.write_bytes(patch.read_bytes().replace(b"http://127.0.0.1:34257/v1", server.url.encode()))
        yield server


def assert_resumes(snaffle, server, *options):
    assert "Wait." in snaffle("sessions", "list", *options).stdout
    done = snaffle("run", "--session", SESSION, "Go on.", *options)
    assert done.stdout == "Done.\n", done.stderr
    request = server.requests[-1]
    assert request.headers["authorization"] == "Bearer sk-made-up-0123456789"
    assert request.system.startswith("Be brief.\n简短。") and "todo_write" not in request.tools
    assert request.user_texts == ["Wait.", "Go on."]
    cut, denied = request.tool_results
    assert "outcome is unknown" in cut and "rm *" in denied


def test_the_patch_the_key_and_the_cut_session(snaffle, server, home):
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    assert_resumes(snaffle, server)
    assert [path for path, content in before.items() if not path.read_bytes().startswith(content)] == []


@pytest.mark.cluster
def test_the_cut_session_in_postgres(snaffle, server, home, tmp_path):
    lines = (log := home / f"sessions/{SESSION}.jsonl").read_bytes().splitlines()
    log.unlink()
    rows = ", ".join(f"(1, {seq}, '\\x{line.hex()}')" for seq, line in enumerate(lines, 1))
    session = f"('{SESSION}', 'Wait.', {len(lines)}, 1, gen_random_uuid())"
    with open_postgres() as postgres:
        sql(url := postgres.new_database(), SCHEMA_1)
        sql(url, f"INSERT INTO snaffle_sessions (id, title, lines, holder, fence) VALUES {session}")
        sql(url, f"INSERT INTO snaffle_events VALUES {rows}")
        (tmp_path / "postgres.yml").write_text(json.dumps([store_row(url)]))
        assert_resumes(snaffle, server, "--patch", "postgres.yml")


def test_the_chat_history(home):
    shutil.copy(RELEASED / "chat-history", home)
    (history := ChatHistory(home)).add("new", "second")
    history.add("deleted", "third")
    history.forget(["deleted"], [])
    assert list(FileHistory(home / "chat-history").load_history_strings()) == ["second", "北京 first"]
