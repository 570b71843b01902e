"""A loop is warned and then stopped. Work that moves on, or that waits, is left alone."""

import itertools

import pytest
import trio

from snaffle import Call, ToolError, tool
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text

QUICK = {"warn": 3, "stop": 5, "pause": 60}
act, _ = recorder()


@tool
async def nap() -> str:
    await trio.sleep(0.02)
    return "Slept."


@tool
async def fail() -> str:
    raise ToolError("No.")


def warned(results):
    return ["same result" in text(result) for result in results]


async def test_a_loop_is_warned_and_then_stopped_and_the_next_turn_starts_afresh():
    async with open_rig(act, repeated_results={"pause": 60}) as rig:
        for _ in range(2):
            assert warned(await rig.turn(*[call("act")] * 30)) == [False] * 5 + [True] * 15
            assert rig.reply.reason == "stopped" and "act 20 times with the same result" in rig.reply.detail


@pytest.mark.parametrize("other", [call("act", what="else"), call("fail")])
async def test_a_loop_of_two_calls_is_a_loop(other):
    async with open_rig(act, fail, repeated_results=QUICK) as rig:
        assert any(warned(await rig.turn(*[call("act"), other] * 10)))
        assert rig.reply.reason == "stopped"


async def test_repeats_in_one_step_count_once():
    async with open_rig(act, repeated_results=QUICK) as rig:
        assert not any(warned(await rig.turn([call("act")] * 10)))


async def test_a_check_after_each_new_change_is_no_loop():
    script = [each for n in range(10) for each in (call("act", what=f"edit {n}"), call("act", what="test"))]
    async with open_rig(act, repeated_results=QUICK) as rig:
        assert not any(warned(await rig.turn(*script))) and rig.reply.reason == "completed"


async def test_a_result_that_changes_is_no_loop():
    numbers = itertools.count()
    async with open_rig(tool(name="tick")(lambda: next(numbers) // 2), repeated_results=QUICK) as rig:
        assert not any(warned(await rig.turn(*[call("tick")] * 12)))


@pytest.mark.parametrize("script", [[call("nap")], [call("act"), call("nap")]])
@pytest.mark.parametrize(("patience", "reason"), [(1800, "completed"), (0, "stopped")])
async def test_polling_with_a_pause_goes_on_until_patience_ends(script, patience, reason):
    async with open_rig(act, nap, repeated_results=QUICK | {"pause": 0.01, "patience": patience}) as rig:
        assert any(warned(await rig.turn(*script * 8))) == (reason == "stopped")
        assert rig.reply.reason == reason


async def test_a_running_job_can_be_polled_and_its_output_is_as_a_terminal_shows_it():
    @tool(background=True)
    async def serve(call: Call) -> str:
        call.progress("\x1b[32m10%\r99%\x1b[0m\n")
        await trio.sleep_forever()

    async with open_rig(serve, repeated_results=QUICK) as rig:
        polls = [call("job_output", job_id="job-1", wait=0.01)] * 8
        results = await rig.turn(call("serve", run_in_background=True), *polls)
        assert not any(warned(results)) and rig.reply.reason == "completed"
        assert "job-1 (serve) is running.\n99%\n" in map(text, results)
