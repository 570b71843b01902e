"""Real PostgreSQL and Temporal servers, on loopback and in temporary folders."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PASSWORD = "s3cret-Horse-battery"


def free_port():
    """Neither server can be given port 0."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Postgres:
    def __init__(self, programs, folder, fsync):
        self.port = free_port()
        self._programs = programs
        self._folder = folder
        self._fsync = fsync
        self._names = itertools.count()
        self._user = {"user": "postgres"} if os.getuid() == 0 else {}  # It refuses to run as root.
        if self._user:
            shutil.chown(folder, "postgres")
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        self._run("initdb", "--no-sync", "-U", "snaffle", "-A", "scram-sha-256", "--pwfile", "password")

    def start(self):
        options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync={self._fsync}"
        )
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def crash(self):
        """Stop with no checkpoint, so that the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "--wait", "-m", "immediate")

    @contextlib.contextmanager
    def down(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    def new_database(self):
        sql(self.url("postgres"), f"CREATE DATABASE {(name := f'test{next(self._names)}')}")
        return self.url(name)

    def url(self, database):
        return f"postgresql://snaffle:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._user)
        assert done.returncode == 0, done.stdout + done.stderr


def sql(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextlib.contextmanager
def open_postgres(fsync=False):
    """Tests crash the server and not the machine. With `fsync`, each recovery would sync all its files."""
    pytest.importorskip("psycopg", reason="needs the postgres extra")
    if not (
        found := shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default="")
    ):
        pytest.skip("needs PostgreSQL's server programs")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(found).resolve().parent, Path(folder), fsync)
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextlib.contextmanager
def open_temporal():
    """Yields the development server's address."""
    pytest.importorskip("temporalio", reason="needs the temporal extra")
    if not shutil.which("temporal"):
        pytest.skip("needs the temporal command on the PATH")
    port = free_port()
    address = f"127.0.0.1:{port}"
    start = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    ask = ["temporal", "workflow", "list", "--address", address]
    with subprocess.Popen(start, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            until(
                lambda: server.poll() is not None or not subprocess.run(ask, capture_output=True).returncode
            )
            assert server.poll() is None, "the Temporal server did not start"
            yield address
        finally:
            server.kill()


def store_row(url, **config):
    return {"id": "session-store", "name": "snaffle.plugins.postgres_store", "config": {"url": url, **config}}
