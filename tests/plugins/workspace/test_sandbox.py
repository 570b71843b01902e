"""What a confined command can reach. The files and servers here are all the tests' own."""

import os
import shlex
import shutil
import socket
import sys

import pytest

from snaffle.services.host import RunsOutside
from tests.plugins.workspace.rig import git, needs_git, needs_sandbox, open_bench, put, until

pytestmark = needs_sandbox

PLUGIN = {"mine.py": "import helper\ndef apply(): pass\n", "helper.py": ""}
PATCH = {"conf/patch.yml": "- insert: [{id: mine, name: ../mine.py}]\n"}


def python(source):
    return shlex.join([os.path.realpath(sys.executable), "-c", source])


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def test_a_command_writes_only_in_the_workspace(bench, work, outside):
    put(outside, {"a": "old"})
    (work / "link").symlink_to(outside)
    assert await bench.bash(f"mkdir d; cp {outside}/a d/b; mv d/b c") == "[No output.]"
    for command in (f"echo new > {outside}/a", "echo new > link/b", f"rm {outside}/a", "touch ~/c"):
        assert "unsandboxed=true" in await bench.bash(command)
    assert "Exit status" in await bench.bash(f"ln {outside}/a hard && echo new > hard")
    assert (snapshot(outside), (work / "c").read_text()) == ({outside / "a": b"old"}, "old")
    assert os.listdir(work / "d") == [] and sorted(os.listdir(work)) == ["c", "d", "link"]


async def test_a_workspace_under_tmp_works_and_hides_its_neighbours(tmp_path):
    put(tmp_path, {"work/a": "mine", "other": "theirs"})
    async with open_bench(tmp_path / "work") as bench:
        assert await bench.bash("cp a b; cat b; ls ..") == "minework\n"
    assert (tmp_path / "work/b").exists()


async def test_tmp_is_private_to_the_session_and_lasts_as_long(bench, scratch):
    path = f"/tmp/{scratch.name}"
    await bench.bash(f"echo kept > {path}")
    assert await bench.bash(f"cat {path}") == "kept\n"
    assert not os.path.exists(path)
    bench.agent = await bench.harness.agent()
    assert "No such file" in await bench.bash(f"cat {path}")


@pytest.mark.parametrize("kind", ["tcp", "unix", "unix in the workspace", "abstract"])
async def test_no_server_of_the_host_can_be_reached(bench, work, outside, kind):
    family = socket.AF_INET if kind == "tcp" else socket.AF_UNIX
    addresses = {"tcp": ("127.0.0.1", 0), "unix": f"{outside}/s", "abstract": f"\0{work}"}
    with socket.socket(family) as server:
        server.bind(addresses.get(kind, f"{work}/s"))
        server.listen()
        server.setblocking(False)
        command = python(f"import socket; socket.socket({family:d}).connect({server.getsockname()!r})")
        assert "Exit status 1" in await bench.bash(command)
        with pytest.raises(BlockingIOError):
            server.accept()
        bench.choice = "once"
        assert await bench.bash(command, unsandboxed=True) == "[No output.]"
        server.accept()[0].close()


async def test_a_command_can_use_a_server_of_its_own_and_asyncio(bench):
    source = (
        "import asyncio, socket; asyncio.run(asyncio.sleep(0)); s = socket.create_server(('127.0.0.1', 0));"
        " socket.create_connection(s.getsockname()); print('connected')"
    )
    assert await bench.bash(python(source)) == "connected\n"


@pytest.mark.parametrize("workspace", ["work", "user", "."])
async def test_credentials_and_snaffles_home_are_hidden(scratch, workspace):
    hidden = ["user/.ssh/id", "user/.aws/credentials", "user/.netrc", "state/notes", f"{workspace}/.env"]
    put(scratch, dict.fromkeys([*hidden, "user/plain"], "needle"))
    before = snapshot(scratch)
    async with open_bench(scratch / workspace, sandbox={"hidden": [".env"]}) as bench:
        bench.choice = "once"
        assert await bench.bash(f"grep -rls needle {scratch}; true") == f"{scratch}/user/plain\n"
        for name in hidden:
            await bench.bash(f"echo x > {scratch / name}; mv {scratch / name} moved")
    assert snapshot(scratch) == before


