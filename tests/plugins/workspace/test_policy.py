"""Which calls run, which ask and which are denied."""

import importlib.util
import os
import shutil

import pytest

from snaffle.services.cards import DiffCard
from snaffle.services.shell import Shell
from snaffle.services.tools import Execute
from snaffle.testing import call
from tests.plugins.workspace.rig import git, needs_git, needs_ripgrep, needs_sandbox, open_bench, put


@pytest.mark.parametrize(
    "spelling", ["OUTSIDE/a", "../outside/a", "link/a", "file-link", "link/../outside/a"]
)
async def test_a_path_is_judged_and_shown_as_resolved(bench, work, outside, spelling):
    put(outside, {"a": "old"})
    (work / "link").symlink_to(outside)
    (work / "file-link").symlink_to(outside / "a")
    path = spelling.replace("OUTSIDE", str(outside))
    assert "Denied" in await bench.read(path)
    assert "Denied" in await bench.write(path, "new")
    assert [each.card.path for each in bench.asked] == [f"{outside}/a"] * 2
    assert all(each.reason.startswith(f"{outside}/a is outside") for each in bench.asked)
    assert (outside / "a").read_text() == "old"


@needs_sandbox
async def test_a_workspace_that_has_been_deleted_is_named_as_the_cause(bench, work):
    shutil.rmtree(work)
    for said in (await bench.bash("true"), await bench.write("a", "text")):
        assert f"The workspace {work} no longer exists." in said


async def test_a_dangling_link_and_a_look_alike_folder_are_outside(bench, work, outside):
    (work / "link").symlink_to(outside / "new")
    for path in ("link", f"{work}-2/new"):
        assert "Denied" in await bench.write(path, "x")
    assert len(bench.asked) == 2


async def test_the_user_sees_the_change_that_is_then_made(bench, outside):
    put(outside, {"a": "one\ntwo\n"})
    bench.choice = "once"
    await bench.read(outside / "a")
    await bench.write(outside / "a", "one\n")
    assert bench.asked[1].card == DiffCard(f"{outside}/a", "@@ -1,2 +1,1 @@\n one\n-two\n")
    assert (outside / "a").read_text() == "one\n"


async def test_a_link_that_appears_after_the_verdict_is_not_followed(bench, work, outside):
    async def swap(event, next):
        (work / "sub").symlink_to(outside)
        return await next(event)

    await bench.listen(Execute, swap)
    assert "was not there when it was checked" in await bench.write("sub/a", "x")
    assert os.listdir(outside) == []


async def test_a_grant_covers_the_path_that_the_user_saw_and_no_other(bench, outside):
    put(outside, {"a": "a", "b": "b"})
    bench.choice = "session"
    await bench.read(outside / "a")
    await bench.write(outside / "c", "1")
    assert [each.covers for each in bench.asked] == [f"reading {outside}/a", f"changing {outside}/c"]
    bench.choice = "reject"
    assert await bench.read(outside / "a", limit=1) == "1\ta"
    assert "Wrote" in await bench.write(outside / "c", "2")
    assert "Denied" in await bench.read(outside / "b")
    assert "Denied" in await bench.write(outside / "a", "x")
    bench.agent = await bench.harness.agent()
    assert "Denied" in await bench.read(outside / "a")


async def test_a_grant_does_not_follow_a_link_that_is_pointed_elsewhere(work):
    put(work, {"private/a": "a", "private/b": "b"})
    (link := work / "link").symlink_to("private/a")
    async with open_bench(work, permissions={"ask": ["read(private/*)"]}) as bench:
        bench.choice = "session"
        assert [await bench.read("link") for _ in range(2)] == ["1\ta"] * 2 and len(bench.asked) == 1
        bench.choice = "reject"
        link.unlink()
        link.symlink_to("private/b")
        assert "Denied" in await bench.read("link")


async def test_path_rules_go_by_where_a_path_leads(work, outside):
    put(work, {"sub/.env": "x"})
    put(outside, {"docs/a": "a", "b": "b"})
    (work / "alias").symlink_to("sub/.env")
    (outside / "docs/out").symlink_to("../b")
    rules = {"allow": [f"read({outside}/docs/*)"], "deny": ["read(.env)"]}
    async with open_bench(work, permissions=rules) as bench:
        assert await bench.read(outside / "docs/a") == "1\ta"
        for path in ("sub/.env", "./sub/../sub/.env", "alias"):
            assert "Denied by permissions" in await bench.read(path)
        for path in ("docs/out", "docs/../b"):
            assert "Denied by user" in await bench.read(outside / path)


async def test_hidden_places_are_denied_whatever_the_rules(scratch, work):
    put(scratch, dict.fromkeys(["user/.ssh/id", "state/credentials.txt"], "needle"))
    (work / "link").symlink_to(scratch / "user/.ssh")
    async with open_bench(work, permissions={"allow": ["*"]}) as bench:
        bench.choice = "once"
        for path in ("~/.ssh/id", "link/id", "../state/credentials.txt", "~/.SSH/id"):
            assert "is hidden" in await bench.read(path)
            assert "is hidden" in await bench.write(path, "x")
            assert "is hidden" in await bench.says("grep", pattern="n", path=path)


