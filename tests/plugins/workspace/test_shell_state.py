"""What lasts from one command to the next: the shell's folder, and the terminals of jobs."""

import os
import shlex
import sys

import pytest

from snaffle.cli.cards import headline
from snaffle.services.cards import TerminalCard
from snaffle.services.jobs import Jobs
from snaffle.services.modes import Modes
from snaffle.testing import call
from tests.plugins.core.tools.rig import text
from tests.plugins.workspace.rig import git, needs_git, needs_sandbox, open_bench, put, sleepers, until

pytestmark = needs_sandbox

PYTHON = shlex.quote(os.path.realpath(sys.executable))


@pytest.mark.parametrize("mode", ["workspace-write", "full"])
async def test_each_session_keeps_its_folder_also_when_its_agent_is_closed(work, mode):
    (work / "a b").mkdir()
    async with open_bench(work, sandbox={"mode": mode}) as bench:
        _, second = await bench.turn([call("bash", command="cd 'a b'; exit 3"), call("bash", command="pwd")])
        assert text(second) == f"{work}/a b\n[The shell is in a b.]"
        assert headline(second.card) == "a b $ pwd"
        await bench.agent.aclose()
        session, bench.agent = bench.agent.id, await bench.harness.agent()
        assert await bench.bash("pwd") == f"{work}\n"
        bench.agent = await bench.harness.agent(session=session)
        assert await bench.bash("pwd; cd ..") == f"{work}/a b\n[The shell is in the workspace.]"
        assert await bench.bash("pwd") == f"{work}\n"


async def test_keeping_the_folder_does_not_show_in_a_command(bench, work):
    (work / "a").mkdir()
    said = await bench.bash("echo $# $0; echo b >&2; set -x; cd a")
    assert said == "0 bash\nb\n++ cd a\n[The shell is in a.]"


async def test_a_job_starts_in_the_folder_and_does_not_move_it(bench, work):
    await bench.bash("mkdir a; cd a")
    await bench.bash("pwd; cd /", run_in_background=True)
    assert f"{work}/a\n" in await bench.says("job_output", job_id="job-1", wait=60)
    assert (await bench.bash("pwd")).startswith(f"{work}/a\n")


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("job", [{}, {"run_in_background": True, "terminal": True}])
async def test_nothing_runs_if_the_folder_is_gone(bench, work, linked, job):
    await bench.bash("mkdir a b; cd a")
    (work / "a").rmdir()
    if linked:
        (work / "a").symlink_to("b")
    said = await bench.bash("touch x", **job)
    said = await bench.says("job_output", job_id="job-1", wait=60) if job else said
    assert "folder a is gone, so nothing ran" in said and not list(work.rglob("x"))
    assert await bench.bash("pwd") == f"{work}\n"


async def test_a_command_that_removes_its_folder_ends_in_the_workspace(bench):
    await bench.bash("mkdir a; cd a")
    assert (await bench.bash("rmdir ../a")).endswith("[The shell is in the workspace.]")


async def test_a_rule_allows_a_command_in_another_folder_only_with_the_way_there(work):
    rules = {"sandbox": {"unsandboxed": ["ls *", "cd b"]}, "permissions": {"deny": ["bash(rm *)"]}}
    async with open_bench(work, **rules) as bench:
        await bench.bash("mkdir b /tmp/a; touch /tmp/a/mine; cd /tmp/a")
        assert "Denied" in await bench.bash("rm mine")
        bench.choice = "session"
        assert (await bench.bash("ls", unsandboxed=True)).startswith("mine\n")
        [request] = bench.asked
        assert request.card.folder.endswith("/a") and request.card.folder in request.reason
        await bench.bash(f"cd {work}/b")
        await bench.bash("ls", unsandboxed=True)
        assert len(bench.asked) == 1


async def open_terminal(bench, command, prompt, **more):
    await bench.bash(command, run_in_background=True, terminal=True, **more)
    job = bench.kernel.get(Jobs).of(bench.agent)[-1]
    await until(lambda: prompt in job.call.trace.output.read()[1])
    return lambda line, **options: bench.bash(line, job_id=job.id, **options)


