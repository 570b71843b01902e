"""`--output-schema`, for `snaffle run` and `snaffle batch`."""

import json

import pytest

from tests.model_server import ModelServer, call

SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


@pytest.fixture(autouse=True)
def schema(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")


def test_run_prints_only_a_valid_answer(snaffle):
    with ModelServer(["Three.", call("final_answer", count="3"), "a", "b", "c"]) as server:
        good, bad = (snaffle("run", "--output-schema", "schema.json", "Count.", server=server) for _ in "12")
    assert (good.returncode, json.loads(good.stdout)) == (0, {"count": 3})
    assert (bad.returncode, bad.stdout) == (1, "")
    assert "no valid answer" in bad.stderr


def test_a_broken_schema_is_named(snaffle, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "count"}')
    done = snaffle("run", "--output-schema", "schema.json", "Count.")
    assert done.returncode == 2
    assert "schema.json is not a JSON Schema" in done.stderr


def test_a_batch_keeps_no_result_of_another_form(snaffle, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"id": 1, "prompt": "Count."}')
    with ModelServer(["Three.", call("final_answer", count=3)]) as server:
        for options in ([], ["--output-schema", "schema.json"], ["--output-schema", "schema.json"]):
            assert snaffle("batch", "tasks.jsonl", *options, server=server).returncode == 0
    assert json.loads((tmp_path / "tasks.results.jsonl").read_text())["output"] == {"count": 3}
