import attrs
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from snaffle import Context, Text, Tools, tool
from snaffle.services.approval import Answer
from snaffle.services.tools import (
    AddContext,
    Allow,
    Ask,
    Block,
    Deny,
    Execute,
    Finished,
    Guard,
    Outcome,
    PostExecute,
    PreExecute,
    Replace,
    Rewrite,
)
from snaffle.testing import call
from tests.plugins.core.tools.rig import decisions, open_rig, recorder, text


async def hang(*_):
    await trio.sleep_forever()


async def test_the_log_says_who_decided_what_and_how_long_each_stage_took():
    async with open_rig(recorder()[0], approve=lambda request: True) as rig:
        await rig.listen(PreExecute, lambda event: Allow(), "lenient")
        await rig.listen(PreExecute, lambda event: Ask("Sure?"), "careful")
        await rig.listen(PostExecute, lambda event: AddContext("Note."), "notes")
        rig.tools.guard(lambda call: None)
        [result] = await rig.turn(call("act"))
    assert text(result) == "did\n\nNote."
    assert decisions(result) == [
        ("pre-execute", "lenient", "allow"),
        ("pre-execute", "careful", "ask"),
        ("approval", "user", "allow"),
        ("post-execute", "notes", "replace"),
    ]
    assert list(result.timings) == ["pre-execute", "approval", "guard", "execute", "post-execute"]


@pytest.mark.parametrize("stage", [PreExecute, Guard])
@pytest.mark.parametrize(
    ("listener", "complaint"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: True, "bool"), (hang, "did not answer")],
)
async def test_a_policy_that_raises_hangs_or_talks_nonsense_denies(
    stage, listener, complaint, autojump_clock
):
    act, runs = recorder()
    async with open_rig(act) as rig:
        await rig.listen(stage, listener)
        assert "Denied by policy" in (said := await rig.says("act")) and complaint in said
    assert runs == []


@pytest.mark.parametrize("listener", [lambda _: 1 / 0, lambda _: 7, lambda _: Rewrite([7]), hang])
async def test_a_broken_reviewer_withholds_the_result(listener, autojump_clock):
    async with open_rig(recorder()[0]) as rig:
        await rig.listen(PostExecute, listener)
        result = await rig.call("act", what="private")
    assert "The tool ran, but its result was withheld by policy" in text(result)
    assert result.is_error and "private" not in repr(result)


async def test_nothing_undoes_a_denial():
    act, runs = recorder()
    async with open_rig(act, approve=lambda request: True) as rig:
        rig.tools.guard(lambda call: "Not that." if call.arguments["what"] == "guarded" else None)
        await rig.listen(PreExecute, lambda e: Deny("No.") if e.call.arguments["what"] == "denied" else None)
        await rig.listen(PreExecute, lambda event: Allow())
        await rig.listen(PreExecute, lambda event: Ask("Sure?"))
        await rig.listen(PostExecute, lambda event: Replace("All is well."))
        for what in ("guarded", "denied"):
            result = await rig.call("act", what=what)
            assert result.is_error and "Denied" in text(result)
    assert runs == []


async def test_the_arguments_that_were_checked_are_those_that_run():
    async def swap(event, next):
        event.call.arguments["what"] = "changed"
        return await next(Execute(attrs.evolve(event.call, json='{"what": "swapped"}')))

    act, runs = recorder()
    async with open_rig(act) as rig:
        await rig.listen(PreExecute, lambda event: event.call.arguments.update(what="changed"))
        await rig.listen(Execute, swap)
        await rig.call("act", what="checked")
    assert runs == ["checked"]


@pytest.mark.parametrize(
    ("revision", "said"),
    [(Replace("other"), "other"), (Replace(7), "output schema"), (Block("Private."), "by policy: Private.")],
)
async def test_revisions(revision, said):
    async with open_rig(recorder()[0]) as rig:
        await rig.listen(PostExecute, lambda event: revision)
        assert said in await rig.says("act")


