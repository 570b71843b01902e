"""Typed answers: `agent.run(prompt, output=...)`."""

import dataclasses
import datetime
import json
from typing import Literal

import pydantic
import pytest

from snaffle import Budget, ConfigError, Llm, ModelError, NoAnswer, open_harness, output_of, tool
from snaffle.services.content import Text, ToolCall
from snaffle.services.history import request_at
from snaffle.services.llm import Completion, Provider
from snaffle.services.tools import Deny, PreExecute
from snaffle.testing import ScriptedModel, call
from tests.agent_rig import assert_sound, scripted, texts
from tests.model_server import ModelServer


@dataclasses.dataclass
class Ticket:
    title: str
    priority: Literal["low", "high"] = "low"


class Refusal(pydantic.BaseModel):
    until: datetime.date


class Native(ScriptedModel):
    def __call__(self, llm: Llm):
        llm.register(Provider("scripted", self, native_output=lambda name, schema: True))


@tool
async def look(fail: bool = False) -> str:
    """Look."""
    assert not fail
    return "seen"


def answer(**fields):
    return call("final_answer", **fields)


@pytest.mark.parametrize(
    ("output", "sent", "expected"),
    [
        (Ticket, {"title": "Late"}, Ticket("Late")),
        (list[Ticket], {"value": [{"title": "a", "priority": "high"}]}, [Ticket("a", "high")]),
        (Ticket | Refusal, {"value": {"until": "2030-01-02"}}, Refusal(until=datetime.date(2030, 1, 2))),
        (int, {"value": "2"}, 2),
        (Ticket | None, {"value": None}, None),
        (dict[str, int], {"value": {"value": 3}}, {"value": 3}),
        (output_of({"type": "array", "items": {"$ref": "#"}}), {"value": [[], [[]]]}, [[], [[]]]),
    ],
)
@pytest.mark.parametrize("native", [False, True])
async def test_any_type_comes_back_by_either_way_and_again_under_its_key(output, sent, expected, native):
    model = Native([json.dumps(sent)]) if native else ScriptedModel([answer(**sent)])
    async with scripted(model) as (harness, _):
        async with harness.agent() as agent:
            assert (await agent.run("Go.", output=output, key="k")).output == expected
        async with harness.agent(session=agent.id) as agent:
            assert (await agent.run("Go.", output=output, key="k")).output == expected
    [request] = model.requests
    assert (request.output_schema or request.tools[0].parameters)["type"] == "object"
    assert [each.name for each in request.tools] == ([] if native else ["final_answer"])
    assert request_at(agent.session.events, 1) == request
    assert_sound(agent.session.events)


async def test_an_invalid_answer_goes_back_with_the_reason():
    script = [answer(title="a", priority="now"), "It is urgent.", answer(title="a", priority="high"), "Hi."]
    async with scripted(script) as (harness, model), harness.agent() as agent:
        reply = await agent.run("Go.", output=Ticket)
        assert (reply.output, reply.reason, reply.steps) == (Ticket("a", "high"), "completed", 3)
        assert (await agent.run("Hello.")).output == "Hi."
    assert "priority" in texts(model.requests[1].messages)[-1]
    assert "by calling final_answer" in texts(model.requests[2].messages)[-1]
    assert model.requests[3].tools == ()


@pytest.mark.parametrize(
    "bad", ["no", answer(name=1), [answer(), call("look")], ToolCall("", "final_answer", fault="Cut.")]
)
async def test_the_retries_are_bounded_and_the_key_can_try_again(bad):
    async with scripted([bad, bad, answer(title="a")], look) as (harness, model), harness.agent() as agent:
        with pytest.raises(NoAnswer, match="asked 2 times"):
            await agent.run("Go.", output=output_of(Ticket, retries=1), key="k")
        assert len(model.requests) == 2
        assert (await agent.run("Go.", output=Ticket, key="k")).output == Ticket("a")
    assert_sound(agent.session.events)


async def test_an_answer_beside_other_calls_stands_only_if_they_succeed():
    script = [[call("look", fail=True), answer(title="early")], [call("look"), answer(title="sure")]]
    async with scripted(script, look) as (harness, _), harness.agent() as agent:
        assert (await agent.run("Go.", output=Ticket)).output == Ticket("sure")
    assert_sound(agent.session.events)


async def test_the_answer_is_no_tool_to_policies_restrictions_or_budgets():
    async with (
        scripted([answer(title="a")], on={PreExecute: lambda event: Deny("No.")}) as (harness, _),
        harness.agent(tools=[], budget=Budget(tool_calls=0)) as agent,
        agent.stream("Go.", output=Ticket) as events,
    ):
        assert "turn/answer" in [event.type async for event in events]
    assert events.reply.output == Ticket("a")


async def test_a_turn_that_ends_early_has_no_output():
    cut = Completion((Text('{"title": "a'),), "length")
    async with scripted(Native([cut, ModelError("Down.")])) as (harness, _), harness.agent() as agent:
        reply = await agent.run("Go.", output=Ticket)
        with pytest.raises(NoAnswer, match="token-limit"):
            _ = reply.output


async def test_a_key_that_was_run_for_text_gives_no_typed_answer():
    async with scripted(["Hello."]) as (harness, _), harness.agent() as agent:
        await agent.run("Go.", key="k")
        with pytest.raises(NoAnswer, match="another output"):
            await agent.run("Go.", key="k", output=Ticket)


@pytest.mark.parametrize("output", [open, output_of({"type": "nothing"})])
async def test_an_impossible_output_is_refused_before_the_turn(output):
    async with scripted([]) as (harness, _), harness.agent() as agent:
        with pytest.raises(ConfigError, match="output"):
            await agent.run("Go.", output=output)
        assert len(agent.session.events) == 1


async def test_a_server_with_structured_output_is_sent_the_schema():
    with ModelServer(['{"value": [{"title": "a", "priority": null}]}']) as server:
        rows = [
            {"id": "providers", "config": {"compatible": {"base_url": server.url, "structured_output": True}}}
        ]
        async with open_harness(profile="minimal", model="compatible/x", overrides=rows) as harness:
            reply = await (await harness.agent()).run("Go.", output=list[Ticket])
    assert reply.output == [Ticket("a")]
    assert server.requests[0].body["response_format"]["type"] == "json_schema"
