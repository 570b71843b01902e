"""A protection holds for a command's whole life, and ordinary work succeeds under it."""

import os
import subprocess
from pathlib import Path

import pytest
import trio

from snaffle.plugins.workspace.shell.warden import landlock
from snaffle.services.sessions import Sessions
from tests.plugins.workspace.rig import git, needs_git, needs_sandbox, open_bench, put, until

pytestmark = needs_sandbox
needs_landlock = pytest.mark.skipif(not landlock.guards_sockets(), reason="needs Landlock of Linux 7.1")


async def start(bench, work, then="true"):
    waiting = f"touch begun; until [ -e go ]; do sleep 0.02; done; {then}"
    await bench.bash(waiting, run_in_background=True)
    await until((work / "begun").exists)


async def end(bench):
    return await bench.says("job_output", job_id="job-1", wait=60)


@needs_git
@pytest.mark.parametrize(
    "change",
    ["git config pull.rebase true", "sed -i s/a/b/ .env", "mv .env old; echo a > .env", "echo a > later"],
)
async def test_a_command_ends_when_a_protection_drops(work, change):
    git(work, "init", "-q")
    put(work, {".env": "a"})
    async with open_bench(work, sandbox={"hidden": [".env", "later"]}) as bench:
        await start(bench, work)
        await trio.run_process(change, shell=True, cwd=work)
        assert "The sandbox ended this command" in await end(bench)


@needs_landlock
async def test_credentials_that_are_saved_during_a_command_stay_hidden(bench, scratch, work):
    put(home := scratch / "user", {".git-credentials": "old", "plain": "plain\n"})
    await start(bench, work, "cat ~/.git-credentials ~/.aws/credentials ~/plain")
    put(home, {"new": "needle", ".aws/credentials": "needle"})
    (home / "new").rename(home / ".git-credentials")
    (work / "go").touch()
    said = await end(bench)
    assert "needle" not in said and "plain\n" in said


@needs_git
@pytest.mark.parametrize(
    "change", ["mv lib new", "mv ../outside/lib new", "cp -r lib new", "git init -q new; cp -r lib/.git new"]
)
async def test_a_repository_that_the_user_makes_or_moves_is_never_altered(bench, work, outside, change):
    for folder in (work, outside):
        git(folder, "init", "-q", "lib")
        git(folder / "lib", "config", "core.pager", "mine")
        put(folder, {"lib/.git/hooks/pre-commit": "true"})
    await start(bench, work)
    await trio.run_process(change, shell=True, cwd=work)
    assert "The sandbox ended this command" in await end(bench)
    assert git(work / "new", "config", "core.pager") == "mine\n"
    assert (work / "new/.git/hooks/pre-commit").exists()


@needs_git
@pytest.mark.parametrize("how", ["mv /tmp/a/.git b", "mv /tmp/a a2 && mv a2/.git b", "cp -r /tmp/a/.git b"])
async def test_a_repository_that_a_command_brings_in_is_disarmed(bench, work, how):
    await bench.bash(f"git init -q /tmp/a; git -C /tmp/a config core.pager x; mkdir b; {how}")
    assert "disarmed" in bench.notices.pop() and "=x" not in git(work / "b", "config", "--list")


@needs_git
async def test_a_repository_that_is_put_together_over_several_commands_is_disarmed(bench, work):
    await bench.bash("mkdir -p a/refs a/objects; mv a b")
    await bench.bash("echo 'ref: refs/heads/main' > b/HEAD; git config -f b/config core.pager x")
    assert "disarmed" in bench.notices.pop() and not (work / "b/HEAD").exists()


@needs_git
async def test_a_git_file_cannot_name_a_repository_in_the_sessions_tmp(bench, work):
    tmp = Path((await bench.write("/tmp/a", "")).removeprefix("Wrote ")).parent
    await bench.bash(f"git init -q --bare /tmp/store; mkdir a; echo gitdir: {tmp}/store > a/.git")
    assert "disarmed" in bench.notices.pop() and not (work / "a/.git").exists()


