"""A patch can replace each part of the spine with a file from outside the package."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from snaffle import open_harness
from tests.model_server import ModelServer, call

SWAPS = Path(__file__).with_name("swaps")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(snaffle, tmp_path):
    def run(row, file, *arguments, config=None, server=None):
        patch = [{"id": row, "name": str(SWAPS / file), "config": config}]
        (tmp_path / "swap.yml").write_text(json.dumps(patch))
        done = snaffle("run", "--profile", "minimal", "--patch", "swap.yml", *arguments, server=server)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_the_model_adapter(run):
    assert run("providers", "shouting_model.py", "--model", "compatible/x", "hello").stdout == "HELLO\n"


def test_the_tool_registry(run):
    with ModelServer([call("greet", name="Ada"), "Done."]) as server:
        run("tools", "terse_tools.py", "--patch", EXAMPLES / "greet/patch.yml", "Greet Ada.", server=server)
    assert [tool["function"]["description"] for tool in server.requests[0].body["tools"]] == ["Greet"]
    assert "Ada!" in str(server.requests[1].tool_results)


def test_the_session_store(run, home):
    with ModelServer(["One.", "Two."]) as server:
        swap = {"config": {"file": "log.db"}, "server": server}
        first = run("session-store", "sqlite_store.py", "First.", **swap)
        session = re.search(r"session: (\S+)", first.stderr)[1]
        run("session-store", "sqlite_store.py", "--session", session, "Second.", **swap)
    assert server.requests[1].user_texts == ["First.", "Second."]
    assert not list(home.rglob("*.jsonl"))


def test_the_prompt(run, tmp_path):
    (tmp_path / "prompt.txt").write_text("Speak like a farrier.")
    with ModelServer(["Aye."]) as server:
        run("prompt", "file_prompt.py", "Hello.", config={"file": "prompt.txt"}, server=server)
    assert server.requests[0].system == "Speak like a farrier."


def test_the_agent_loop(run):
    with ModelServer(["Rough.", "Polished."]) as server:
        assert run("agent-loop", "second_draft_loop.py", "Write.", server=server).stdout == "Polished.\n"
    assert server.requests[1].user_texts == ["Improve this: Rough."]


async def test_an_installed_package_is_loaded_by_its_entry_point_and_only_when_asked(tmp_path, monkeypatch):
    package = EXAMPLES / "plugin_package"
    [(group, entries)] = tomllib.loads((package / "pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    (info := tmp_path / "snaffle_word_count-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: snaffle-word-count\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(package)
    async with open_harness(profile="minimal") as harness:
        assert "count_words" not in [schema.name for schema in harness.tools.schemas()]
    async with open_harness(profile="minimal", patches=[package / "patch.yml"]) as harness:
        assert (await harness.tools.call("count_words", {"text": "a b c"})).content[0].text == "3"
