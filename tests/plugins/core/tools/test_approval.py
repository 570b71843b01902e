import pytest
import trio

from snaffle import Agents
from snaffle.services.approval import Answer
from snaffle.services.cards import TerminalCard
from snaffle.services.tools import Allow, Ask, PreExecute
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text


def answering(answer):
    async def approve(request):
        asked.append(request)
        await trio.lowlevel.checkpoint()
        return answer

    return approve, (asked := [])


@pytest.mark.parametrize(
    ("approve", "said"),
    [
        (lambda request: True, "did"),
        (answering(Answer("once"))[0], "did"),
        (lambda request: False, "Denied by user"),
        (lambda request: Answer("reject", "Use staging."), "Denied by user: Use staging."),
        (lambda request: "no", "must be an Answer"),
        (lambda request: 1 / 0, "ZeroDivisionError"),
        (lambda request: None, "nobody to ask"),
        (None, 'add a rule for "act" under allow'),
    ],
)
async def test_answers(approve, said):
    act, runs = recorder()
    async with open_rig(act, approve=approve) as rig:
        await rig.listen(PreExecute, lambda event: Ask("It acts.", unless_allowed=True))
        assert said in await rig.says("act")
    assert bool(runs) == (said == "did")


@pytest.mark.parametrize("approve", [None, lambda request: False])
async def test_a_refusal_ends_with_what_the_model_can_do_instead(approve):
    act, runs = recorder()
    async with open_rig(act, approve=approve) as rig:
        await rig.listen(PreExecute, lambda event: Ask("It acts.", otherwise="Only look."))
        assert (await rig.says("act")).endswith(" Only look.")
    assert not runs


async def test_allow_waives_only_a_default_and_the_rest_are_one_question():
    approve, asked = answering(True)
    act, _ = recorder(present_call=lambda arguments: TerminalCard("ls"))
    async with open_rig(act, approve=approve) as rig:
        for verdict in (Ask("Default.", unless_allowed=True), Ask("One."), Ask("Two.", covers="x"), Allow()):
            await rig.listen(PreExecute, lambda event, verdict=verdict: verdict)
        await rig.call("act")
    assert [(each.reason, each.covers, each.card) for each in asked] == [
        ("One. Two.", "this exact call, and x", TerminalCard("ls"))
    ]


@pytest.mark.parametrize(
    ("choice", "covers", "questions"), [("once", "all", 3), ("session", None, 2), ("session", "all", 1)]
)
async def test_a_grant_covers_what_the_user_was_shown_even_for_calls_that_wait(choice, covers, questions):
    approve, asked = answering(Answer(choice))
    act, runs = recorder(parallel=True)
    async with open_rig(act, approve=approve) as rig:
        await rig.listen(PreExecute, lambda event: Ask("It acts.", covers=covers))
        await rig.turn([call("act", what=what) for what in "aab"])
    assert (len(asked), sorted(runs)) == (questions, list("aab"))


async def test_a_grant_stays_with_its_tool_its_session_and_that_sessions_subagents():
    approve, asked = answering(Answer("session"))
    async with open_rig(recorder()[0], recorder(name="other")[0], approve=approve) as rig:
        await rig.listen(PreExecute, lambda event: Ask("It acts.", covers="all"))
        await rig.turn(call("act"))
        await rig.tools.call("act", {}, await rig.kernel.get(Agents).open(parent=rig.agent))
        await rig.agent.aclose()
        rig.agent = await rig.harness.agent(session=rig.agent.id)
        await rig.call("act")
        assert len(asked) == 1
        await rig.call("other")
        await rig.tools.call("act", {}, await rig.harness.agent())
        assert len(asked) == 3


async def test_time_spent_on_approval_does_not_count(autojump_clock):
    async def approve(request):
        await trio.sleep(3600)
        return True

    async with open_rig(recorder(timeout=1)[0], approve=approve) as rig:
        await rig.listen(PreExecute, lambda event: Ask("It acts."))
        assert text((await rig.turn(call("act")))[0]) == "did"


def test_a_wrong_answer_lists_the_right_ones():
    with pytest.raises(ValueError, match=r"^An Answer is one of once, .* later, not 'yes'\.$"):
        Answer("yes")