@needs_git
async def test_a_command_cannot_use_what_the_warden_has_open(clone, bench, work):
    before = (work / ".git/config").read_text()
    await bench.bash("for n in $(seq 3 99); do echo '#' >> /proc/1/fd/$n; done 2>/dev/null")
    assert (work / ".git/config").read_text() == before


@pytest.fixture
def clone(scratch, work, outside):
    put(scratch, {"user/.gitconfig": "[user]\nname = T\nemail = t@example.com\n", "outside/sub/a": "a"})
    git(outside, "init", "-q", "-b", "main")
    git(outside, "add", ".")
    git(outside, "commit", "-qm", "first")
    git(outside, "branch", "feature")
    git(work, "clone", "-q", outside, ".")


@needs_git
async def test_a_command_commits_in_a_project_that_it_made(clone, bench, work):
    await bench.bash("git init -q project; echo a > project/a")
    command = "(cd project && git config user.name Me && git add . && git commit -qm made)"
    assert await bench.bash(command) == "[No output.]"
    assert git(work / "project", "log", "--format=%s by %an") == "made by Me\n"


@needs_git
async def test_a_checkout_sets_its_upstream_and_leaves_a_job_guarded(clone, bench, work):
    await start(bench, work, "echo x >> .git/config")
    assert await bench.bash("git checkout -q feature && git branch -m renamed") == "[No output.]"
    assert git(work, "rev-parse", "--abbrev-ref", "renamed@{u}") == "origin/feature\n"
    (work / "go").touch()
    assert "Read-only file system" in await end(bench)


@needs_git
@pytest.mark.parametrize("setting", ["core.hooksPath h", "remote.origin.url ../x", "branch.main.remote ../x"])
async def test_a_setting_that_matters_is_refused_and_the_command_fails(clone, bench, work, setting):
    before = (work / ".git/config").read_text()
    said = await bench.bash(f"git config {setting} 2>/dev/null; true")
    assert "refused a change" in said and "Exit status 1" in said
    assert (work / ".git/config").read_text() == before and not (work / ".git/config.lock").exists()


@needs_git
@pytest.mark.parametrize(
    ("workspace", "place"),
    [("work/sub", "."), ("tree", "."), ("work", "inner"), ("work", "lib"), ("work/lib", ".")],
)
async def test_commits_work_in_subfolders_worktrees_and_submodules(
    clone, scratch, work, outside, workspace, place
):
    git(work, "worktree", "add", "-q", "../tree")
    git(work, "worktree", "add", "-q", "inner")
    git(work, "-c", "protocol.file.allow=always", "submodule", "add", "-q", outside, "lib")
    async with open_bench(scratch / workspace) as bench:
        assert (
            await bench.bash(f"(cd {place}; echo b > b; git add b && git commit -qm next)") == "[No output.]"
        )
        for name in ("hooks/pre-commit", "config", "config.worktree", "commondir"):
            assert "Read-only" in await bench.bash(
                f"(cd {place}; echo x >> $(git rev-parse --git-path {name}))"
            )
    assert git(scratch / workspace / place, "log", "-1", "--format=%s") == "next\n"


@needs_git
async def test_in_a_subfolder_git_does_not_half_change_the_whole_tree(clone, work):
    async with open_bench(work / "sub") as bench:
        assert "unsandboxed=true" in await bench.bash("git checkout feature")
        assert git(work, "branch", "--show-current") == "main\n"
        assert "Switched" in await bench.bash("git checkout -- a; git checkout -b mine")


@needs_git
async def test_a_git_file_does_not_open_another_repository(clone, scratch, outside):
    put(scratch, {"other/.git": f"gitdir: {outside}/.git\n"})
    async with open_bench(scratch / "other") as bench:
        assert "Read-only" in await bench.bash("git branch planted")


@needs_git
async def test_several_harnesses_share_a_repository(work):
    async def use():
        async with open_bench(work) as bench:
            for _ in range(8):
                assert await bench.bash("true") == "[No output.]"

    git(work, "init", "-q")
    before = sorted(os.listdir(work / ".git"))
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(use)
    assert sorted(os.listdir(work / ".git")) == before


