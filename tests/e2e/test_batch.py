import contextlib
import json
import os
import pty
import signal
from collections import Counter

import pytest

from snaffle.batch.tasks import read_tasks
from tests.cluster import rig
from tests.cluster.rig import results, traces, write_tasks
from tests.cluster.servers import until
from tests.model_server import ModelServer, failure


@pytest.fixture
def server():
    with ModelServer(rig.script) as server:
        yield server


@pytest.fixture
def batch(snaffle, tmp_path, server):
    return lambda *more, **how: snaffle("batch", "tasks.jsonl", *rig.options(tmp_path, server), *more, **how)


@pytest.fixture
def start(tmp_path, server):
    with contextlib.ExitStack() as stack:
        arguments = ["batch", "tasks.jsonl", *rig.options(tmp_path, server)]
        yield lambda *more, **options: rig.start(stack, tmp_path, *arguments, *more, **options)


def answers(folder):
    return [(result["id"], result["text"]) for result in results(folder)]


def test_results_are_in_order_and_a_rerun_does_nothing(batch, tmp_path, server, snaffle):
    write_tasks(tmp_path, {"id": 0, "prompt": "北京", "model": "compatible/y"}, *map(str, range(30)), "0")
    done = batch()
    assert (done.returncode, done.stdout) == (0, "")
    assert "32 of 32 completed. Results: tasks.results.jsonl" in done.stderr
    first, *rest = before = results(tmp_path)
    assert [result["text"] for result in rest] == [f"did {n}" for n in [*range(30), 0]]
    assert "did 北京" in snaffle("sessions", "show", first["session"]).stdout
    assert (first["id"], first["reason"], first["steps"], first["usage"]["input"]) == (0, "completed", 2, 20)
    assert batch(fresh=True).returncode == 0
    assert results(tmp_path) == before
    assert Counter(request.body["model"] for request in server.requests) == {"x": 62, "y": 2}
    assert not list(tmp_path.glob(".*"))


def test_a_bad_line_is_reported_and_the_rest_run(batch, tmp_path):
    lines = [
        b'{"id": 1, "prompt": "a", "note": "b"}',
        b'{"prompt": "cut',
        b'{"promt": "b"}',
        b'{"id": "1", "prompt": "c"}',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": 5}',
        b'"d"',
        b'{"prompt": "e", "prompt": "f"}',
        b'{"prompt": "g", "max_steps": 0}',
        b"[" * 100_000,
        b'{"prompt": "z"}',
    ]
    (tmp_path / "tasks.jsonl").write_bytes(b"\n".join(lines))
    done = batch()
    assert done.returncode == 1
    causes = [
        "not JSON",
        'no "prompt"',
        "line 1 already",
        "UTF-8",
        "`str`",
        "object",
        "twice",
        "least",
        "nested",
    ]
    for number, (cause, line) in enumerate(zip(causes, done.stderr.splitlines(), strict=False), 2):
        assert line.startswith(f"tasks.jsonl:{number}: ")
        assert cause in line
    assert "Ignoring these keys: note, promt" in done.stderr
    assert answers(tmp_path) == [(1, "did a"), (None, "did z")]


TASKS = [{"id": 1, "prompt": "北京\u2028a", "tags": ["x", {"prompt": "no"}]}, {"prompt": "b", "max_steps": 3}]
LINES = [json.dumps(task, ensure_ascii=False) for task in TASKS]


