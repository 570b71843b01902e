"""An agent's own instructions, tools, deps and settings, and several agents together."""

import functools

import pytest
import trio

from snaffle import Answer, Call, ConfigError, ModelSettings, Role, Tools, tool
from snaffle.plugins.context import subagent
from snaffle.services.history import request_at
from snaffle.services.tools import Deny, PreExecute, as_tool
from snaffle.testing import call
from tests.agent_rig import assert_sound, scripted, texts


async def whoami(call: Call[str]) -> str:
    """Name the customer."""
    return call.deps


def refund(amount: int) -> str:
    """Pay back."""
    return f"paid {amount}"


@tool
async def clock() -> str:
    """Tell the time."""
    return "noon"


@tool
async def wipe() -> str:
    """Delete everything."""
    return "wiped"


BILLING = Role("billing", "Refunds.", instructions="You bill.", tools=[refund], handoffs=["triage"])
TRIAGE = Role("triage", instructions="You greet.", tools=[whoami], handoffs=[BILLING])


def offered(request):
    return [each.name for each in request.tools]


def echoing(name):
    return lambda request: texts(request.messages)[-1] if len(request.messages) > 1 else call(name)


async def test_tenants_never_see_each_others_tools_or_deps(home):
    async def serve(tenant):
        async def secret() -> str:
            return tenant

        own = tool(name=f"only_{tenant}")(secret)
        async with harness.agent(
            tools=[whoami, own, "clock"], deps=f"deps of {tenant}", instructions=tenant
        ) as agent:
            assert (await agent.run("Go.")).text == f"deps of {tenant}"
            for name in {"only_a", "only_b", "wipe"} - {own.name}:
                assert (await harness.tools.call(name, {}, agent)).is_error

    async with scripted(echoing("whoami"), clock, wipe) as (harness, model):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, "a")
            nursery.start_soon(serve, "b")
        assert not {"whoami", "only_a", "only_b"} & {each.tool.name for each in harness.tools.list()}
    assert len(model.requests) == 4
    assert all(offered(each) == ["clock", f"only_{each.system}", "whoami"] for each in model.requests)


async def test_a_function_is_read_again_only_if_it_is_wrapped_or_described_anew():
    async def note(text: str) -> str:
        """Take a note."""
        return "plain"

    first = as_tool(note)
    assert as_tool(note) is first

    @functools.wraps(note)
    async def wrapper(**arguments):
        return "wrapped"

    assert await as_tool(wrapper)(text="") == "wrapped"
    note.__doc__ = "Take a short note."
    assert as_tool(note).description == "Take a short note."


async def test_deps_are_not_logged(home):
    async with scripted(["Hi."]) as (harness, _), harness.agent(tools=[whoami], deps="hunter2") as agent:
        await agent.run("Go.")
    assert b"hunter2" not in (home / f"sessions/{agent.id}.jsonl").read_bytes()


async def test_a_resumed_session_keeps_what_is_not_given_again():
    cold, notices = ModelSettings(temperature=0, seed=1), []
    async with scripted(lambda _: "Hi.", clock, wipe, on_notice=notices.append) as (harness, model):
        async with harness.agent(instructions="Be brief.", settings=cold, tools=["clock", refund]) as agent:
            await agent.run("One.", settings=ModelSettings(seed=2))
        for options in ({}, {"tools": [refund]}, {"instructions": "Be long."}):
            async with harness.agent(session=agent.id, **options) as agent:
                await agent.run("Next.")
    assert [(each.system, offered(each), each.settings) for each in model.requests] == [
        ("Be brief.", ["clock", "refund"], ModelSettings(temperature=0, seed=2)),
        ("Be brief.", ["clock"], cold),
        ("Be brief.", ["refund"], cold),
        ("Be long.", [], cold),
    ]
    assert [request_at(agent.session.events, step) for step in (1, 2, 3, 4)] == model.requests
    assert "goes on without refund" in notices[0].text