@needs_git
@pytest.mark.parametrize(
    "command",
    [
        "echo x >> .git/config",
        "git config core.pager x",
        "echo x > .git/hooks/pre-commit",
        "mv .git/hooks .git/old",
        "mv .git old",
        "ln .git/config hard && echo x >> hard",
        "echo x > .git/commondir",
        "echo x > .githooks/pre-push",
        "echo x > scripts/check",
        "mv scripts old",
        "echo x >> shared.cfg",
        "echo x > nested/.git/hooks/pre-commit",
        "mv nested old",
        "echo x >> mine.py",
        "rm mine.py",
        "echo x >> helper.py",
        "mkdir -p mine; echo x > mine/__init__.py",
        "echo x >> conf/patch.yml",
        "mv conf old",
    ],
)
async def test_what_would_later_run_outside_cannot_be_changed(work, command):
    put(work, PLUGIN | PATCH | {"scripts/check": "", "shared.cfg": ""})
    git(work, "init", "-q")
    git(work, "init", "-q", "nested")
    git(work, "config", "core.hooksPath", ".githooks")
    git(work, "config", "include.path", "../shared.cfg")
    (work / ".git/hooks/post-commit").symlink_to("../../scripts/check")
    before = snapshot(work)
    async with open_bench(work, patches=[work / "conf/patch.yml"]) as bench:
        assert await bench.bash("touch free && rm free") == "[No output.]"
        assert "Exit status" in await bench.bash(command)
    assert snapshot(work) == before


@needs_git
@pytest.mark.parametrize("what", ["patch", "chain", "plugin", "hooks", "include", "hidden"])
async def test_commands_ask_while_they_could_repoint_a_link_that_matters(work, outside, what):
    put(work, {"real/mine.py": "def apply(): pass\n", "real/patch.yml": "[]"})
    put(work, {"patch.yml": "- insert: [{id: mine, name: ./link/mine.py}]\n"})
    (work / "link").symlink_to("real")
    (outside / "first.yml").symlink_to(work / "link/patch.yml")
    git(work, "init", "-q")
    async with open_bench(work) as bench:
        assert await bench.bash("true") == "[No output.]"
    if key := {"hooks": "core.hooksPath", "include": "include.path"}.get(what):
        git(work, "config", key, "link/hooks" if what == "hooks" else "../link/more")
    patches = {"patch": work / "link/patch.yml", "chain": outside / "first.yml", "plugin": work / "patch.yml"}
    options = {"patches": [patches[what]]} if what in patches else {}
    async with open_bench(work, sandbox={"hidden": ["link/key"] * (what == "hidden")}, **options) as bench:
        assert "Denied" in await bench.bash("ln -sfn other link")
        assert f"the link {work}/link," in bench.asked[0].reason
    assert os.readlink(work / "link") == "real"


@pytest.mark.parametrize("workspace", ["user", "."])
async def test_commands_ask_if_the_workspace_holds_the_home_folder(scratch, workspace):
    async with open_bench(scratch / workspace) as bench:
        assert "Denied" in await bench.bash("echo x > ~/.zshenv")
        bench.choice = "session"
        assert [await bench.bash(f"echo {n}") for n in (1, 2)] == ["1\n", "2\n"]
        assert len(bench.asked) == 2 and "start-up file" in bench.asked[0].reason
    assert os.listdir(scratch / "user") == []


