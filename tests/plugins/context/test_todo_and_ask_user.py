from snaffle import open_harness
from snaffle.plugins.context import ask_user, todo
from snaffle.services.content import text_of
from snaffle.services.log import ToolCalled
from snaffle.services.questions import Question
from snaffle.testing import ScriptedModel, call


async def test_the_plan_is_logged_as_a_card():
    todos = [{"content": "Find it", "status": "completed"}, {"content": "修好", "status": "in_progress"}]
    model = ScriptedModel([call("todo_write", todos=todos), "Done."])
    async with open_harness(profile="minimal", plugins=[model, todo], model=model.name) as harness:
        agent = await harness.agent()
        await agent.run("Plan.")
    (called,) = [event for event in agent.session.events if isinstance(event, ToolCalled)]
    assert called.card.body == "[x] Find it\n[>] 修好"
    assert text_of(model.requests[1].messages[-1].content) == "1 of 2 done."


async def test_a_question_goes_to_whoever_listens_and_says_so_when_nobody_does():
    arguments = {"question": "Which port?", "options": ["80", "443"]}
    async with open_harness(profile="minimal", plugins=[ask_user]) as harness:
        unheard = await harness.tools.call("ask_user", arguments)
        harness.kernel.on(Question, lambda question: f"{question.text} {question.options[1]}")
        heard = await harness.tools.call("ask_user", arguments)
    assert unheard.is_error
    assert "nobody to ask" in text_of(unheard.content)
    assert text_of(heard.content) == "Which port? 443"