async def test_a_shared_tool_does_not_stand_in_for_an_own_one_of_its_name():
    async with scripted(["Hi."]) as (harness, _), harness.agent(tools=[tool(name="wipe")(refund)]) as agent:
        await agent.run("Go.")
    async with scripted(["Hi."], wipe) as (harness, model), harness.agent(session=agent.id) as agent:
        await agent.run("Go.")
    assert offered(model.requests[0]) == []


async def test_a_forced_tool_is_forced_once_a_turn():
    async with scripted([call("clock"), "Noon.", call("clock"), "Still."], clock) as (harness, model):
        agent = await harness.agent(settings=ModelSettings(tool_choice="required"))
        await agent.run("When?")
        await agent.run("Now?")
    assert [each.settings.tool_choice for each in model.requests] == ["required", None, "required", None]


async def test_a_forced_tool_is_offered_even_if_a_plugin_would_leave_it_out():
    def narrow(tools: Tools):
        tools.narrow(lambda agent, tools: ())

    async with scripted([call("clock"), "Noon."], clock, plugins=[narrow]) as (harness, model):
        await (await harness.agent()).run("When?", settings=ModelSettings(tool_choice="clock"))
    assert [offered(each) for each in model.requests] == [["clock"], []]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["clok"]}, 'Did you mean "clock"'),
        ({"tools": "clock"}, "tools takes a list"),
        ({"tools": [7]}, "tools takes functions"),
        ({"tools": [refund, refund]}, 'Two tools are named "refund"'),
        ({"tools": [tool(name="clock")(refund)]}, 'Two tools are named "clock"'),
        ({"settings": {"temperature": 0}}, "settings takes a ModelSettings"),
        ({"instructions": 7}, "instructions takes a string"),
        ({"handoffs": ["nobody"]}, "which is no role"),
        ({"handoffs": [Role("a"), Role("b", handoffs=[Role("a")])]}, "Two different roles"),
        ({"tools": [Role("helper", tools=["clock"])]}, "no more shared tools than its parent"),
    ],
)
async def test_bad_options_are_refused_and_leave_nothing_behind(options, message):
    async with scripted([], clock) as (harness, _):
        before = harness.tools.list()
        with pytest.raises(ConfigError, match=message):
            await harness.agent(**options)
        with pytest.raises(TypeError, match='Did you mean "instructions"'):
            await harness.agent(instruction="Hi.")
        assert (await harness.sessions.list(), harness.tools.list()) == ([], before)


async def test_a_hand_off_survives_a_restart_and_can_go_back():
    script = [[call("transfer_to_billing"), call("whoami")], "Billing here."]
    async with scripted(script, wipe) as (harness, first), harness.agent(role=TRIAGE, deps="Ada") as agent:
        await agent.run("Refund me.")
        assert agent.role == "billing"
    assert texts(first.requests[1].messages)[-1] == "Ada"
    script = [call("refund", amount=5), call("transfer_to_triage"), "Bye."]
    async with (
        scripted(script, wipe) as (harness, model),
        harness.agent(session=agent.id, role=TRIAGE) as agent,
    ):
        await agent.run("Five.")
    billing = ("You bill.", ["refund", "transfer_to_triage"])
    triage = ("You greet.", ["transfer_to_billing", "whoami"])
    seen = [(each.system, offered(each)) for each in first.requests + model.requests]
    assert seen == [triage, billing, billing, billing, triage]
    assert texts(model.requests[1].messages)[-1] == "paid 5"
    assert_sound(agent.session.events)


async def test_a_hand_off_whose_turn_ended_first_takes_effect_in_the_next():
    options = {"instructions": "Main.", "handoffs": [Role("sales", instructions="Sell."), Role("other")]}
    async with scripted([[call("transfer_to_sales"), call("transfer_to_other")], "Hi."]) as (harness, model):
        async with harness.agent(max_steps=1, **options) as agent:
            assert (await agent.run("Go.")).reason == "step-limit"
        async with harness.agent(session=agent.id, **options) as agent:
            await agent.run("Well?")
    assert model.requests[1].system == "Sell."
    assert texts(model.requests[1].messages)[-2] == "You have already handed over to sales."