@needs_ripgrep
@pytest.mark.parametrize("sandboxed", [True, False])
async def test_a_search_from_above_leaves_hidden_places_out(scratch, sandboxed):
    async def cannot_confine():
        return "this test says so"

    put(scratch, dict.fromkeys(["user/.ssh/id", "user/.netrc", "state/notes", "user/plain"], "needle"))
    async with open_bench(scratch) as bench:
        if not sandboxed:
            bench.kernel.get(Shell).cannot_confine = cannot_confine
        assert (await bench.call("grep", pattern="needle")).card.matches == ("user/plain:1:needle",)
        assert await bench.says("glob", pattern="*") == "user/plain"


@needs_git
async def test_changing_what_runs_outside_asks_whatever_the_rules(work):
    put(work, {"mine.py": "def apply(): pass\n", "patch.yml": "- insert: [{id: mine, name: ./mine.py}]\n"})
    put(work, {"embedded.py": "def apply(): pass\n"})
    spec = importlib.util.spec_from_file_location("embedded", work / "embedded.py")
    spec.loader.exec_module(embedded := importlib.util.module_from_spec(spec))
    git(work, "init", "-q")
    git(work, "config", "core.hooksPath", ".githooks")
    (work / "alias").symlink_to(".git/hooks")
    paths = [
        "mine.py",
        "patch.yml",
        "embedded.py",
        "mine/__init__.py",
        ".git/config",
        ".git/hooks/pre-commit",
    ]
    paths += [".GIT/config", "alias/x", ".githooks/x", "sub/.git/config", "~/.bashrc", "~/.config/git/config"]
    options = {"patches": [work / "patch.yml"], "plugins": [embedded.apply], "permissions": {"allow": ["*"]}}
    async with open_bench(work, **options) as bench:
        for path in paths:
            assert "Denied" in await bench.write(path, "x"), path
            assert "is protected" in bench.asked.pop().reason
        for path in (".gitignore", ".github/ci.yml", "other.py"):
            assert "Wrote" in await bench.write(path, "x")


@needs_git
async def test_a_repository_that_arrives_later_is_protected_too(bench, work):
    await bench.write("first", "x")
    git(work, "init", "-q", "clone")
    git(work / "clone", "config", "core.hooksPath", "hooks")
    assert "Denied" in await bench.write("clone/hooks/pre-commit", "x")
    assert "Wrote" in await bench.write("clone/other", "x")


async def test_read_only_mode_denies_changes_to_subagents_too(work):
    put(work, {"a": "old"})
    async with open_bench(work, sandbox={"mode": "read-only"}, permissions={"allow": ["*"]}) as bench:
        assert await bench.read("a") == "1\told"
        assert "read-only" in await bench.edit("a", "old", "new")
        await bench.turn(call("subagent", prompt="Go."), call("write", file_path="b", content="x"), "Tried.")
        assert "Mode: read-only" in bench.model.requests[0].system
        assert "The mode is read-only" in str(bench.model.requests[2].messages[-1])
    assert (os.listdir(work), (work / "a").read_text()) == (["a"], "old")


async def test_full_access_asks_nothing_even_to_leave_the_sandbox(work, outside):
    async with open_bench(work, sandbox={"mode": "full"}) as bench:
        await bench.write(outside / "a", "x")
        await bench.bash(f"touch {outside}/b", unsandboxed=True)
        assert (bench.asked, sorted(os.listdir(outside))) == ([], ["a", "b"])


async def test_with_no_sandbox_every_command_asks_unless_a_rule_allows_all_of_it(work, few_programs):
    async with open_bench(work, permissions={"allow": ["bash(touch *)", "bash(echo *)"]}) as bench:
        assert "Denied" in await bench.bash("true")
        assert "There is no sandbox" in bench.asked[0].reason
        assert await bench.bash("touch a && echo done") == "done\n"
        await bench.bash("touch b", unsandboxed=True)
        for command in ("touch c && true", "touch c $(true)", "echo > c"):
            assert "Denied" in await bench.bash(command)
    assert sorted(os.listdir(work)) == ["a", "b"]


async def test_a_deny_rule_stops_the_whole_line_and_doubt_asks(work):
    async with open_bench(work, sandbox={"mode": "full"}, permissions={"deny": ["bash(rm *)"]}) as bench:
        assert "Denied by permissions" in await bench.bash("touch a; rm b")
        assert "Denied by user" in await bench.bash("touch a; env rm b")
    assert os.listdir(work) == []


async def test_without_the_sandbox_row_the_tools_are_gone(bench):
    assert {"read", "write", "edit", "glob", "grep", "bash"} <= set(before := bench.offered())
    await next(each for each in bench.kernel.plugins() if each.name == "sandbox").unload()
    assert set(before) - set(bench.offered()) >= {"read", "write", "edit", "glob", "grep", "bash"}
