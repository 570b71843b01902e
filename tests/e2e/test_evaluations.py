"""Batches with workspaces, timeouts, repeats and verdicts."""

import shutil
from pathlib import Path

import pytest

from snaffle.batch.copies import copy_workspace
from snaffle.batch.tasks import read_tasks
from snaffle.batch.verdicts import is_expected
from tests.cluster.rig import results, write_tasks
from tests.model_server import Hold, ModelServer, Reply, call

RELEASED = Path(__file__).with_name("released_batch")
"""Made by commit 44f66df, with the log of the task that failed. Only the workspace's path was changed."""


def script(request):
    """Run a prompt that starts with `$`, never end "wait", and repeat any other."""
    if (prompt := request.user_texts[-1]) == "wait":
        return Reply(hold=Hold())
    if request.tool_results:
        return request.tool_results[-1]
    return call("bash", command=prompt[1:]) if prompt.startswith("$") else prompt


@pytest.fixture
def server():
    with ModelServer(script) as server:
        yield server


@pytest.fixture
def batch(snaffle, server):
    return lambda *more: snaffle("batch", "tasks.jsonl", *more, server=server)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_tasks_work_apart_and_are_checked_in_the_sandbox(batch, tmp_path, home):
    (case := tmp_path / "case").mkdir()
    (case / "log").write_text("start\n")
    one_more = "test $(wc -l < log) = 2"
    write_tasks(
        tmp_path,
        {"prompt": "$echo x >> log; mkdir sub; cd sub", "workspace": "case", "check": one_more, "repeats": 2},
        {"prompt": "$ls; ls .. | wc -l", "check": "seq 100000; exit 3"},
        {"prompt": "$pwd", "workspace": "case"},
        {"prompt": "hi", "check": f"touch {home}/escaped; true"},
        {"prompt": "hi", "workspace": "missing"},
    )
    done = batch("-j", "2")
    first, second, lister, in_place, escaping, missing = results(tmp_path)
    assert [(row["repeat"], row["verdict"]) for row in (first, second)] == [(1, "pass"), (2, "pass")]
    assert Path(first["workspace"], "log").read_text() == "start\nx\n"
    assert (case / "log").read_text() == "start\n"
    assert (lister["text"].split(), lister["verdict"]) == (["case", "1"], "fail")
    assert lister["verdict_detail"].startswith("The check exited with 3.")
    assert lister["verdict_detail"].endswith("100000")
    assert (in_place["text"].strip(), in_place["verdict"]) == (str(case), None)
    assert (escaping["verdict"], (home / "escaped").exists()) == ("pass", False)
    assert "missing is not a folder" in missing["detail"]
    assert (first["model"], first["cost"], first["duration"] > 0) == ("compatible/x", None, True)
    assert (done.returncode, "3/4 (75%)" in done.stderr) == (1, True)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_a_task_cannot_read_the_answers(batch, tmp_path):
    for name in ("private", "public"):
        (tmp_path / name).write_text(f"{name} text\n")
    (tmp_path / "hide.yml").write_text("- {id: sandbox, config: {hidden: [private]}}")
    write_tasks(tmp_path, "first answer", {"prompt": "$cat *.jsonl private public", "expected": "swordfish"})
    batch("--patch", "hide.yml", "-j", "1")
    text = results(tmp_path)[1]["text"]
    assert [
        part for part in ("swordfish", "first answer", "private text", "public text") if part in text
    ] == ["public text"]


def test_a_timeout_is_final_and_new_criteria_ask_no_model(batch, snaffle, tmp_path, server):
    slow = {"id": "slow", "prompt": "wait", "timeout": 0.3, "expected": "x"}
    write_tasks(tmp_path, slow, {"id": "city", "prompt": "Paris", "expected": "Rome"})
    assert batch("--profile", "minimal").returncode == 1
    before, asked = results(tmp_path), len(server.requests)
    assert [(row["reason"], row["verdict"]) for row in before] == [("timeout", "fail"), ("completed", "fail")]
    shutil.copy(tmp_path / "tasks.results.jsonl", tmp_path / "before")

    write_tasks(tmp_path, slow, {"id": "city", "prompt": "Paris", "expected": " paris", "repeats": 2})
    batch("--profile", "minimal")
    after = results(tmp_path)
    assert [row["verdict"] for row in after] == ["fail", "pass", "pass"]
    assert (after[0], after[1]["duration"], len(server.requests)) == (
        before[0],
        before[1]["duration"],
        asked + 1,
    )

    table = [line.split() for line in snaffle("compare", "before", "tasks.results.jsonl").stdout.splitlines()]
    assert table[1][:5] == ["before", "compatible/x", "1/2", "0/2", "(0%)"]
    assert table[2][2:5] == ["2/3", "2/3", "(67%)"]
    assert table[5:] == [["city", "0/1", "(0%)", "2/2", "(100%)"]]
    assert "tasks.jsonl:1: this is not a result" in snaffle("compare", "tasks.jsonl", fresh=True).stderr


def test_a_check_that_is_refused_is_no_failure_of_the_model(batch, tmp_path, server, home):
    write_tasks(tmp_path, {"prompt": "hi", "check": "true"})
    (tmp_path / "deny.yml").write_text("- {id: permissions, config: {deny: [bash]}}")
    assert batch("--patch", "deny.yml").returncode == 1
    assert results(tmp_path)[0]["verdict"] == "error"
    assert batch("--sandbox", "full").returncode == 0
    assert (results(tmp_path)[0]["verdict"], len(server.requests)) == ("pass", 1)
    assert len(list(home.glob("sessions/*.jsonl"))) == 1


def test_released_results_resume(batch, tmp_path, home, server):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    shutil.move(tmp_path / "sessions", home)
    before = results(tmp_path)
    assert batch("--profile", "minimal").returncode == 0
    judged, kept, finished = results(tmp_path)
    assert (judged.items() > before[0].items(), judged["verdict"], kept) == (True, "pass", before[1])
    assert (finished["session"], finished["text"]) == (before[2]["session"], "three")
    assert [request.user_texts for request in server.requests] == [["three"]]


@pytest.mark.parametrize(
    ("answer", "expected", "fits"),
    [("42.0\n", 42, True), ("142", 42, False), ('{"a": [1]}', {"a": [True]}, False), ("A  b", "a b", True)],
)
def test_answers_are_compared_whole(answer, expected, fits):
    assert is_expected(answer, expected) == fits


def test_bad_values_are_bad_lines(tmp_path):
    bad = [{"timeout": 0}, {"repeats": 10**9}, {"check": ["ls"]}, {"copy": "maybe"}]
    write_tasks(tmp_path, *({"prompt": "a"} | each for each in [*bad, {"expected": {"a": [{"b": 0}]}}]))
    found = read_tasks(str(tmp_path / "tasks.jsonl"))
    assert [problem.split('"')[1] for _, problem in found.problems] == ["timeout", "repeats", "check", "copy"]
    assert found.tasks[0].expected == {"a": [{"b": 0}]}


async def test_a_copy_has_no_way_back_to_the_original(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, text in {"a": "", "secret": "", ".git": "gitdir: /repository/.git/worktrees/x"}.items():
        (source / name).write_text(text)
    (source / "link").symlink_to(source / "a")
    await copy_workspace(source, copy := tmp_path / "copy", [source / "secret"], [])
    assert sorted(path.name for path in copy.iterdir()) == ["a", "link"]
    assert (copy / "link").resolve() == copy / "a"