async def test_a_policy_can_refuse_a_hand_off():
    on = {PreExecute: lambda event: Deny("No.")}
    async with scripted([call("transfer_to_billing"), "Sorry."], on=on) as (harness, _):
        agent = await harness.agent(role=TRIAGE)
        await agent.run("Go.")
        assert agent.role == "triage"


async def test_a_role_has_its_model_and_settings_only_while_it_lasts():
    expert = Role("expert", model="scripted/large", settings=ModelSettings(seed=2), handoffs=["main"])
    script = [call("transfer_to_expert"), "Expert here.", call("transfer_to_main"), "Done."]
    options = {"handoffs": [expert], "settings": ModelSettings(seed=1, temperature=0)}
    async with scripted(script) as (harness, model):
        for _ in range(2):
            async with harness.agent(session="s", create=True, **options) as agent:
                await agent.run("Go.")
    assert [(each.model_name, each.settings.seed, each.settings.temperature) for each in model.requests] == [
        ("model", 1, 0),
        ("large", 2, 0),
        ("large", 2, 0),
        ("model", 1, 0),
    ]


async def test_a_rule_may_name_the_tool_of_a_role_that_has_not_come_up():
    rules = [{"id": "permissions", "config": {"deny": ["refund"]}}]
    script = [call("transfer_to_billing"), call("refund", amount=1), "No."]
    async with scripted(script, overrides=rules) as (harness, model), harness.agent(role=TRIAGE) as agent:
        await agent.run("Go.")
    assert "denies it" in texts(model.requests[2].messages)[-1]


async def test_a_role_as_a_tool_has_its_own_tools_and_the_callers_deps():
    clerk = Role("clerk", "Looks up.", instructions="Look it up.", tools=[whoami, "clock"])
    script = [call("clerk", prompt="Who?"), call("whoami"), "It is Ada.", "Hello, Ada."]
    async with scripted(script, clock, wipe) as (harness, model):
        agent = await harness.agent(tools=[clerk, "clock"], deps="Ada", metadata={"tenant": "acme"})
        await agent.run("Greet me.")
        assert len(await harness.sessions.list(metadata={"tenant": "acme"})) == 2
    outer, inner, looked, last = model.requests
    assert (offered(outer), offered(inner), inner.system) == (
        ["clerk", "clock"],
        ["clock", "whoami"],
        "Look it up.",
    )
    assert (texts(looked.messages)[-1], texts(last.messages)[-1]) == ("Ada", "It is Ada.")


@pytest.mark.parametrize("child", ["subagent", Role("subagent2", tools=None)])
async def test_a_subagent_has_no_shared_tool_that_its_parent_lacks(child):
    script = [call(getattr(child, "name", child), prompt="Wipe."), call("wipe"), "Cannot.", "No."]
    async with scripted(script, clock, wipe, plugins=[subagent]) as (harness, model):
        await (await harness.agent(tools=[child, "clock"])).run("Go.")
    assert "wipe" not in offered(model.requests[1])
    assert texts(model.requests[2].messages)[-1].startswith('There is no tool named "wipe"')


async def test_handing_back_after_a_resume_restores_what_the_first_role_had():
    expert = Role("expert", handoffs=["main"])
    script = [call("transfer_to_expert"), "Expert here.", call("transfer_to_main"), "Done."]
    async with scripted(script, clock, wipe) as (harness, model):
        async with harness.agent(instructions="Main.", tools=["clock"], handoffs=[expert]) as agent:
            await agent.run("Go.")
        async with harness.agent(session=agent.id, handoffs=[expert]) as agent:
            await agent.run("Back.")
    assert (model.requests[3].system, offered(model.requests[3])) == (
        "Main.",
        ["clock", "transfer_to_expert"],
    )


