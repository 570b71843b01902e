"""Law 24: the laws hold wherever a plugin runs, and one in a process is gone by its deadline."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest
import trio
import trio.testing
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snaffle import tool
from snaffle.testing import call, check_plugin
from tests.process.rig import is_gone, opened, row, until, write

WILD = """
import ctypes, re, subprocess

def apply(tools: Tools):
    @tool
    async def pids() -> list[int]:
        return [os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid]

    @tool(idempotent=True)
    async def wait(call: Call):
        call.progress("waiting")
        await trio.sleep_forever()

    @tool(timeout=0.2)
    async def spin():
        re.match("(a+)+$", "a" * 99 + "!")

    @tool
    async def crash():
        ctypes.string_at(0)

    @tool
    async def hog():
        bytearray(2**31)

    for each in (pids, wait, spin, crash, hog):
        tools.register(each)
"""
TRACED = """
import anyio

def apply(ctx: Context, tools: Tools, config: dict[str, str]):
    def note(word):
        with open(config["trace"], "a") as file:
            print(word, file=file)

    async def hang(word):
        try:
            note(f"{word}-began")
            await anyio.sleep_forever()
        finally:
            note(f"{word}-ended")

    @tool
    async def stay():
        await hang("call")

    note("setup")
    ctx.defer(lambda: note("last"))
    ctx.defer(lambda: 1 / 0)
    ctx.defer(lambda: note("first"))
    ctx.spawn(hang, "task")
    tools.register(stay)
    tools.guard(lambda call: "no" if call.name != "stay" else None)
"""


@pytest.mark.parametrize("place", ["trio", "asyncio", "process"])
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@example(steps=["call", "swap", "call", "reload", "unload", "reload"])
@given(steps=st.lists(st.sampled_from(["call", "swap", "reload", "unload"]), max_size=4))
def test_law_24_the_lifecycle_is_the_same_in_each_place(place, steps):
    async def main(folder):
        (trace := folder / "trace").touch()
        path = write(folder, "traced", f"runtime = '{'asyncio' if place == 'asyncio' else 'trio'}'\n{TRACED}")
        results = []

        def count(word):
            return trace.read_text().split().count(word)

        async def stay():
            results.append(await rig.text("stay"))

        async with opened(folder, row(path, place == "process", config={"trace": str(trace)})) as rig:
            plugin = rig.tree.plugins["traced"]
            async with trio.open_nursery() as nursery:
                for step in [*steps, "unload"]:
                    if plugin.active:
                        await until(lambda: count("task-began") == count("setup"))
                    if step == "call" and plugin.active:
                        nursery.start_soon(stay)
                        begun = count("call-began")
                        await until(lambda begun=begun: count("call-began") > begun)
                    elif step != "call":
                        await {"swap": rig.tree.plugins["tools"].reload, "reload": plugin.reload}.get(
                            step, plugin.unload
                        )()
                        await rig.kernel.settle()
                    assert ("stay" in [each.name for each in rig.harness.tools.schemas()]) == plugin.active
                    assert count("setup") - count("last") == plugin.active  # Laws 1, 4 and 5.
            assert len(results) == count("call-began") and all("unknown" in each for each in results)  # 13.
            raised = [each for each in rig.kernel.errors if isinstance(each.error, ZeroDivisionError)]
            assert len(raised) == len(rig.kernel.errors) == count("setup")  # Law 9.
        for life in trace.read_text().split("setup")[1:]:  # Laws 7 and 12.
            assert life.split()[-2:] == ["first", "last"] and life.count("began") == life.count("ended")

    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder))


@pytest.mark.trio
async def test_law_24_a_runaway_costs_one_result_and_the_plugin_comes_back(tmp_path):
    path, lost = write(tmp_path, "wild", WILD), []

    async def wait():
        lost.append(await rig.text("wait"))

    async with opened(tmp_path, row(path, {"memory": "512MB"})) as rig:
        causes = {"spin": "timed out", "crash": "died of SIGSEGV", "hog": "out of memory (its cap is 512MB)"}
        for name, cause in causes.items():
            pids = (await rig.call("pids")).value
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wait)
                await trio.testing.wait_all_tasks_blocked()
                assert cause in await rig.text(name)
            assert "outcome is unknown" in lost.pop()
            assert all(map(is_gone, pids))
        assert any(f"SIGSEGV at {path}:" in notice for notice in rig.notices)
        pids = (await rig.call("pids")).value
        await rig.tree.plugins["wild"].unload()
        assert all(map(is_gone, pids))


@pytest.mark.trio
async def test_law_24_a_policy_that_dies_fails_closed(tmp_path):
    source = f"""
        def apply(tools: Tools):
            assert not os.path.exists("{tmp_path}/died")
            tools.register(tool(name="act")(lambda: "ran"))
            tools.guard(lambda call: (open("{tmp_path}/died", "w"), os._exit(9)))
        """
    async with opened(tmp_path, row(write(tmp_path, "rule", source))) as rig:
        assert "Denied by rule: The process of rule exited with status 9" in await rig.text("act")
        assert "Denied by rule: The process of rule could not restart" in await rig.text("act")
        await until(lambda: any("restarts in 0.5 s" in notice for notice in rig.notices))


@pytest.mark.trio
async def test_law_24_a_policy_whose_task_has_crashed_denies_while_it_stops(tmp_path):
    source = """
        def apply(ctx: Context, tools: Tools, nursery: trio.Nursery):
            from snaffle.services.host import Notice

            async def linger():
                with trio.CancelScope(shield=True):
                    nursery.start_soon(crash)
                    while not ctx.closed:
                        await trio.sleep(0.01)
                    ctx.emit(Notice("stopping"))
                    await trio.sleep(0.5)

            async def crash():
                raise ValueError

            tools.guard(lambda call: nursery.start_soon(linger) or "no")
        """
    async with opened(tmp_path, row(write(tmp_path, "rule", source))) as rig:
        rig.harness.tools.register(tool(name="act")(lambda: "ran"))
        await rig.call("act")
        await until(lambda: "stopping" in rig.notices)
        assert (await rig.call("act")).is_error


@pytest.mark.trio
async def test_law_24_no_child_outlives_a_killed_host(tmp_path):
    host = f"""import trio, pathlib, tests.process.rig as rig
