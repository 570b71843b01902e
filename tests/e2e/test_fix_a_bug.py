"""The default profile at real work. Only the model is scripted, and it acts on what the tools tell it."""

import json
import re
import shlex
import sys

from tests.model_server import ModelServer, call
from tests.plugins.workspace.rig import git, needs_git, needs_ripgrep, needs_sandbox, put

BUGGY = b"\xef\xbb\xbfdef mean(values):\r\n    return sum(values) / (len(values) + 1)\r\n"
FILES = {
    ".gitignore": "build/\n__pycache__/\n",
    "shop/统计.py": BUGGY,
    "build/old.py": BUGGY,
    "test_shop.py": (
        "import unittest\nfrom shop.统计 import mean\n\n"
        "class Mean(unittest.TestCase):\n"
        "    def test_mean(self):\n        self.assertEqual(mean([2, 4]), 3)\n"
    ),
}
RUN_TESTS = call("bash", command=f"{shlex.quote(sys._base_executable)} -B -m unittest")


def look_for_the_failing_function(request):
    return call("grep", pattern="def " + re.search(r"assertEqual\((\w+)", request.tool_results[-1])[1])


def read_the_match(request):
    return call("read", file_path=request.tool_results[-1].partition(":")[0])


def fix_it(request):
    old = "\n".join(line.partition("\t")[2] for line in request.tool_results[-1].split("\n"))
    new = old.replace("(len(values) + 1)", "len(values)")
    return call("edit", file_path=request.tool_results[-2].partition(":")[0], old_string=old, new_string=new)


def report(request):
    return f"The tests say {request.tool_results[-1].split()[-1]}."


@needs_sandbox
@needs_ripgrep
@needs_git
def test_it_finds_fixes_and_verifies_a_bug(snaffle, tmp_path):
    put(tmp_path, FILES)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        git(tmp_path, *arguments)
    script = [RUN_TESTS, look_for_the_failing_function, read_the_match, fix_it, RUN_TESTS, report]
    with ModelServer(script) as server:
        done = snaffle("run", "Find why the test fails, and fix it.", server=server)
    assert (done.returncode, done.stdout) == (0, "The tests say OK.\n"), done.stderr
    failure, found, *_ = server.requests[-1].tool_results
    assert "2.0 != 3" in failure and failure.endswith("[Exit status 1.]")
    assert found == "shop/统计.py:1:def mean(values):"
    assert (tmp_path / "shop/统计.py").read_bytes() == BUGGY.replace(b"(len(values) + 1)", b"len(values)")
    assert git(tmp_path, "status", "--porcelain", "-z") == " M shop/统计.py\0"
    assert "+    return sum(values) / len(values)" in done.stderr


def test_the_default_prompt_and_schemas_are_under_8_kb(snaffle):
    with ModelServer(["Done."]) as server:
        snaffle("run", "Hello.", server=server)
    [request] = server.requests
    assert {"read", "write", "edit", "glob", "grep", "bash", "todo_write"} <= set(request.tools)
    schemas = json.dumps(request.body["tools"], separators=(",", ":"), ensure_ascii=False)
    assert request.system and len((request.system + schemas).encode()) < 8000


def test_the_mode_can_be_picked_on_the_command_line(snaffle, tmp_path):
    write = ("tools", "call", "write", '{"file_path": "new", "content": "x"}', "--workspace", str(tmp_path))
    refused = snaffle(*write, "--sandbox", "read-only")
    assert "read-only" in refused.stdout + refused.stderr and not (tmp_path / "new").exists()
    assert snaffle(*write).returncode == 0
    assert "mode: full" in snaffle("config", "--sandbox", "full").stdout
    assert "no sandbox mode" in snaffle("tools", "--profile", "minimal", "--sandbox", "full").stderr
