"""Any mix of stages that allow, deny, raise, hang, crash, reload or are unloaded, with or without a stop."""

import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from snaffle import Context, tool
from snaffle.services.log import ToolCalled
from snaffle.services.tools import (
    Allow,
    Ask,
    Block,
    Deny,
    Execute,
    Finished,
    Guard,
    PostExecute,
    PreExecute,
    Replace,
)
from snaffle.testing import call
from snaffle.testing.scheduling import seeded_scheduler
from tests.plugins.core.tools.rig import open_rig

ANSWERS = {
    PreExecute: {"allow": Allow(), "ask": Ask("Sure?"), "deny": Deny("No.")},
    Guard: {"deny": "No."},
    PostExecute: {"allow": Replace("redacted"), "deny": Block("No.")},
}
REFUSING = ("deny", "raise", "hang")

moments = st.sampled_from([0, 0.5, 1, 1.5, 2, 3, 5])
stages = st.tuples(
    st.sampled_from([PreExecute, Guard, Execute, PostExecute]),
    st.sampled_from(["pass", "pass", "pass", "allow", "allow", "ask", *REFUSING]),
    st.sampled_from([0, 1]),
    st.none() | st.tuples(moments, st.sampled_from(["unload", "reload", "crash"])),
)


def plugin_for(stage, behaviour, thinking):
    async def listen(event, next=None):
        if thinking:
            await trio.sleep(thinking)
        if behaviour == "raise":
            raise RuntimeError("Broken.")
        if behaviour == "hang":
            await trio.sleep_forever()
        if next:
            return "refused" if behaviour == "deny" else await next(event)
        return ANSWERS[stage].get(behaviour)

    async def apply(ctx: Context):
        await trio.sleep(thinking)
        ctx.on(stage, listen)

    return apply


async def play(specs, behaviours, parallel, approved, stop_at):
    runs, finished, removed, crashed = [], [], set(), set()

    @tool(parallel=parallel, timeout=10)
    async def act(index: int) -> str:
        runs.append((index, set(removed), set(crashed)))
        await trio.sleep(1000 if behaviours[index] == "hang" else 1)
        if behaviours[index] == "raise":
            raise RuntimeError("private")
        return "private"

    async def approve(request):
        await trio.sleep(1)
        return approved

    async def disturb(index, plugin, moment, how):
        await trio.sleep(moment)
        if how == "crash":
            plugin.ctx.fail(RuntimeError("Crashed."), "task")
            crashed.add(index)
        elif how == "unload":
            removed.add(index)
            await plugin.unload()
        else:
            await plugin.reload()

    async def stop():
        await trio.sleep(stop_at + 0.001)
        rig.agent.stop()

    async with open_rig(act, approve=approve) as rig, trio.open_nursery() as nursery:
        rig.kernel.on(Finished, finished.append)
        plugins = [await rig.kernel.load(plugin_for(*spec[:3]), name=f"p{n}") for n, spec in enumerate(specs)]
        for index, (*_, disturbance) in enumerate(specs):
            if disturbance:
                nursery.start_soon(disturb, index, plugins[index], *disturbance)
        if stop_at is not None:
            nursery.start_soon(stop)
        results = await rig.turn([call("act", index=index) for index in range(len(behaviours))])
        called = [event.call_id for event in rig.agent.session.events if isinstance(event, ToolCalled)]

    answered = [result.call_id for result in results]
    assert sorted(answered) == sorted(called) and len(called) == len(behaviours)
    assert answered == sorted(answered) or (parallel and any(spec[1] == "ask" for spec in specs))
    piped = [result.call_id for result in results if result.source == "tool"]
    assert sorted(event.call.call_id for event in finished) == sorted(piped)
    assert len({index for index, *_ in runs}) == len(runs)

    for _, removed_by_then, crashed_by_then in runs:
        assert not crashed_by_then
        for index, (stage, behaviour, *_) in enumerate(specs):
            if stage is not PostExecute and index not in removed_by_then:
                assert behaviour not in REFUSING
                assert approved or (stage, behaviour) != (PreExecute, "ask")
    for index, (stage, behaviour, *_) in enumerate(specs):
        if stage is PostExecute and behaviour in ("allow", *REFUSING) and index not in removed:
            assert "private" not in repr(results)
    calm = all(spec[1] in ("pass", "allow") and (not spec[3] or spec[3][1] == "reload") for spec in specs)
    if calm and stop_at is None and not any(spec[0] is Execute and spec[3] for spec in specs):
        assert len(runs) == len(behaviours)


@settings(max_examples=250, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)
@given(
    specs=st.lists(stages, max_size=4),
    behaviours=st.lists(st.sampled_from(["return", "raise", "hang"]), min_size=1, max_size=3),
    parallel=st.booleans(),
    approved=st.booleans(),
    stop_at=st.none() | moments,
    seed=st.integers(0, 1000),
)
def test_a_denied_tool_never_runs_and_every_call_has_one_result(seed, **scenario):
    with seeded_scheduler(seed):
        trio.run(lambda: play(**scenario), clock=MockClock(autojump_threshold=0))
