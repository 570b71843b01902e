import contextlib
import subprocess
import sys

import pytest

from snaffle import Budget, ConfigError, Context, open_harness
from snaffle.plugins import answer_later
from snaffle.plugins.context import subagent
from snaffle.plugins.policies.budget.prices import Prices
from snaffle.services.content import Text
from snaffle.services.cost import Costs, Spend, spending
from snaffle.services.llm import Completion
from snaffle.services.log import Compaction, Usage
from snaffle.services.tools import Ask, PreExecute, Tools, tool
from snaffle.testing import ScriptedModel, call

PRICED = {"id": "budget", "config": {"prices": {"scripted/*": {"input": 1000, "output": 10_000}}}}
"""Each reply below then costs 20 cents."""


def says(*blocks):
    blocks = tuple(Text(block) if isinstance(block, str) else block for block in blocks)
    return Completion(blocks, usage=Usage(100, 10))


@contextlib.asynccontextmanager
async def opened(*script, overrides=(PRICED,)):
    model, ran = ScriptedModel(script), []

    def plugin(ctx: Context, tools: Tools):
        @tool(parallel=True)
        async def work(ask: bool = False) -> str:
            """Do a little."""
            ran.append(1)
            return str(len(ran))

        tools.register(work)
        ctx.on(PreExecute, lambda event: Ask("Sure?") if event.call.arguments.get("ask") else None)

    plugins = [model, plugin, subagent, answer_later]
    async with open_harness(profile="minimal", plugins=plugins, model=model.name, overrides=overrides) as h:
        yield h, model, ran


@pytest.mark.parametrize("budget", [Budget(tokens=220), Budget(cost=0.3)])
async def test_a_runs_budget_ends_its_turn_and_not_the_next(budget):
    async with opened(says(call("work")), says(call("work")), says("Hi.")) as (harness, _, _):
        agent = await harness.agent()
        reply = await agent.run("Go.", budget=budget)
        assert (reply.reason, reply.steps, reply.cost) == ("budget", 2, pytest.approx(0.4))
        assert (await agent.run("Again.", budget=budget)).cost == pytest.approx(0.2)
        assert harness.kernel.get(Costs).of(spending(agent.session.events)) == pytest.approx(0.6)


async def test_an_agents_budget_counts_compaction_and_outlives_the_process():
    async with opened(says("Hi.")) as (harness, _, _):
        agent = await harness.agent(budget=Budget(tokens=200))
        await agent.run("Go.")
        agent.session.append(Compaction(len(agent.session.events), "Said hi.", Usage(85, 5)), "compaction")
    async with opened() as (harness, model, _):
        reply = await (await harness.agent(session=agent.id)).run("Again.")
    assert (reply.reason, reply.detail) == ("budget", "The budget of 200 tokens is spent: 200 used.")
    assert model.requests == []


async def test_a_subagent_stops_at_its_parents_budget():
    script = says(call("subagent", prompt="Work.")), *[says(call("work"))] * 9
    async with opened(*script) as (harness, model, _):
        reply = await (await harness.agent()).run("Go.", budget=Budget(cost=0.5))
    assert (reply.reason, len(model.requests), reply.cost) == ("budget", 3, pytest.approx(0.6))


async def test_parallel_calls_and_subagents_share_the_limit_on_calls():
    script = says(call("subagent", prompt="Work.")), says(*[call("work")] * 5)
    async with opened(*script) as (harness, _, ran):
        reply = await (await harness.agent(budget=Budget(tool_calls=3))).run("Go.")
    assert (reply.reason, len(ran)) == ("budget", 2)


async def test_the_model_may_answer_after_its_last_call():
    async with opened(says(call("work")), says("Done.")) as (harness, _, _):
        assert (await (await harness.agent()).run("Go.", budget=Budget(tool_calls=1))).reason == "completed"


async def test_a_runs_budget_goes_on_after_a_pause():
    async with opened(says(call("work", ask=True))) as (harness, _, _):
        agent = await harness.agent()
        [waiting] = (await agent.run("Go.", budget=Budget(tokens=200))).pending
    async with opened(*[says(call("work"))] * 3) as (harness, _, _):
        reply = await (await harness.agent(session=agent.id)).resume({waiting.call_id: True})
    assert (reply.reason, reply.steps) == ("budget", 2)


async def test_an_unknown_price_is_not_zero_and_refuses_a_budget_on_cost():
    async with opened(says("Hi."), overrides=()) as (harness, model, _):
        with pytest.raises(ConfigError, match="price of scripted/model is unknown"):
            await (await harness.agent()).run("Go.", budget=Budget(cost=1))
        assert model.requests == []
        assert (await (await harness.agent()).run("Go.")).cost is None


async def test_a_reply_that_reports_no_tokens_has_an_unknown_cost():
    async with opened("Hi.") as (harness, _, _):
        assert (await (await harness.agent()).run("Go.")).cost is None


async def test_a_budget_is_refused_if_nothing_would_keep_it():
    async with opened(overrides=[{"id": "budget", "disabled": True}]) as (harness, _, _):
        with pytest.raises(ConfigError, match="Enable the row `budget`"):
            await (await harness.agent()).run("Go.", budget=Budget(tokens=1))


def test_the_table_prices_cached_tokens_and_only_known_providers():
    def cost(model):
        return Prices({}).of([Spend(model, Usage(100_000, 10_000, cache_read=40_000), 1.75e9)])

    assert cost("openai/gpt-4o") == pytest.approx(0.06 * 2.5 + 0.04 * 1.25 + 0.01 * 10)
    assert cost("anthropic/claude-sonnet-4-0") == pytest.approx(0.06 * 3 + 0.04 * 0.3 + 0.01 * 15)
    assert [cost(model) for model in ("compatible/gpt-4o", "local/gpt-4o", "openai/nope", "")] == [None] * 4


@pytest.mark.parametrize(
    "limit", [{"tokens": -1}, {"tokens": "5"}, {"cost": float("nan")}, {"tool_calls": 1.5}]
)
def test_a_limit_is_a_number_from_0_up(limit):
    with pytest.raises(ValueError, match="from 0 up"):
        Budget(**limit)


def test_a_turn_does_not_load_the_table():
    program = """
import sys, trio, snaffle, snaffle.testing
async def main():
    model = snaffle.testing.ScriptedModel("Hi.")
    async with snaffle.open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        await (await harness.agent()).run("Go.", budget=snaffle.Budget(tokens=5))
trio.run(main)
assert "genai_prices" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
