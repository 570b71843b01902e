"""What is checked of a plugin in a process, and when."""

from functools import partial

import pytest
import trio

from snaffle.kernel import ConfigError, Stuck
from snaffle.kernel.tree import Program
from snaffle.services.log import ToolCalled, ToolResult
from snaffle.services.processes import Processes
from snaffle.testing import call
from tests.process.rig import opened, row, until, write

PID = "def apply(tools: Tools, config: dict[str, int]): tools.register(tool(name='pid')(lambda: os.getpid()))"


@pytest.mark.trio
async def test_law_18_wrong_code_or_config_is_found_while_the_old_process_still_runs(tmp_path):
    path = write(tmp_path, "one", PID)
    (patch := tmp_path / "patch.yml").write_text("- insert: [{id: one, name: ./one.py, process: true}]")
    async with opened(tmp_path, patches=[patch]) as rig:
        pid = await rig.text("pid")
        with pytest.raises(ConfigError, match="expected a whole number"):
            await rig.tree.edit("one", config={"size": "big"})
        patch.write_text(patch.read_text().replace("true", "true, config: {size: big}"))
        with pytest.raises(ConfigError, match=r"patch.yml:1: .*expected a whole number"):
            await rig.tree.apply()
        path.write_text("def apply(:")
        with pytest.raises(Exception, match="invalid syntax"):
            await rig.tree.apply()
        assert await rig.text("pid") == pid


@pytest.mark.trio
async def test_a_sandbox_row_that_is_off_is_not_stood_in_for(tmp_path):
    boxed, off = row(write(tmp_path, "one", PID), {"sandbox": True}), {"id": "sandbox", "disabled": True}
    with pytest.raises(ConfigError, match="cannot be confined"):
        async with opened(tmp_path, boxed, {**off, "name": "snaffle.plugins.workspace.sandbox"}):
            pass


@pytest.mark.trio
async def test_a_slow_start_of_tools_alone_holds_up_no_call_and_has_a_deadline(tmp_path):
    source = (
        f"async def apply(tools: Tools):\n  open('{tmp_path}/began', 'w').close()\n  await trio.sleep(999)"
    )
    program = Program(write(tmp_path, "slow", source))
    async with opened(tmp_path, row(write(tmp_path, "one", PID), False)) as rig:
        stand_in = rig.kernel.get(Processes).stand_in
        plugin = rig.kernel.plugin(stand_in(program, kinds=["tool"]), name="slow")
        await until((tmp_path / "began").exists)
        with trio.fail_after(10):
            assert not (await rig.call("pid")).is_error
        assert not plugin.active
        await plugin.unload()
        with pytest.raises(Stuck, match=r"slow did not start within 0.1 s"):
            await rig.kernel.load(stand_in(program, kinds=["tool"], timeout=0.1), name="slow")


@pytest.mark.trio
@pytest.mark.parametrize("slow", ["section", "card", "timeout"])
async def test_the_host_goes_on_while_it_waits_for_a_plain_function(tmp_path, monkeypatch, slow):
    """The function answers only once the host's loop has seen it begin."""
    monkeypatch.setattr("snaffle.process.stand_in.BRIEFLY", 30)
    source = f"""
        import time
        from snaffle.services.cards import GenericCard
        from snaffle.services.prompt import Prompt

        def answer(name, value):
            while name == "{slow}" and not os.path.exists("{tmp_path}/go"):
                open("{tmp_path}/began", "w").close()
                time.sleep(0.01)
            return value

        def apply(tools: Tools, prompt: Prompt):
            prompt.section("made", lambda agent: answer("section", "Made over there."))

            @tool(
                present_call=lambda _: answer("card", GenericCard("Napping")),
                timeout=lambda _: answer("timeout", 0.01),
            )
            async def nap() -> None:
                await trio.sleep_forever()

            tools.register(nap)
        """
    async with opened(tmp_path, row(write(tmp_path, "slow", source))) as rig:
        rig.model.script[:], events = [call("nap"), "Done."], []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial((await rig.harness.agent()).run, "Nap.", on_event=events.append))
            await until((tmp_path / "began").exists)
            (tmp_path / "go").touch()
        assert "Made over there." in rig.model.requests[0].system
        assert [event.card.title for event in events if isinstance(event, ToolCalled)] == ["Napping"]
        [result] = [event for event in events if isinstance(event, ToolResult)]
        assert "timed out after 0.01 s" in result.content[0].text


def test_the_command_finds_a_leak_inside_the_process(tmp_path, snaffle):
    path = write(tmp_path, "leaky", "import logging\ndef apply(): logging.root.addHandler(logging.Handler())")
    done = snaffle("plugins", "check", path, "--process", "--sequences", "0", "--profile", "none")
    assert done.returncode == 1, done.stderr
    assert "leaked" in done.stdout and "handler" in done.stdout and "after these steps" in done.stdout