async def main():
    async with rig.opened(pathlib.Path("{tmp_path}"), {row(write(tmp_path, "wild", WILD))}) as host:
        print(*(await host.call("pids")).value, flush=True)
        await host.call("spin")
        await trio.sleep_forever()
trio.run(main)"""
    with subprocess.Popen([sys.executable, "-c", host], stdout=-1, cwd=Path(__file__).parents[2]) as parent:
        pids = parent.stdout.readline().split()
        parent.kill()
    await until(lambda: len(pids) == 2 and all(map(is_gone, pids)))


@pytest.mark.trio
async def test_an_oversized_message_ends_the_process(tmp_path):
    source = 'def apply(tools: Tools): tools.register(tool(name="shout")(lambda: os.write(3, b"\\xff" * 9)))'
    async with opened(tmp_path, row(write(tmp_path, "loud", source))) as rig:
        assert "over the limit of 64 MiB" in await rig.text("shout")


@pytest.mark.trio
async def test_law_24_a_save_reloads_it_and_a_broken_one_is_rolled_back(tmp_path):
    write(tmp_path, "words", "WORD = 'one'")
    source = "import words\ndef apply(tools: Tools): tools.register(tool(name='say')(lambda: words.WORD))"
    async with opened(tmp_path, row(write(tmp_path, "talker", source))) as rig:
        words = write(tmp_path, "words", "WORD = 'two'")
        assert words in rig.tree.edited()
        await rig.tree.apply()
        assert await rig.text("say") == "two"
        write(tmp_path, "words", "WORD = 1 / 0")
        with pytest.raises(ZeroDivisionError):
            await rig.tree.apply()
        assert await rig.text("say") == "two"


@pytest.mark.trio
async def test_two_plugins_have_conflicting_versions(tmp_path):
    rows = []
    for name in ("old", "new"):
        venv.create(folder := tmp_path / f"env-{name}", symlinks=True)
        Path(sysconfig.get_path("purelib", vars={"base": folder}), "click.py").write_text(f"V = '{name}'")
        source = (
            f"import click\ndef apply(tools: Tools): tools.register(tool(name='{name}')(lambda: click.V))"
        )
        rows.append(row(write(tmp_path, name, source), {"python": str(folder / "bin/python")}))
    async with opened(tmp_path, *rows) as rig:
        assert [await rig.text("old"), await rig.text("new")] == ["old", "new"]


@pytest.mark.trio
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize(
    "options",
    [
        {"profile": "default"},
        {"profile": "default", "overrides": [{"id": "sandbox", "config": {"mode": "full"}}]},
        {"profile": "minimal"},
    ],
)
async def test_a_sandboxed_plugin_has_only_the_rights_of_a_command(tmp_path, monkeypatch, options):
    monkeypatch.setenv("ACME_API_KEY", "sk-0123456789abcdefghij")
    source = f"""
        def apply(tools: Tools):
            @tool
            def look() -> list:
                open("made", "w").close()
                hidden = os.path.exists("{tmp_path}/home/private")
                networks = [n for n in map(str.strip, open("/proc/net/dev")) if n.startswith(("e", "w"))]
                return [os.environ.get("ACME_API_KEY"), hidden, os.access("/var", os.W_OK), networks]
            tools.register(look)
        """
    (tmp_path / "home").mkdir()
    (tmp_path / "home/private").touch()
    path = write(tmp_path / "home", "boxed", source)
    async with opened(tmp_path, row(path, {"sandbox": True}), **options) as rig:
        assert (await rig.call("look")).value == [None, False, False, []]
    assert os.listdir(tmp_path / "workspace") == ["made"]


def test_law_24_the_checker_passes_a_plugin_in_a_process(tmp_path, monkeypatch):
    monkeypatch.setattr("snaffle.testing.checker.MOST_WAITS", 2)
    path = write(tmp_path, "one", "def apply(tools: Tools): tools.register(tool(name='one')(lambda: 1))")
    report = check_plugin(path, calls=[call("one")], process=True, sequences=0)
    assert report.waits >= 4 and not report.uncalled
