import pytest
import trio

from snaffle import Call, tool
from snaffle.services.content import text_of
from snaffle.services.jobs import Jobs
from snaffle.services.tools import PostExecute, Replace
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text


def builder():
    ended = []

    @tool(background=True, timeout=lambda arguments: arguments.get("timeout"))
    async def build(call: Call, parts: list[str] = (), timeout: int | None = None) -> str:
        try:
            for part in parts:
                call.progress(part)
                await trio.sleep(10)
            await trio.sleep(500)
            return "Built."
        finally:
            ended.append(call.background)

    return build, ended


async def test_the_job_tools_are_offered_only_with_a_tool_that_opts_in(autojump_clock):
    async with open_rig(recorder()[0]) as rig:
        assert rig.offered() == ["act"]
        assert "run_in_background" in await rig.says("act", run_in_background=True)
        plugin = await rig.offer(builder()[0], name="builder")
        assert rig.offered() == ["act", "build", "job_kill", "job_list", "job_output"]
        assert "run_in_background" in rig.tools.schemas()[1].parameters["properties"]
        assert "true or false" in await rig.says("build", run_in_background="yes")
        assert "timed out after 120 s" in await rig.says("build", run_in_background=False)
        await plugin.unload()
        assert rig.offered() == ["act"]


async def test_a_job_reports_as_it_goes_and_the_model_is_told_when_it_ends(autojump_clock):
    async with open_rig(builder()[0]) as rig:
        [started] = await rig.turn(call("build", parts=["one\n", "two\n"], run_in_background=True))
        assert "job-1" in text(started) and "job-1 running: build" in await rig.says("job_list")
        assert (await rig.says("job_output", job_id="job-1", wait=1)).endswith("is running.\none\n")
        assert (await rig.says("job_output", job_id="job-1", wait=10)).endswith("is running.\ntwo\n")
        assert (await rig.says("job_output", job_id="job-1", wait=600)).endswith("is done.\nBuilt.")
        await rig.turn()
        told = [message for message in rig.model.requests[-1].messages if message.source == "job-tools"]
        assert ["job-1 (build) is done" in text_of(message.content) for message in told] == [True]


@pytest.mark.parametrize("by", ["kill", "plugin", "agent", "timeout"])
async def test_a_job_ends(by, autojump_clock):
    build, ended = builder()
    async with open_rig(build) as rig:
        await rig.call("build", run_in_background=True, timeout=5 if by == "timeout" else None)
        await trio.sleep(1)
        [job] = rig.kernel.get(Jobs).of(rig.agent)
        if by == "kill":
            assert "was killed" in await rig.says("job_kill", job_id="job-1")
        elif by != "timeout":
            await (rig.kit.unload() if by == "plugin" else rig.agent.aclose())
        await job.ended.wait()
        assert (ended, job.state) == ([True], "killed" if by in ("kill", "agent") else "failed")
        assert len(rig.kernel.get(Jobs).of(rig.agent)) == (by != "agent")
        assert rig.kernel.errors == ()


async def test_a_job_is_its_agents_alone_and_their_number_is_limited(autojump_clock):
    async with open_rig(builder()[0], jobs={"max_running": 1}) as rig:
        await rig.call("build", run_in_background=True)
        assert "which is the limit" in await rig.says("build", run_in_background=True)
        other = await rig.harness.agent()
        assert "no job" in text(await rig.tools.call("job_kill", {"job_id": "job-1"}, other))


async def test_a_job_passes_the_same_policies(monkeypatch, autojump_clock):
    monkeypatch.setenv("BUILD_TOKEN", "sk-0123456789")
    async with open_rig(builder()[0]) as rig:
        rig.tools.guard(lambda call: "No." if call.arguments.get("timeout") else None)
        assert "Denied" in await rig.says("build", timeout=1, run_in_background=True)
        await rig.listen(PostExecute, lambda e: Replace("Seen.") if e.outcome.value == "Built." else None)
        await rig.call("build", parts=["key: sk-", "0123456789\n"], run_in_background=True)
        await rig.call("job_output", job_id="job-1", wait=1)
        assert (await rig.says("job_output", job_id="job-1", wait=10)).endswith("key: [secret]\n")
        assert (await rig.says("job_output", job_id="job-1", wait=600)).endswith("Seen.")


async def test_endless_output_is_bounded(autojump_clock):
    @tool(background=True)
    async def flood(call: Call):
        for _ in range(100):
            call.progress("0123456789\n" * 10_000)
        await trio.sleep_forever()

    async with open_rig(flood) as rig:
        await rig.call("flood", run_in_background=True)
        assert "earlier characters were dropped" in await rig.says("job_output", job_id="job-1", wait=1)
        [job] = rig.kernel.get(Jobs).of(rig.agent)
        assert len(job.call.trace.output.read()[1]) <= 2_000_000


async def test_a_resumed_session_does_not_use_a_jobs_id_again():
    async with open_rig(builder()[0]) as rig:
        await rig.turn(call("build", run_in_background=True))
        await rig.agent.aclose()
        rig.agent = await rig.harness.agent(session=rig.agent.id)
        assert "Started job-2" in text((await rig.turn(call("build", run_in_background=True)))[0])
        assert 'no job "job-1"' in await rig.says("job_output", job_id="job-1")