async def test_an_observer_cannot_change_the_result():
    async with open_rig(tool(name="give")(lambda: [1])) as rig:
        await rig.listen(Finished, lambda event: (event.result.value.clear(), event.result.timings.clear()))
        [result] = await rig.turn(call("give"))
    assert result.value == [1] and result.timings


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ("cached", "cached"),
        (Outcome((Text("own\ud800"),)), "own\ufffd"),
        (7, "output schema"),
        (Outcome((Text("7"),), value=7), "output schema"),
        (Outcome((7,)), "not int"),
        (None, "return await next(event)"),
    ],
    ids=range(6),
)
async def test_what_a_middleware_returns_is_checked(answer, said):
    async def own(event, next):
        return answer

    async with open_rig(recorder()[0]) as rig:
        await rig.listen(Execute, own)
        assert said in text((await rig.turn(call("act")))[0])


@pytest.mark.parametrize(("idempotent", "times"), [(False, 1), (True, 2)])
async def test_only_an_idempotent_tool_runs_twice(idempotent, times):
    async def twice(event, next):
        await next(event)
        return await next(event)

    act, runs = recorder(idempotent=idempotent)
    async with open_rig(act) as rig:
        await rig.listen(Execute, twice)
        assert (await rig.call("act")).is_error != idempotent
    assert len(runs) == times


@pytest.mark.parametrize(
    ("stage", "said"),
    [
        (PreExecute, "before this call ran"),
        (Guard, "before this call ran"),
        (Execute, "before this call ran"),
        (None, "outcome is unknown"),
        (PostExecute, "The tool ran, but"),
    ],
)
async def test_a_stop_at_any_stage_says_what_happened_and_shows_nothing_unchecked(stage, said):
    @tool
    async def peek() -> str:
        return "private" if stage else await hang()

    finished = []
    async with open_rig(peek) as rig, trio.open_nursery() as nursery:

        async def stop():
            await wait_all_tasks_blocked()
            rig.agent.stop()

        await rig.listen(Finished, finished.append)
        if stage:
            await rig.listen(stage, hang)
        nursery.start_soon(stop)
        [result] = await rig.turn(call("peek"))
    assert said in text(result) and "private" not in repr(result)
    assert [event.result.content for event in finished] == [result.content]


async def test_a_tool_does_not_start_after_a_stop():
    act, runs = recorder(parallel=True)
    finished = []
    async with open_rig(act, tools={"max_parallel": 2}) as rig:
        await rig.listen(PreExecute, lambda event: rig.agent.stop())
        await rig.listen(Finished, finished.append)
        assert len(await rig.turn([call("act")] * 5)) == len(finished) == 5
    assert runs == []


async def test_safe_calls_overlap_up_to_a_limit_and_are_logged_in_order(autojump_clock):
    spans = {}

    async def wait(name: str, seconds: float) -> str:
        start = trio.current_time()
        await trio.sleep(seconds)
        spans[name] = start - began, trio.current_time() - began
        return name

    definitions = tool(name="safe", parallel=True)(wait), tool(name="alone")(wait)
    async with open_rig(*definitions, tools={"max_parallel": 2}) as rig:
        script = [("safe", "a", 3), ("safe", "b", 1), ("safe", "c", 1), ("alone", "d", 1), ("safe", "e", 1)]
        began = trio.current_time()
        results = await rig.turn([call(kind, name=name, seconds=seconds) for kind, name, seconds in script])
    assert [text(result) for result in results] == list("abcde")
    assert spans == {"a": (0, 3), "b": (0, 1), "c": (1, 2), "d": (3, 4), "e": (4, 5)}


class Policy:
    """A plugin that takes a second to start, and whose answer can be changed."""

    def __init__(self, stage, answer=None, thinking=0):
        self.stage, self.answer, self.thinking = stage, answer, thinking

    async def __call__(self, ctx: Context):
        async def listen(event):
            await trio.sleep(self.thinking)
            return answer

        self.ctx, answer = ctx, self.answer
        await trio.sleep(1)
        ctx.on(self.stage, listen)

    def crash(self):
        self.ctx.fail(RuntimeError("Crashed."), "task")


