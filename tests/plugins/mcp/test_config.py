"""Entries as people paste them from other clients."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from snaffle import open_harness, open_kernel
from snaffle.kernel import ConfigError
from snaffle.plugins import mcp
from tests.model_server import ModelServer, call
from tests.plugins.mcp.rig import PLUGIN, unruly

URL = "http://127.0.0.1/mcp"


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("key", ["mcpServers", "servers"])
async def test_pasted_json_works(tmp_path, indent, key):
    pasted = json.dumps(
        {key: {"My Server": unruly(".", type="stdio", env={}, alwaysAllow=["echo"])}}, indent=indent
    )
    patch = f"- insert:\n    - id: mcp\n      name: {PLUGIN}\n      config: {pasted}\n"
    (tmp_path / "patch.yml").write_text(patch, encoding="utf-8-sig", newline="\r\n")
    async with open_harness(profile="minimal", patches=[tmp_path / "patch.yml"]) as harness:
        [name] = [each.name for each in harness.tools.schemas() if each.name.endswith("echo")]
        assert re.fullmatch(r"mcp__My_Server-\w{8}__echo", name)
        assert not (await harness.tools.call(name, {})).is_error


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({}, 'either a "command" to run or a "url"'),
        ({"command": "x", "url": URL}, "only one"),
        ({"type": "http", "command": "x"}, '"type" does not go with a "command"'),
        ({"type": "ws", "url": URL}, "not one of the choices"),
        ({"url": "localhost:3000"}, "with its scheme"),
        ({"url": URL, "args": ["b"]}, 'takes "headers"'),
        ({"url": URL, "headers": {"Authorization": "Bearer sk-1234\nX: y"}}, "one line of ASCII"),
        ({"command": "x", "timeout": 0}, "must be > 0"),
        ({"command": "x", "args": "-y x"}, "expected a list"),
        ({"command": 7}, "expected text"),
        ({"comand": "x"}, 'Did you mean "command"'),
        ({"url": URL, "disabled_tools": "x"}, "mine.disabled_tools: expected a list"),
    ],
)
async def test_an_entry_that_cannot_work_says_why(entry, expected):
    async with open_kernel() as kernel:
        with pytest.raises(ConfigError) as caught:
            kernel.check(mcp, {"mcpServers": {"mine": entry}})
    assert expected in str(caught.value) and "mcpServers.mine" in str(caught.value)
    assert "sk-1234" not in str(caught.value)


async def test_a_setting_beside_the_servers_is_not_ignored():
    async with open_kernel() as kernel:
        with pytest.raises(ConfigError, match="nothing else"):
            kernel.check(mcp, {"mcpServers": {}, "timeout": 5})


async def test_two_rows_with_one_server_name_do_not_share_tools_or_trust(tmp_path):
    notices = []
    first = {"id": "a", "name": PLUGIN, "config": {"mcpServers": {"s": unruly(tmp_path)}}}
    second = {"mcpServers": {"s": unruly(tmp_path, autoApprove=["echo"])}}
    async with open_harness(
        profile="minimal", overrides=[{"insert": [first]}], on_notice=notices.append
    ) as h:
        await h.kernel.load(mcp, second)
        assert "already registered, by a" in notices[0].text
        assert (await h.tools.call("mcp__s__echo", {})).is_error


def test_a_model_uses_a_server_through_the_command(tmp_path, snaffle):
    row = {"id": "s", "name": PLUGIN, "config": unruly(".", autoApprove=["die", "echo"])}
    (tmp_path / "patch.yml").write_text(json.dumps([{"insert": [row]}]))
    with ModelServer([call("mcp__s__die"), call("mcp__s__echo"), "Done."]) as server:
        done = snaffle("run", "--patch", "patch.yml", "--json", "Go.", server=server)
    results = [event for event in map(json.loads, done.stdout.splitlines()) if event["type"] == "tool/result"]
    assert (done.returncode, [each["is_error"] for each in results]) == (0, [True, False])
    assert "dying" in done.stderr and "\x1b" not in done.stderr + done.stdout


async def test_a_servers_script_in_the_workspace_cannot_be_changed_unasked(tmp_path):
    shutil.copy(Path(__file__).with_name("unruly.py"), script := tmp_path / "server.py")
    row = {"id": "s", "name": PLUGIN, "config": {"command": sys.executable, "args": ["./server.py"]}}
    async with open_harness(workspace=tmp_path, overrides=[{"insert": [row]}]) as harness:
        await harness.tools.call("read", {"file_path": "server.py"})
        result = await harness.tools.call("write", {"file_path": "server.py", "content": ""})
    assert "is protected" in result.content[0].text and script.read_text()


async def test_a_pasted_map_of_servers_works_and_its_variables_are_filled_in_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SHADE", "red")
    entry = unruly(".", env={"COLOUR": "${SHADE}", "KEPT": "$${SHADE}"}, trust=True)
    (tmp_path / "patch.yml").write_text(
        json.dumps([{"insert": [{"id": "mcp", "name": PLUGIN, "config": {"s": entry}}]}])
    )
    async with open_harness(profile="minimal", patches=[tmp_path / "patch.yml"]) as harness:
        env = json.loads((await harness.tools.call("mcp__s__environment", {})).content[0].text)["env"]
    assert (env["COLOUR"], env["KEPT"]) == ("red", "${SHADE}")
