"""A paused turn is answered by other processes: commands that race, a batch, chat and a worker."""

import asyncio
import contextlib
import json
import subprocess
import uuid

import attrs
import pytest

from snaffle.cluster.turn import Turn
from tests.cluster import rig
from tests.cluster.servers import store_row, until
from tests.model_server import ModelServer

LATER = (
    {"id": "permissions", "config": {"ask": ["act"]}},
    {"insert": [{"id": "answer-later", "name": "snaffle.plugins.answer_later"}]},
)


@pytest.fixture
def server():
    with ModelServer(rig.script) as server:
        yield server


@pytest.mark.parametrize("store", ["jsonl", "sqlite", pytest.param("postgres", marks=pytest.mark.cluster)])
def test_a_call_runs_once_when_replicas_answer_together(snaffle, server, tmp_path, store, request):
    if store == "postgres":
        row = store_row(request.getfixturevalue("url"))
    else:
        row = {"id": "session-store", "name": f"snaffle.plugins.{store}_store"}
    options = rig.options(tmp_path, server, row, *LATER)
    paused = snaffle("run", "a", *options)
    assert paused.returncode == 3 and "act needs approval" in paused.stderr, paused.stderr
    command = paused.stderr.rpartition("To go on: snaffle ")[2].split()
    assert not rig.traces(tmp_path)
    with contextlib.ExitStack() as stack:
        racers = [rig.start(stack, tmp_path, *command, stdin=subprocess.DEVNULL) for _ in range(2)]
        assert sorted(racer.wait(100) for racer in racers) == [0, 2]
    assert set(rig.traces(tmp_path).values()) == {1} and len(server.requests) == 2


def test_a_call_is_not_run_again_after_its_process_is_killed(snaffle, server, tmp_path):
    options = rig.options(tmp_path, server, *LATER)
    command = snaffle("run", "held", *options).stderr.rpartition("To go on: snaffle ")[2].split()
    with contextlib.ExitStack() as stack:
        rig.start(stack, tmp_path, *command, stdin=subprocess.DEVNULL)
        until(lambda: rig.traces(tmp_path))
    again = snaffle(*command)
    assert again.returncode == 2 and "may have had one already" in again.stderr
    shown = snaffle("sessions", "show").stdout
    assert "waits for an answer" in shown and "Its outcome is unknown" in shown
    assert rig.traces(tmp_path) == {"held": 1}


def test_a_batch_collects_what_chat_has_approved(snaffle, server, tmp_path):
    options = rig.options(tmp_path, server, *LATER)
    rig.write_tasks(tmp_path, "a")
    assert "1 paused" in snaffle("batch", "tasks.jsonl", *options).stderr
    [result] = rig.results(tmp_path)
    listed = snaffle("sessions", "pending", result["session"], "--json")
    assert [json.loads(listed.stdout)] == result["pending"]
    chat = snaffle("chat", "--session", result["session"], *options, input="/approve\n")
    assert chat.returncode == 0, chat.stderr
    assert snaffle("batch", "tasks.jsonl", *options).returncode == 0
    assert rig.results(tmp_path)[0]["reason"] == "completed" and set(rig.traces(tmp_path).values()) == {1}


@pytest.mark.cluster
def test_a_worker_pauses_a_turn_and_takes_its_answer_once(server, tmp_path, temporal):
    from snaffle.cluster.temporal import connect, run_turn

    async def converse():
        client, turn = await connect(temporal), Turn("s", "first", "a")
        [waiting] = (await run_turn(client, turn, queue=queue)).pending
        assert not rig.traces(tmp_path)
        answered = attrs.evolve(turn, answers={waiting.call_id: True})
        return [await run_turn(client, answered, queue=queue) for _ in range(2)]

    where = ["--temporal", temporal, "--queue", queue := uuid.uuid4().hex, "--shared-folder"]
    with contextlib.ExitStack() as stack:
        rig.start(stack, tmp_path, "worker", *rig.options(tmp_path, server, *LATER), *where)
        first, second = asyncio.run(converse())
    assert first == second and first.reason == "completed"
    assert set(rig.traces(tmp_path).values()) == {1}