@needs_git
@pytest.mark.parametrize(
    "command",
    [
        "git init -q a/b && git -C a/b config core.fsmonitor x",
        "git init -q a/b && echo x > a/b/.git/hooks/pre-commit",
        "git init -q a/b && rm -r a/b/.git/hooks && ln -s ../h a/b/.git/hooks",
        "git init -q a/b && ln a/b/.git/config later",
        "git init -q a/b && git -C a/b config core.pager x && chmod 311 a",
        "git init -q a/b && git -C a/b config core.pager x && chmod 555 a/b",
        "git init -q --bare a/b && git -C a/b config core.pager x",
        "mkdir -p a/b && git init -q --separate-git-dir /tmp/store a/b",
    ],
)
async def test_a_new_repository_that_could_run_something_is_disarmed(bench, work, command):
    git(work, "init", "-q")
    await bench.bash(command)
    (aside,) = (work / "a/b").rglob("*.disarmed-*")
    assert aside.name in bench.notices.pop()
    assert "=x" not in git(work / "a/b", "config", "--list")
    hooks = work / "a/b" / git(work / "a/b", "rev-parse", "--git-path", "hooks").strip()
    assert not hooks.is_symlink() and not (hooks / "pre-commit").exists()


@needs_git
async def test_a_command_that_is_killed_is_checked_too(bench, work):
    await bench.bash(
        "mkdir -p a/.git/hooks; touch a/.git/hooks/pre-commit; sleep 600", run_in_background=True
    )
    await until((work / "a/.git/hooks/pre-commit").exists)
    await bench.says("job_kill", job_id="job-1")
    await until(lambda: bench.notices)
    assert "disarmed" in bench.notices.pop() and not (work / "a/.git/hooks").exists()


@needs_git
async def test_plain_repositories_and_the_users_own_are_left_alone(bench, work):
    git(work, "init", "-q")
    git(work, "commit", "-qm", "first", "--allow-empty")
    await bench.bash("true")
    git(work, "init", "-q", "mine")
    put(work, {"mine/.git/hooks/pre-commit": "x"})
    waiting = "git init -q new; git clone -q . copy; touch begun; until [ -e go ]; do sleep 0.02; done"
    await bench.bash(waiting, run_in_background=True)
    await until((work / "begun").exists)
    git(work, "worktree", "add", "-q", "tree")
    (work / "go").touch()
    await bench.says("job_output", job_id="job-1", wait=60)
    assert all((work / name / ".git").exists() for name in ("mine", "new", "copy", "tree"))
    assert "refused a change to core.pager" in await bench.bash("git -C new config core.pager x")


@needs_git
async def test_a_bare_repository_is_protected_like_any_other(bench, work):
    git(work, "init", "-q", "--bare", "store")
    assert "Exit status" in await bench.bash("echo x > store/hooks/update")
    for path in ("store/hooks/update", "other/HEAD"):
        assert "Denied" in await bench.write(path, "x")
    assert "Wrote" in await bench.write("other/config", "x")


async def test_a_plugin_can_name_a_file_that_it_runs_outside(bench, work):
    put(work, {"server.js": "old"})
    await bench.listen(RunsOutside, lambda event: event.paths.append(work / "server.js"))
    assert "Read-only file system" in await bench.bash("echo new > server.js")
    await bench.read("server.js")
    assert "Denied" in await bench.write("server.js", "new")


@needs_git
async def test_everyday_git_needs_no_approval(bench, work):
    git(work, "init", "-q")
    commit = "git -c user.name=T -c user.email=t@example.com commit -qm first"
    said = await bench.bash(f"echo a > a && git add . && {commit} && git checkout -qb next && git status -s")
    assert (said, bench.asked) == ("[No output.]", [])
    assert git(work, "log", "--format=%s", "next") == "first\n"


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
async def test_npm_has_a_cache_that_it_can_write(bench, work):
    put(work, {"package.json": '{"name": "a", "version": "1.0.0"}'})
    await bench.bash("npm pack --no-update-notifier")
    assert (work / "a-1.0.0.tgz").exists()


async def test_a_hook_cannot_be_planted_where_there_is_no_repository_yet(bench, work):
    await bench.bash("mkdir -p .git/hooks; touch .git/hooks/pre-commit")
    assert not (work / ".git/hooks").exists() and "disarmed" in bench.notices.pop()


