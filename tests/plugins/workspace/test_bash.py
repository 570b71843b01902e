"""`bash`, in the sandbox and out of it: output, and that no process is left behind."""

import itertools
import os
import shlex
import subprocess
import sys
import tracemalloc

import pytest
import trio

from snaffle.services.cards import TerminalCard
from tests.plugins.workspace.rig import needs_sandbox, open_bench, sleepers, until

_numbers = itertools.count()


@pytest.fixture(params=[pytest.param("workspace-write", marks=needs_sandbox), "full"])
def mode(request):
    return request.param


@pytest.fixture
async def bench(work, mode):
    async with open_bench(work, sandbox={"mode": mode}) as bench:
        yield bench


@pytest.fixture
def nap():
    """A time that only this test sleeps for."""
    return f"600.{os.getpid()}0{next(_numbers)}"


def family(nap):
    """Three sleepers: a child, one that ignores SIGTERM, and on Linux one in a session of its own."""
    detach = "setsid" if sys.platform == "linux" else ""
    return f"(trap '' TERM; sleep {nap}) & {detach} sleep {nap} & sleep {nap}"


async def test_output_status_and_card(bench, work):
    result = await bench.call("bash", command=(command := "pwd; echo 错误 >&2; exit 3"))
    assert result.card == TerminalCard(command, f"{work}\n错误\n", 3)
    assert await bench.bash(command) == f"{work}\n错误\n[Exit status 3.]"
    assert await bench.bash("cat") == "[No output.]"
    assert await bench.bash(r"printf 'a\xff'") == r"a\xff"
    assert await bench.bash("yes | head -1") == "y\n"
    assert "Exit status 137" in await bench.bash("kill -9 $$")
    assert bench.asked == []


async def test_a_command_that_cannot_be_run_says_why(bench):
    assert "NUL" in await bench.bash("echo \0")
    assert "too long" in await bench.bash("echo " + "x" * 3_000_000)
    assert "more than 0 seconds" in await bench.bash("true", timeout=0)


async def test_the_environment_has_no_credentials(bench, monkeypatch):
    for name in ("DEEPSEEK_API_KEY", "GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD"):
        monkeypatch.setenv(name, "made-up-0123456789")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:made-up-password@localhost/db")
    monkeypatch.setenv("ORDINARY", "made-up-setting")
    assert await bench.bash("env | grep made-up | cut -d= -f1") == "ORDINARY\n"


async def test_a_grandchild_that_holds_the_pipe_is_killed_and_hangs_nothing(bench, nap):
    assert await bench.bash(f"({family(nap)}) & sleep 0.2; echo done") == "done\n"
    assert not sleepers(nap)


async def test_a_timeout_kills_everything_and_keeps_the_output(bench, nap):
    said = await bench.bash(f"echo begun; {family(nap)}", timeout=2)
    assert "timed out after 2 s" in said and said.endswith("begun\n")
    await until(lambda: not sleepers(nap))


@pytest.mark.parametrize("how", ["stop", "bash", "shell"])
async def test_a_stop_or_an_unload_kills_everything(bench, nap, how):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bench.bash, family(nap))
        await until(lambda: len(sleepers(nap)) == 3)
        if how == "stop":
            nursery.cancel_scope.cancel()
        else:
            await next(each for each in bench.kernel.plugins() if each.name == how).unload()
    await until(lambda: not sleepers(nap))


async def test_killing_snaffle_kills_the_command(work, scratch, mode, nap):
    (patch := scratch / "patch.yml").write_text(f"- {{id: sandbox, config: {{mode: {mode}}}}}")
    arguments = ["tools", "call", "bash", f'{{"command": "{family(nap)}"}}', "--patch", patch]
    with subprocess.Popen([sys.executable, "-m", "snaffle", *arguments], cwd=work) as process:
        try:
            await until(lambda: len(sleepers(nap)) == 3)
        finally:
            process.kill()
    await until(lambda: not sleepers(nap))


async def test_a_background_command_can_be_read_and_killed(bench, nap):
    assert "job-1" in await bench.bash(f"echo ready; {family(nap)}", run_in_background=True)
    await until(lambda: len(sleepers(nap)) == 3)
    assert await bench.bash("echo meanwhile") == "meanwhile\n"
    assert "ready" in await bench.says("job_output", job_id="job-1")
    await bench.says("job_kill", job_id="job-1")
    await until(lambda: not sleepers(nap))


async def test_a_flood_of_output_keeps_both_ends_in_bounded_memory(bench):
    tracemalloc.start()
    try:
        said = await bench.bash(
            f"echo first; yes {shlex.quote('a line ' * 9)} | head -c 150000000; echo last"
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert said.startswith("first\n") and said.endswith("last\n") and len(said) <= 30_000
    assert peak < 40_000_000


async def test_endless_output_does_not_outlast_its_timeout(bench):
    assert "timed out" in await bench.bash("yes", timeout=0.3)