@pytest.mark.parametrize(
    "data",
    [
        "\r\n\r\n".join(LINES).encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        "\r\n".join(LINES).encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "".join(f"# A note\n  {line},\n" for line in LINES).encode(),
        json.dumps(TASKS).encode(),
        ("[" + ",\n ".join(LINES) + "]").encode(),
        ("[" + "\n, ".join(LINES) + "\n]").encode(),
        ("[" + ", ".join(json.dumps(task, indent=2) for task in TASKS) + "]").encode(),
        json.dumps(TASKS, indent=0).encode(),
        json.dumps(TASKS, separators=("\n,\n", "\n:\n")).encode(),
        " ".join(LINES).encode(),
        "\n".join(f"[{line}]" for line in LINES).encode(),
        json.dumps(TASKS, indent=2).encode(),
        "\n".join(json.dumps(task, indent="\t") for task in TASKS).encode(),
        b'{"ID": 1.0, "Prompt": "\\u5317\\u4eac\\u2028a", "model": ""}\n'
        b'{"id": NaN, "prompt": "b", "max_steps": "3"}',
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, data):
    def read(data):
        (tmp_path / "tasks").write_bytes(data)
        found = read_tasks(tmp_path / "tasks")
        assert not found.problems
        return [(task.id, task.prompt, task.max_steps, task.name) for task in found.tasks]

    assert [task[:3] for task in read(data)] == [(1, "北京\u2028a", None), (None, "b", 3)]
    assert read(data) == read("\n".join(LINES).encode())


@pytest.mark.parametrize(
    ("text", "tasks", "line", "cause"),
    [
        ('[{"prompt": "a"},\n {"prompt": b},\n {"prompt": "c"}]', [(1, "a"), (3, "c")], 2, "column 13"),
        ('[{\n  "prompt": b,\n  "x": {"prompt": "no"}\n}, {\n  "prompt": "c"\n}]', [(4, "c")], 2, "JSON"),
        ('{"prompt": "a"\n{"prompt": "c"}', [(2, "c")], 1, "closing brace"),
        ('[\n{"prompt": "a"},\n', [(2, "a")], 1, "cut short"),
    ],
)
def test_a_broken_task_costs_only_itself(tmp_path, text, tasks, line, cause):
    (tmp_path / "tasks").write_text(text)
    found = read_tasks(tmp_path / "tasks")
    assert [(task.line, task.prompt) for task in found.tasks] == tasks
    assert [(number, cause in problem) for number, problem in found.problems] == [(line, True)]


@pytest.mark.parametrize("released", [False, True])
def test_another_model_is_never_credited_with_earlier_results(batch, tmp_path, server, released):
    write_tasks(tmp_path, "a")
    batch()
    path = tmp_path / "tasks.results.jsonl"
    if released:  # Those lines had no "model".
        path.write_text(path.read_text().replace('"model":"compatible/x",', ""))
        assert "model" not in results(tmp_path)[0]
        assert batch().returncode == 0
    before = path.read_text()
    write_tasks(tmp_path, "a", "b")
    done = batch("--model", "compatible/y")
    assert (done.returncode, path.read_text(), len(server.requests)) == (2, before, 2)
    assert "results from compatible/x, and this run is for compatible/y" in done.stderr
    done = batch("--model", "compatible/y", "--mix-models")
    assert (done.returncode, "1 of them came from compatible/x" in done.stderr) == (0, True)
    path.write_text(path.read_text().splitlines()[1])
    assert "1 of them came from compatible/x" in batch("--model", "compatible/y").stderr
    assert [result["model"] for result in results(tmp_path)] == ["compatible/x", "compatible/y"]
    assert [request.body["model"] for request in server.requests] == ["x", "x", "y", "y"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("ended", [0, 10])
def test_a_rerun_finishes_what_is_left_and_repeats_nothing(start, batch, tmp_path, server, number, ended):
    names = [*map(str, range(ended)), "held a", "held b", "held c", "x", "y"]
    write_tasks(tmp_path, *names)
    process = start("-j", 3)
    until(lambda: traces(tmp_path).total() == ended + 3)
    assert "Another batch is writing" in batch().stderr
    process.send_signal(number)
    assert process.wait() == (130 if number == signal.SIGINT else -9)
    assert len(results(tmp_path)) == ended
    assert "x" not in traces(tmp_path)
    with open(tmp_path / "tasks.results.jsonl", "a") as file:
        file.write('{"id":null,"prompt":"held')
    write_tasks(tmp_path, *(names := ["new", *reversed(names)]))
    assert batch().returncode == 0
    assert [result["prompt"] for result in results(tmp_path)] == names
    assert [traces(tmp_path)[name] for name in names] == [1] * len(names)
    assert {len(request.user_texts) for request in server.requests} == {1}


def test_an_edited_task_is_run_anew_and_a_removed_one_keeps_its_result(batch, tmp_path):
    write_tasks(tmp_path, {"id": "a", "prompt": "old"}, {"id": "b", "prompt": "gone"}, "same")
    batch()
    write_tasks(tmp_path, "same", {"id": "a", "prompt": "new"}, "same")
    assert "Edited tasks: 1." in batch().stderr
    assert json.loads((tmp_path / "tasks.results.jsonl.old").read_text())["text"] == "did old"
    assert answers(tmp_path) == [(None, "did same"), ("a", "did new"), (None, "did same"), ("b", "did gone")]
    write_tasks(tmp_path, {"id": "a", "prompt": "old"})
    batch()
    assert answers(tmp_path)[0] == ("a", "did old")
    assert traces(tmp_path) == {"old": 1, "gone": 1, "same": 2, "new": 1}


def test_a_failed_task_goes_on_from_where_it_failed(batch, tmp_path, server):
    write_tasks(tmp_path, "a", {"prompt": "b", "max_steps": 1})
    server.script = lambda request: failure(400, "No credit.") if request.tool_results else rig.script
    done = batch()
    assert done.returncode == 1
    assert "tasks.jsonl:1: " in done.stderr
    assert "No credit." in results(tmp_path)[0]["detail"]
    assert (results(tmp_path)[0]["steps"], results(tmp_path)[0]["usage"]["input"]) == (1, 10)
    server.script = rig.script
    said = batch().stderr
    assert (
        "1 of 2 completed, 1 failed" in said and "tasks.jsonl:2: skipped, as it ended in step-limit" in said
    )
    assert [result["reason"] for result in results(tmp_path)] == ["completed", "step-limit"]
    assert traces(tmp_path) == {"a": 1, "b": 1}
    assert results(tmp_path)[0]["usage"]["input"] == 20


def test_a_lost_line_comes_from_the_log_and_a_new_file_starts_afresh(batch, tmp_path):
    write_tasks(tmp_path, "a", "b")
    batch()
    before, path = results(tmp_path), tmp_path / "tasks.results.jsonl"
    path.write_text(json.dumps(before[1]), "utf-8-sig")
    batch()
    assert results(tmp_path) == before
    assert traces(tmp_path) == {"a": 1, "b": 1}
    path.unlink()
    batch()
    assert traces(tmp_path) == {"a": 2, "b": 2}


@pytest.mark.parametrize("text", ['{"id": 1, "prompt": "a"}', '{"prompt": "a"}\n'])
def test_a_file_of_something_else_is_not_written_over(batch, tmp_path, text):
    (tmp_path / "tasks.jsonl").write_text(text)
    done = batch("--results", "tasks.jsonl")
    assert done.returncode == 2
    assert "tasks.jsonl:1: this is not a result of this batch. Name another file" in done.stderr
    assert (tmp_path / "tasks.jsonl").read_text() == text


def test_a_terminal_shows_progress(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    write_tasks(tmp_path, "a", "held")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        start(stderr=theirs)
        os.close(theirs)
        shown = b""
        while b"1/2" not in shown:
            shown += terminal.read(4096)
        (tmp_path / "go").touch()
        while b"2 of 2 completed" not in shown:
            shown += terminal.read(4096)


def test_an_empty_temporal_address_runs_nothing_here(batch, tmp_path):
    write_tasks(tmp_path, "a")
    done = batch("--temporal", "")
    assert done.returncode == 2 and "--temporal is empty" in done.stderr
    assert not traces(tmp_path)
