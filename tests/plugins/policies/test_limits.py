import re

import pytest

from snaffle import Image, Text, ToolError, tool
from snaffle.plugins.policies import result_limits
from snaffle.services.cards import TerminalCard
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text

LONG = "".join(f"行 {number}\n" for number in range(20_000))


@tool(present_result=lambda arguments, value: TerminalCard("dump", value))
async def dump() -> str:
    return LONG


@pytest.mark.parametrize("part", [7001, 500_000])
async def test_a_long_result_is_cut_and_can_be_read_whole_even_after_a_resume(monkeypatch, part):
    monkeypatch.setattr(result_limits, "_PART", part)
    async with open_rig(dump) as rig:
        assert rig.offered() == ["dump"]
        rig.tools.restrict(rig.agent, ["dump"])
        [result] = await rig.turn(call("dump"))
        said = text(result)
        assert len(said) <= 30_000 and len(result.card.output) < 31_000
        assert said.startswith("行 0\n") and said.endswith("行 19999\n")
        assert 'read_result(id="result-1"' in said
        assert rig.offered() == ["dump", "read_result"]
        assert rig.offered(await rig.harness.agent()) == ["dump"]

        await rig.agent.aclose()
        rig.agent = await rig.harness.agent(session=rig.agent.id)
        whole = ""
        while len(whole) < len(LONG):
            page = await rig.says("read_result", id="result-1", offset=len(whole))
            whole += re.sub(r"\n\[\d+ more characters.*\]$", "", page)
        assert whole == LONG
        assert "past the end" in await rig.says("read_result", id="result-1", offset=len(LONG))
        assert "no such result" in await rig.says("read_result", id="result-2")


async def test_past_the_most_that_is_kept_the_middle_is_lost_and_says_so(monkeypatch):
    monkeypatch.setattr(result_limits, "MAX_KEPT", 2000)
    monkeypatch.setattr(result_limits, "_PART", 300)
    async with open_rig(dump) as rig:
        await rig.turn(call("dump"))
        gap = f"[{len(LONG) - 2000} of {len(LONG)} characters are left out here. They were not kept.]"
        assert await rig.says("read_result", id="result-1") == f"{LONG[:1000]}\n{gap}\n{LONG[-1000:]}"


async def test_a_caller_that_is_no_model_gets_it_whole():
    async with open_rig(dump) as rig:
        assert text(await rig.tools.call("dump", {})) == LONG


async def test_an_image_that_providers_would_refuse_is_left_out():
    small, huge = Image("image/png", b"x"), Image("image/png", bytes(4_000_000))
    async with open_rig(tool(name="look")(lambda: [small, huge])) as rig:
        first, second = (await rig.call("look")).content
    assert first == small and isinstance(second, Text) and "4,000,000 bytes" in second.text


@tool(parallel=True)
async def fail(n: int = 0):
    raise ToolError("No.")


async def test_a_model_that_repeats_a_failing_call_is_told_and_then_stopped():
    async with open_rig(fail) as rig:
        for _ in range(2):  # A new turn starts afresh.
            results = await rig.turn(*[call("fail")] * 9)
            assert ["Do not repeat" in text(result) for result in results] == [False, False, True, True, True]
            assert rig.reply.reason == "stopped" and "fail 5 times" in rig.reply.detail


@pytest.mark.parametrize(
    "script",
    [[call("fail", n=n) for n in range(9)], [call("fail"), call("act")] * 9, [[call("fail")] * 9]],
    ids=["other arguments", "a success between", "one step"],
)
async def test_what_is_no_repetition(script):
    async with open_rig(fail, recorder()[0]) as rig:
        assert not any("Do not repeat" in text(result) for result in await rig.turn(*script))
        assert rig.reply.reason == "completed"