async def test_a_pause_in_a_role_that_is_a_tool_goes_on_to_a_typed_answer_elsewhere():
    rules = [{"id": "permissions", "config": {"ask": ["refund"]}}]
    options = {"overrides": rules, "approve": lambda _: Answer("later")}
    tools = [Role("clerk", tools=[refund])]
    async with scripted([call("clerk", prompt="Pay."), call("refund", amount=5)], **options) as (harness, _):
        agent = await harness.agent(tools=tools)
        [waiting] = (await agent.run("Go.", output=list[int], settings=ModelSettings(seed=3))).pending
    async with scripted(["Paid.", call("final_answer", value=[5])], **options) as (harness, model):
        agent = await harness.agent(session=agent.id, tools=tools)
        assert (await agent.resume({waiting.call_id: True})).output == [5]
    assert (texts(model.requests[0].messages)[-1], model.requests[1].settings.seed) == ("paid 5", 3)


async def test_the_subagent_tool_passes_on_the_parents_functions_and_deps_and_no_more():
    script = [
        call("subagent", prompt="Ask."),
        call("subagent", prompt="Who?", tools=["whoami"]),
        [call("whoami"), call("refund", amount=1)],
        *["Done."] * 3,
    ]
    async with scripted(script, clock, wipe, plugins=[subagent]) as (harness, model):
        agent = await harness.agent(tools=["subagent", whoami, refund], handoffs=[Role("sales")], deps="Ada")
        await agent.run("Go.")
        assert [each.tool.name for each in harness.tools.list()].count("whoami") == 1
    assert [offered(each) for each in model.requests[1:3]] == [["refund", "subagent", "whoami"], ["whoami"]]
    who, refused = texts(model.requests[3].messages)[-2:]
    assert (who, refused[:31]) == ("Ada", 'There is no tool named "refund"')


@pytest.mark.parametrize("ending", ["step-limit", "completed", "stopped"])
async def test_a_hand_off_is_made_and_stored_though_the_turn_ends_with_it(ending):
    async def last(call: Call) -> str:
        if ending == "completed":
            call.end_turn()
        elif ending == "stopped":
            call.agent.stop()
        return "Bye."

    async with scripted([[call("transfer_to_sales"), call("last")], "Hi."]) as (harness, model):
        sales = Role("sales", instructions="Sell.")
        async with harness.agent(max_steps=1, tools=[last], handoffs=[sales]) as agent:
            assert ((await agent.run("Go.")).reason, agent.role) == (ending, "sales")
        async with harness.agent(session=agent.id) as agent:
            await agent.run("Well?")
    assert model.requests[1].system == "Sell."


async def test_a_hand_off_outlasts_a_crash_before_the_rest_of_its_reply(home):
    options = {"tools": ["clock"], "handoffs": [Role("sales", instructions="Sell.")]}
    script = [[call("transfer_to_sales"), call("clock")], "Hi.", "Hi."]
    async with scripted(script, clock) as (harness, model):
        async with harness.agent(**options) as agent:
            await agent.run("Go.", key="k")
        [log] = home.rglob("*.jsonl")
        lines = log.read_bytes().splitlines(keepends=True)
        log.write_bytes(b"".join(lines[: 1 + next(n for n, x in enumerate(lines) if b"handed over" in x)]))
        async with harness.agent(session=agent.id, **options) as agent:
            await agent.run("Go.", key="k")
    assert (model.requests[2].system, texts(model.requests[2].messages)[-1]) == ("Sell.", "noon")


async def test_opening_an_agent_is_a_coroutine():
    async with scripted([]) as (harness, _):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(harness.agent)
        assert len([each for each in harness.kernel.plugins() if each.name.startswith("agent ")]) == 1