@pytest.mark.parametrize("mode", ["workspace-write", "full"])
async def test_a_python_repl_takes_input(work, outside, mode):
    async with open_bench(work, sandbox={"mode": mode}) as bench:
        send = await open_terminal(bench, f"{PYTHON} -qi", ">>>")
        assert await send("6 * 7") == ">>> 6 * 7\n42\n>>> "
        assert ("Read-only" in await send(f"open('{outside}/a', 'w')")) == (mode != "full")
        assert "No prompt yet" in await send("import os; os.system('sleep 917')", timeout=0.01)
        await until(lambda: sleepers("917"))
        assert (await send("^C")).endswith(">>> ")
        assert (await send("^D")).endswith("[job-1 has ended.]")
        assert "has ended, so nothing was typed" in await send("1")


async def test_pdb_takes_input_and_is_killed_with_its_job(bench, work):
    put(work, {"a.py": "import os\nx = 41\nbreakpoint()\nx += 1\nos.system('sleep 918')\n"})
    send = await open_terminal(bench, f"{PYTHON} a.py", "(Pdb)")
    assert await send("p x") == "(Pdb) p x\n41\n(Pdb) "
    await send("c", timeout=0.01)
    await until(lambda: sleepers("918"))
    await bench.says("job_kill", job_id="job-1")
    await until(lambda: not sleepers("918"))


async def test_a_terminals_job_ends_with_its_command(bench):
    command = "nohup sleep 919 2>/dev/null & echo bye >/dev/tty; exit 4"
    await bench.bash(command, run_in_background=True, terminal=True)
    assert "bye\n[Exit status 4.]" in await bench.says("job_output", job_id="job-1", wait=60)


async def test_input_passes_the_rules_as_a_command_does(work):
    put(work, {"a": ""})
    async with open_bench(work, permissions={"deny": ["bash(rm *)"]}) as bench:
        send = await open_terminal(bench, "PS1='ready ' sh -i", "ready")
        assert "Denied" in await send("rm a")
        assert "Denied" in await send("r\\")
        assert "control characters" in await send("rx\x7fm a")
        assert "at most 4000 bytes" in await send("x" * 4000)
        assert "no job" in await bench.bash("ls", job_id="job-9")
        assert "run_in_background" in await bench.bash("ls", terminal=True)
    assert (work / "a").exists()


async def test_input_for_a_job_outside_the_sandbox_asks_each_time(work):
    async with open_bench(work, sandbox={"unsandboxed": ["cat *", "cat"]}) as bench:
        send = await open_terminal(bench, "cat", "", unsandboxed=True)
        assert not bench.asked and "Denied" in await send("cat a")
        assert bench.asked[0].card == TerminalCard("cat a", job="job-1 (cat)")


async def test_a_job_that_may_write_takes_no_input_in_plan_mode(bench, work):
    send = await open_terminal(bench, "PS1='ready ' sh -i", "ready")
    await bench.kernel.get(Modes).set(bench.agent, "plan")
    assert "allows more than this one" in await send("touch a")


@needs_git
@pytest.mark.parametrize(
    "command",
    ["git switch other", "cd sub && git checkout -q other 2>&1", "git merge other", "git cherry-pick other"],
)
async def test_a_checkout_that_has_to_change_a_protected_file_does_not_start(bench, work, command):
    git(work, "init", "-q", "-b", "main")
    git(work, "config", "core.hooksPath", "hooks")
    for branch, files in {"main": ["hooks/h", "sub/a"], "plain": ["sub/a"], "other": ["hooks/h"]}.items():
        git(work, "switch", "-qC", branch)
        put(work, dict.fromkeys(files, branch))
        git(work, "add", ".")
        git(work, "commit", "-qm", branch)
    git(work, "switch", "-q", "main")
    said = await bench.bash(command)
    assert "hooks/h" in said and "unsandboxed=true" in said
    assert git(work, "status", "-sb") == "## main\n" and (work / "sub/a").read_text() == "main"
    assert "Switched" in await bench.bash("git switch plain")
