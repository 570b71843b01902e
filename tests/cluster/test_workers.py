import asyncio
import contextlib
import json
import signal
import subprocess
import uuid
from collections import Counter

import pytest

from snaffle.cluster.turn import Turn
from snaffle.kernel import SnaffleError
from tests.cluster import rig
from tests.cluster.rig import results, traces, write_tasks
from tests.cluster.servers import free_port, sql, store_row, until
from tests.model_server import ModelServer, failure

pytestmark = pytest.mark.cluster


class Cluster:
    def __init__(self, stack, folder, address, url):
        self.model = stack.enter_context(ModelServer(rig.script))
        self.queue = uuid.uuid4().hex
        self._where = ["--temporal", address, "--queue", self.queue]
        self._options = rig.options(folder, self.model, store_row(url))
        self._start = lambda *arguments, **more: rig.start(stack, folder, *arguments, *self._where, **more)

    def worker(self, *more, **options):
        return self._start("worker", *self._options, *more, **options)

    def batch(self, *more, **options):
        return self._start("batch", "tasks.jsonl", *more, **options)


@pytest.fixture
def cluster(tmp_path, temporal, url):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path, temporal, url)


def events(url):
    """All but the notes that tell the model of a resumed turn."""
    logged = [json.loads(line) for (line,) in sql(url, "SELECT line FROM snaffle_events")]
    return [event for event in logged if (event["type"], event["source"]) != ("user/message", "agent")]


@pytest.mark.timeout(600)
def test_200_tasks_outlive_a_killed_worker_and_a_database_crash(cluster, postgres, url, tmp_path):
    """The first worker dies with four tools running, and the database while the second is at work."""
    names = [*(f"held {n}" for n in range(4)), *map(str, range(196))]
    write_tasks(tmp_path, *names[:4])
    doomed, first = cluster.worker("-j", 8), cluster.batch()
    until(lambda: traces(tmp_path).total() == 4)
    first.kill()
    first.wait()
    write_tasks(tmp_path, *names)
    survivor = cluster.worker("-j", 8)
    until(lambda: len(sql(url, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")) == 2)
    batch = cluster.batch("-j", 32)
    until(lambda: len(results(tmp_path)) >= 40)
    doomed.kill()
    until(lambda: len(results(tmp_path)) >= 80)
    with postgres.down():
        assert len(results(tmp_path)) < 200
    assert batch.wait() == 0
    assert survivor.poll() is None

    ended, log, effects = results(tmp_path), events(url), traces(tmp_path)
    assert [(result["prompt"], result["reason"]) for result in ended] == [(n, "completed") for n in names]
    assert set(effects.values()) == {1}
    assert all("outcome is unknown" in result["text"] for result in ended[:4])
    for result in ended:  # A call that was logged just before the kill may not have run, and says so.
        assert result["prompt"] in effects or "The process ended" in result["text"]
    once = Counter(result["session"] for result in ended)
    for kind in ("user/message", "tool/call", "tool/result"):
        assert Counter(event["session"] for event in log if event["type"] == kind) == once
    assert Counter(event["session"] for event in log if event.get("reason") == "completed") == once


def test_ctrl_c_reaches_the_tool_and_a_rerun_goes_on(cluster, tmp_path):
    write_tasks(tmp_path, "held")
    batch = cluster.batch(stderr=subprocess.PIPE)
    assert b"Waiting for a worker" in batch.stderr.readline()
    cluster.worker()
    until(lambda: traces(tmp_path))
    batch.send_signal(signal.SIGINT)
    assert batch.wait() == 130
    until(lambda: traces(tmp_path) == {"held": 1, "cancelled held": 1})
    assert cluster.batch().wait() == 0
    assert traces(tmp_path)["held"] == 1


def test_a_worker_that_is_told_to_stop_hands_its_turn_on(cluster, tmp_path):
    write_tasks(tmp_path, "held")
    worker, batch = cluster.worker("--grace", 0.2, stderr=subprocess.PIPE), cluster.batch()
    until(lambda: traces(tmp_path))
    worker.terminate()
    said = worker.stderr.read()
    assert worker.wait() == 130
    assert b"has let go of the turn" in said
    assert b"Traceback" not in said
    cluster.worker()
    assert batch.wait() == 0
    assert traces(tmp_path) == {"held": 1, "cancelled held": 1}


@pytest.mark.usefixtures("no_forks")
def test_a_program_holds_a_conversation(cluster, temporal, tmp_path):
    from snaffle.cluster.temporal import connect, run_turn

    async def main():
        client = await connect(temporal)

        def say(key, prompt):
            return run_turn(client, Turn("chat", key, prompt), queue=cluster.queue)

        replies = [
            *await asyncio.gather(say("1", "a"), say("1", "a")),
            await say("2", "b"),
            await say("1", "a"),
        ]
        assert [reply.text for reply in replies] == ["did a", "did a", "did b", "did a"]
        assert replies[0].usage.input == 20
        assert cluster.model.requests[-1].user_texts == ["a", "b"]
        with pytest.raises(SnaffleError, match="with another prompt"):
            await say("1", "c")
        with pytest.raises(SnaffleError, match="over the 2 MB"):
            await say("3", "é" * 400_000)
        cluster.model.script = lambda request: failure(400, "No credit.")
        with pytest.raises(SnaffleError, match="No credit"):
            await say("4", "d")

    cluster.worker()
    asyncio.run(main())
    assert traces(tmp_path) == {"a": 1, "b": 1}
    assert len(cluster.model.requests) == 5


def test_mistakes_are_named(snaffle, tmp_path, temporal, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nope")
    write_tasks(tmp_path, "a")
    closed = f"127.0.0.1:{free_port()}"
    model = ["--model", "compatible/x", "--base-url", f"http://{closed}"]
    for arguments, cause in [
        (["worker", "--temporal", temporal], "must share their sessions"),
        (
            ["worker", "--temporal", temporal, "--shared-folder", *model],
            "Temporal: Namespace nope is not found",
        ),
        (
            ["batch", "tasks.jsonl", "--temporal", closed],
            f"Cannot connect to Temporal at {closed}: Connection refused",
        ),
        (["batch", "tasks.jsonl", "--temporal", temporal, "--patch", "x.yml"], "Give --patch to the workers"),
    ]:
        done = snaffle(*arguments)
        assert done.returncode == 2
        assert cause in done.stderr