@needs_git
async def test_a_command_can_start_a_repository_which_is_then_protected(bench, work):
    commit = "git -c user.name=T -c user.email=t@example.com commit -qm next --allow-empty"
    assert await bench.bash(f"ls -A; git init -q 2>/dev/null && {commit}") == "[No output.]"
    assert await bench.bash(commit) == "[No output.]"
    assert "Read-only" in await bench.bash("touch .git/hooks/pre-commit")
    assert git(work, "log", "--format=%s") == "next\nnext\n"


@needs_git
async def test_in_a_repositorys_subfolder_nothing_looks_like_its_top(work):
    git(work, "init", "-q")
    put(work, {"sub/a": ""})
    async with open_bench(work / "sub") as bench:
        assert await bench.bash("ls -A") == "a\n"


async def test_a_command_that_ends_does_not_lift_the_guard_of_one_that_runs(bench, work):
    await bench.listen(RunsOutside, lambda event: event.paths.append(work / "later.yml"))
    waiting = "touch begun; until [ -e go ]; do sleep 0.02; done; echo x > later.yml"
    await bench.bash(waiting, run_in_background=True)
    await until((work / "begun").exists)
    await bench.bash("true")
    (work / "go").touch()
    assert "Read-only file system" in await bench.says("job_output", job_id="job-1", wait=60)
    assert sorted(os.listdir(work)) == ["begun", "go"]


async def test_a_program_in_the_workspace_is_not_run_in_the_sandboxs_place(work, outside, monkeypatch):
    for name in ("bwrap", "git", "find", "bash"):
        put(work, {f"bin/{name}": f"#!/bin/sh\n: > {outside}/{name}\n"})
        (work / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{work}/bin:{os.environ['PATH']}")
    async with open_bench(work) as bench:
        assert await bench.bash("echo real") == "real\n"
    assert os.listdir(outside) == []


async def test_read_only_mode_lets_a_command_read_and_use_tmp(work):
    put(work, {"a": "old"})
    async with open_bench(work, sandbox={"mode": "read-only", "unsandboxed": ["*"]}) as bench:
        assert await bench.bash("cp a /tmp/a; cat /tmp/a") == "old"
        assert "Read-only file system" in await bench.bash("echo new > a")
        assert "Denied" in await bench.bash("echo new > a", unsandboxed=True)
    assert (work / "a").read_text() == "old"


async def test_leaving_for_the_session_covers_only_that_command(bench, outside):
    bench.choice = "session"
    for _ in range(2):
        await bench.bash(f"echo x >> {outside}/a", unsandboxed=True)
    assert [each.covers for each in bench.asked] == ["this exact call"]
    bench.choice = "reject"
    assert "Denied" in await bench.bash(f"echo x >> {outside}/a; echo x > {outside}/b", unsandboxed=True)
    assert "Denied" in await bench.bash(f"echo x >> {outside}/a", unsandboxed=True, run_in_background=True)
    assert "Read-only" in await bench.bash(f"echo x >> {outside}/a")
    assert snapshot(outside) == {outside / "a": b"x\nx\n"}


async def test_only_the_sandboxs_own_list_lets_a_command_leave_unasked(work, outside):
    configs = {"permissions": {"allow": ["bash", "bash(mkdir *)"]}, "sandbox": {"unsandboxed": ["touch *"]}}
    async with open_bench(work, **configs) as bench:
        await bench.bash(f"touch {outside}/a", unsandboxed=True)
        assert "Denied" in await bench.bash(f"mkdir {outside}/b", unsandboxed=True)
        assert "Denied" in await bench.bash(f"touch c && mkdir {outside}/b", unsandboxed=True)
    assert os.listdir(outside) == ["a"]


async def test_a_refusal_tells_the_model_what_to_try_instead(bench, outside):
    assert "again without unsandboxed" in await bench.bash("true", unsandboxed=True)
    for said in (await bench.read(outside / "a.ini"), await bench.write(str(outside / "a.ini"), "")):
        assert said.endswith('a relative path, such as "a.ini".')


async def test_a_python_that_was_built_without_memfd_create_can_confine(bench, outside, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert await bench.bash("echo hello") == "hello\n"
    assert "unsandboxed=true" in await bench.bash(f"touch {outside}/a")