async def test_folders_are_made_and_moved_as_they_are_outside(bench, work, outside):
    script = (
        "umask 027; mkdir -p a/b/ é; mkdir a; mkdir no/x; mkdir ''; touch f; mv f a/b/; mv a/ c; mv -T é c;"
        " mv c c/b; ln -s c l; mkdir l/d; mv l m; mkdir /proc/self/cwd/p; find . -printf '%p %m\\n' | sort -r"
    )
    os.chmod(outside, os.stat(work).st_mode)
    ran = await trio.run_process(
        ["bash", "-c", script], cwd=outside, capture_stdout=True, stderr=subprocess.STDOUT
    )
    assert await bench.bash(script) == ran.stdout.decode()


async def test_the_file_tools_and_commands_share_a_tmp_that_ends_with_the_session(bench):
    said = await bench.write("/tmp/notes/a", "old\n")
    real = Path(said.removeprefix("Wrote ").rstrip("."))
    assert (
        await bench.bash(f"cat /tmp/notes/a {real}; echo new > /tmp/b; ln -s /tmp/b /tmp/c") == "old\nold\n"
    )
    assert (await bench.read("/tmp/c"), bench.asked) == ("1\tnew", [])
    assert (await bench.says("grep", pattern="new", path="/tmp")).endswith("/b:1:new")
    await bench.bash("ln -s ~/.ssh /tmp/keys")
    assert "is hidden" in await bench.read("/tmp/keys/id")
    await bench.turn()
    await bench.agent.aclose()
    bench.agent = await bench.harness.agent(session=bench.agent.id)
    assert await bench.bash("cat /tmp/b") == "new\n"
    await bench.agent.aclose()
    await bench.kernel.get(Sessions).delete(bench.agent.id)
    await until(lambda: not real.parent.parent.exists())


async def test_a_tmp_is_freed_when_the_harness_closes(work):
    async with open_bench(work) as bench:
        real = Path((await bench.write("/tmp/a", "")).removeprefix("Wrote ").rstrip("."))
        assert real.exists()
    assert not real.parent.parent.exists()


async def test_sign_ins_stay_hidden_when_a_link_keeps_them_elsewhere(bench, scratch, work):
    put(work, {"tokens/server.json": "needle"})
    (scratch / "state/mcp-oauth").symlink_to(work / "tokens")
    assert "is hidden" in await bench.read("tokens/server.json")


@needs_git
@pytest.mark.parametrize(
    "change", ["mv lib deep/lib", "mv lib/.git deep", "cp -r lib deep", "mv ../outside/stray deep"]
)
async def test_a_git_file_that_the_user_moves_so_that_it_dangles_is_not_altered(
    clone, bench, work, outside, change
):
    git(work, "-c", "protocol.file.allow=always", "submodule", "add", "-q", outside, "lib")
    put(outside, {"stray/.git": "gitdir: ../store\n"})
    (work / "deep").mkdir()
    await start(bench, work)
    await trio.run_process(f"{change}; touch go", shell=True, cwd=work)
    await end(bench)
    assert [path.name for path in (work / "deep").rglob(".git*")] == [".git"]


@needs_git
async def test_a_command_cannot_bring_a_dangling_git_file_to_life(bench, work):
    await bench.bash("mkdir -p a/b c; echo gitdir: ../.git/modules/b > a/b/.git; echo gitdir: ../d > c/.git")
    assert "c/.git appeared" in bench.notices.pop()
    await bench.bash("git init -q a; git init -q --bare a/.git/modules/b")
    assert "modules appeared" in bench.notices.pop()


async def test_a_command_with_no_network_gets_no_proxy_password(bench, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://ada:made-up-9876@127.0.0.1:9")
    assert await bench.bash("cat /proc/*/environ 2>/dev/null | grep -c 'made-u[p]'; true") == "0\n"


async def test_a_blocked_bubblewrap_is_explained(work, tmp_path, monkeypatch):
    put(tmp_path, {"bin/bwrap": "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"})
    (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    async with open_bench(work) as bench:
        assert "Denied" in await bench.bash("true")
        assert "AppArmor" in bench.asked[0].reason and "--security-opt" in bench.asked[0].reason


async def test_a_command_cannot_save_a_placeholder(bench, work):
    assert "not shown" in await bench.bash("echo 'a [… 12 more characters]' > a")
    assert os.listdir(work) == []
