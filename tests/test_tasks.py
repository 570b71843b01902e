"""The judges of benchmarks/tasks, and its runner. No real model is asked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.tasks.tasks import HELD_OUT, TUNING, shell
from tests.model_server import ModelServer, call

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.mark.parametrize("task", TUNING + HELD_OUT, ids=lambda task: task.name)
def test_a_judge_refuses_mere_words_and_accepts_the_solution(task, tmp_path):
    task.set_up(tmp_path)
    assert not task.is_done(tmp_path, f"Done: {task.prompt}")
    assert task.is_done(tmp_path, shell(task.solution, tmp_path).stdout)


def test_the_runner_counts_what_the_model_did_and_not_what_it_said(tmp_path):
    script = [call("bash", command=TUNING[0].solution), "Fixed.", "I have changed the port."]
    with ModelServer(script) as server:
        options = ["--model", "compatible/x", "--base-url", server.url, "--only", "fix-sum", "set-port"]
        printed = subprocess.check_output(
            [sys.executable, "-m", "benchmarks.tasks", "snaffle", *options],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"TMPDIR": str(tmp_path)},
            text=True,
        )
    lines = [line.split() for line in printed.splitlines()]
    assert [line[:2] for line in lines[:2]] == [["fix-sum", "solved"], ["set-port", "failed"]]
    assert lines[2] == ["tuning:", "1", "of", "2"]