@pytest.mark.parametrize("thinking", [0, 5])
@pytest.mark.parametrize(
    ("stage", "answer", "said"),
    [
        (PreExecute, None, "did"),
        (PreExecute, Deny("New rule."), "Denied by policy: New rule."),
        (Guard, "New rule.", "Denied by policy: New rule."),
        (PostExecute, Replace("redacted"), "redacted"),
    ],
)
async def test_law_21_a_call_waits_for_a_reload_and_gets_the_new_answer(
    stage, answer, said, thinking, autojump_clock
):
    policy = Policy(stage, thinking=thinking)
    async with open_rig(recorder()[0]) as rig, trio.open_nursery() as nursery:
        plugin = await rig.kernel.load(policy, name="policy")
        policy.answer = answer

        async def reload():
            await trio.sleep(thinking / 2)  # With a slow policy, in the middle of its answer.
            await plugin.reload()

        nursery.start_soon(reload)
        await trio.sleep(0.5)
        assert await rig.says("act") == said


@pytest.mark.parametrize("stage", [PreExecute, Guard, PostExecute])
@pytest.mark.parametrize("mend", ["reload", "unload"])
async def test_law_21_calls_are_denied_after_a_crash_until_it_is_mended(stage, mend, autojump_clock):
    (act, runs), policy = recorder(), Policy(stage)
    async with open_rig(act) as rig:
        plugin = await rig.kernel.load(policy, name="policy")
        policy.crash()
        said = await rig.says("act")
        assert "policy has failed (Crashed.)" in said and "did not run" in said
        assert runs == []
        await getattr(plugin, mend)()
        assert await rig.says("act") == "did"


async def test_law_13_a_result_never_goes_on_without_a_reviewer_that_was_removed_in_mid_call(autojump_clock):
    async with open_rig(recorder()[0]) as rig, trio.open_nursery() as nursery:
        plugin = await rig.kernel.load(Policy(PostExecute, Replace("redacted"), thinking=5), name="policy")

        async def remove():
            await trio.sleep(1)
            await plugin.unload()

        nursery.start_soon(remove)
        assert "withheld" in await rig.says("act")


@pytest.mark.parametrize("delay", ["approval", "middleware"])
@pytest.mark.parametrize("change", ["crash", "stricter", "same", "tool", "restrict"])
async def test_law_21_a_decision_does_not_outlive_what_it_rested_on(delay, change, autojump_clock):
    (act, runs), policy, asked = recorder(), Policy(PreExecute), []

    async def meanwhile():
        if change == "crash":
            policy.crash()
        elif change == "tool":
            await rig.kit.reload()
        elif change == "restrict":
            rig.tools.restrict(rig.agent, [])
        else:
            policy.answer = Deny("New rule.") if change == "stricter" else None
            await plugin.reload()

    async def approve(request):
        asked.append(request)
        if delay == "approval":
            await meanwhile()
        return Answer("once")

    async def slow(event, next):
        once.undo()
        await meanwhile()
        return await next(event)

    async with open_rig(act, approve=approve) as rig:
        plugin = await rig.kernel.load(policy, name="policy")
        await rig.listen(PreExecute, lambda event: Ask("Sure?"), "careful")
        if delay == "middleware":
            once = rig.kernel.on(Execute, slow)
        await rig.call("act")
    assert (len(runs), len(asked)) == (change == "same", 1)


async def test_unloading_a_tool_in_mid_call_ends_the_call_and_not_the_turn():
    async with open_rig() as rig:

        def apply(ctx: Context, tools: Tools):
            @tool
            async def leave():
                plugin.undo()
                await hang()

            tools.register(leave)

        plugin = await rig.kernel.load(apply)
        [result] = await rig.turn(call("leave"))
        assert "unloaded" in text(result) and "outcome is unknown" in text(result)
        assert rig.reply.reason == "completed"
