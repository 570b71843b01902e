"""The tests that every agent loop must pass. They need pytest and pytest-trio."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import pytest
import trio

from snaffle.harness import Harness
from snaffle.services.content import Text, text_of
from snaffle.services.history import request_at
from snaffle.services.llm import Completion, ModelError, Request
from snaffle.services.log import AssistantMessage, ToolCalled, ToolResult, TurnEnd, UserMessage
from snaffle.services.loop import Loop
from snaffle.services.tools import Call, tool
from snaffle.testing.model import Answer, ScriptedModel, call
from snaffle.testing.rows import open_with_row

_PATIENCE = 60
_Open = Callable[[ScriptedModel], AbstractAsyncContextManager[Harness]]


@tool
async def _note(call: Call, text: str) -> str:
    """Keep a note."""
    await trio.lowlevel.checkpoint()
    if text == "stop" and call.agent:
        call.agent.stop()
        await trio.sleep_forever()
    return f"Noted {text}."


def _works(request: Request) -> Answer:
    """Note the prompt until that has worked, and then answer. This suits a loop of any number of steps."""
    prompt = next(text_of(m.content) for m in request.messages if m.source == "user")
    return f"Did {prompt}." if _notes(request) else call("_note", text=prompt)


def _notes(request: Request) -> list[str]:
    return [text_of(m.content) for m in request.messages if type(m) is ToolResult and not m.is_error]


@pytest.mark.trio
class LoopContract:
    """Runs turns on a plugin that takes the place of the row `agent-loop`.

    class TestMyLoop(LoopContract):
        @pytest.fixture
        def plugin(self):
            return "my_package.loop"  # or the Path of its file
    """

    @pytest.fixture
    def config(self) -> Mapping[str, object] | None:
        """The row's config. Override this if the plugin needs any."""
        return None

    @pytest.fixture
    def open_with(self, plugin: str | Path, config: Mapping[str, object] | None) -> _Open:
        """Opens a harness with the loop, a model and one tool."""

        @asynccontextmanager
        async def open_with(model: ScriptedModel) -> AsyncIterator[Harness]:
            async with open_with_row("agent-loop", plugin, config, model) as harness:
                harness.tools.register(_note)
                with trio.fail_after(_PATIENCE):
                    yield harness

        return open_with

    async def test_the_models_answer_is_the_reply(self, open_with: _Open) -> None:
        async with open_with(ScriptedModel(lambda _: "Seven.")) as harness:
            reply = await (await harness.agent()).run("Name a prime.")
            assert (reply.text, reply.reason) == ("Seven.", "completed")

    async def test_law_19_and_law_20_hold_for_a_turn_with_a_tool(self, open_with: _Open) -> None:
        async with open_with(model := ScriptedModel(_works)) as harness:
            agent = await harness.agent()
            assert (await agent.run("a")).text == "Did a."
            events = await harness.sessions.read(agent.id)
        assert _notes(model.requests[-1]) == ["Noted a."]
        assert [request_at(events, n + 1) for n in range(len(model.requests))] == model.requests
        made = sorted(c.call_id for event in events if type(event) is AssistantMessage for c in event.calls)
        assert sorted(event.call_id for event in events if type(event) is ToolCalled) == made
        assert sorted(event.call_id for event in events if type(event) is ToolResult) == made

    async def test_a_model_that_never_answers_meets_a_limit(self, open_with: _Open) -> None:
        async with open_with(model := ScriptedModel(lambda _: call("_note", text="a"))) as harness:
            assert harness.kernel.get(Loop).max_steps >= 1
            reply = await (await harness.agent(max_steps=2)).run("Go.")
            assert reply.reason != "completed" and len(model.requests) <= 2

    async def test_a_stop_ends_the_turn(self, open_with: _Open) -> None:
        async with open_with(ScriptedModel(_works)) as harness:
            assert (await (await harness.agent()).run("stop")).reason == "stopped"

    async def test_a_failure_reaches_the_caller_and_its_key_resumes_it(self, open_with: _Open) -> None:
        down = True

        def fails_after_the_tool(request: Request) -> Answer:
            return ModelError("Down.") if down and _notes(request) else _works(request)

        async with open_with(model := ScriptedModel(fails_after_the_tool)) as harness:
            agent = await harness.agent()
            with pytest.raises(ModelError):
                await agent.run("a", key="k")
            assert type(end := agent.session.events[-1]) is TurnEnd and end.reason == "error"
            down = False
            assert (await agent.run("a", key="k")).text == "Did a."
            assert _notes(model.requests[-1]) == ["Noted a."]

    async def test_a_refusal_is_reported_and_its_calls_never_run(self, open_with: _Open) -> None:
        refusal = Completion((Text("No."), call("_note", text="a")), "refusal")
        async with open_with(ScriptedModel(lambda _: refusal)) as harness:
            agent = await harness.agent()
            assert (await agent.run("Go.")).reason == "refusal"
            assert not _notes(agent.session.history.request())

    async def test_steering_at_any_step_is_answered(self, open_with: _Open) -> None:
        async def steps_with_steering_at(step: int) -> int:
            def answer(request: Request) -> Answer:
                if len(model.requests) == step:
                    agent.steer("In French.")
                said = [text_of(m.content) for m in request.messages if type(m) is UserMessage]
                return "Sept." if "In French." in said else "Seven."

            async with open_with(model := ScriptedModel(answer)) as harness:
                agent = await harness.agent()
                assert (await agent.run("Name a prime.")).text == ("Sept." if step else "Seven.")
            return len(model.requests)

        for step in range(await steps_with_steering_at(0)):
            await steps_with_steering_at(step + 1)

    async def test_agents_that_run_together_keep_apart(self, open_with: _Open) -> None:
        replies: dict[str, str] = {}

        async def run(prompt: str) -> None:
            replies[prompt] = (await (await harness.agent()).run(prompt)).text

        async with open_with(ScriptedModel(_works)) as harness, trio.open_nursery() as nursery:
            for prompt in "abcd":
                nursery.start_soon(run, prompt)
        assert replies == {prompt: f"Did {prompt}." for prompt in "abcd"}
