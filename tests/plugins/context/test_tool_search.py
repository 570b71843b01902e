"""With too many tools, the model is offered a few and a search, and keeps what it finds."""

import sys

import msgspec
import pytest

from snaffle import ModelSettings, Tools, define_tool, open_harness
from snaffle.plugins.context.tool_search.index import Index
from snaffle.services.history import History
from snaffle.services.log import ToolSchema
from snaffle.testing import ScriptedModel, call
from tests.plugins.core.tools.rig import open_rig, text
from tests.plugins.mcp.rig import connected


def made(name, description="", **options):
    parameters = {"properties": {"id": {"type": "string", "description": "Which record."}}}
    return define_tool(
        name=name, description=description, parameters=parameters, execute=lambda _: name, **options
    )


def many(count):
    return [made(f"table_{n}", f"Read a row of ledger{n}.") for n in range(count)]


WEATHER = made("getForecast", "Tells the weather in a city.")


def offers(model):
    return [[each.name for each in request.tools] for request in model.requests]


@pytest.mark.parametrize(
    ("count", "config", "searching"),
    [(128, {}, False), (129, {}, True), (10, {"max_bytes": 1000}, True), (129, {"pinned": ["*"]}, False)],
)
async def test_search_begins_past_a_threshold_and_ends_below_it(count, config, searching):
    async with open_rig(*many(count), tool_search=config) as rig:
        await rig.turn()
        await rig.kit.unload()
        await rig.offer(WEATHER)
        await rig.turn()
        before, after = offers(rig.model)
        assert before == (["tool_search"] if searching else sorted(each.name for each in many(count)))
        assert after == ["getForecast"]


async def test_what_is_found_is_offered_from_then_on_to_that_session_and_after_a_resume(tmp_path):
    def kit(tools: Tools):
        for each in (*many(1000), WEATHER):
            tools.register(each)

    def harness(model):
        return open_harness(
            plugins=[model, kit], model=model.name, home=tmp_path / "home", workspace=tmp_path
        )

    model = ScriptedModel([call("tool_search", query="weather in Oslo"), call("getForecast"), "Rain.", "Hi."])
    async with harness(model) as first:
        agent = await first.agent()
        assert (await agent.run("Go.")).text == "Rain."
        assert History(agent.session.events).request().tools == model.requests[2].tools
        await (await first.agent()).run("Hello.")
    start, found, later, other = offers(model)
    assert {"bash", "read", "job_output", "tool_search"} <= set(start) and other == start
    assert found == later == sorted([*start, "getForecast"])
    assert len(msgspec.json.encode(model.requests[1].tools)) < 10_000

    async with harness(model := ScriptedModel(["Again."])) as second:
        await (await second.agent(session=agent.id)).run("More.")
    assert offers(model) == [found]


async def test_pinned_tools_an_agents_own_and_those_it_has_called_stay():
    async with open_rig(*many(200), made("always", pinned=True), tool_search={"pinned": ["table_1?"]}) as rig:
        rig.tools.register(made("mine"), agent=rig.agent)
        [result] = await rig.turn(call("table_99"))
        start, after = offers(rig.model)
    assert start == ["always", "mine", *(f"table_{n}" for n in range(10, 20)), "tool_search"]
    assert (text(result), set(after) - set(start)) == ("table_99", {"table_99"})


async def test_a_search_finds_only_what_the_agent_may_call_now():
    async with open_rig(*many(200), WEATHER) as rig:
        rig.tools.register(made("private_weather"), agent=await rig.harness.agent())
        rig.tools.restrict(rig.agent, [*(each.name for each in many(200)), "late"])
        [none] = await rig.turn(call("tool_search", query="weather"))
        assert text(none).startswith("No tool matches") and "eather" not in text(none)
        late = await rig.offer(made("late", "The weather."), name="late")
        [found] = await rig.turn(call("tool_search", query="weather"))
        assert "late: The weather." in text(found) and "late" in offers(rig.model)[-1]
        await late.unload()
        await rig.turn()
        assert offers(rig.model)[-1] == ["tool_search"]


@pytest.mark.parametrize(("count", "offered"), [(0, "tool_search"), (200, "tool_search_")])
async def test_a_tool_of_the_same_name_keeps_it(count, offered):
    async with open_rig(*many(count), made("tool_search")) as rig:
        [result] = await rig.turn(call("tool_search"))
        assert (text(result), offers(rig.model)[0]) == ("tool_search", [offered])


async def test_the_oldest_finds_make_room_at_the_limit():
    async with open_rig(*many(20), tool_search={"max_tools": 3, "results": 1}) as rig:
        await rig.turn(*(call("tool_search", query=f"ledger{n}") for n in (1, 2, 3, 1)))
        assert offers(rig.model)[-2:] == [
            ["table_2", "table_3", "tool_search"],
            ["table_1", "table_3", "tool_search"],
        ]


async def test_finds_keep_within_their_bytes_and_called_tools_stay():
    large = [made(f"large_{n}", f"Sends parcel{n} by post. {'Really. ' * 170}") for n in range(5)]
    async with open_rig(*many(200), *large) as rig:
        [result] = await rig.turn(call("tool_search", query="post"))
        assert offers(rig.model)[-1] == ["large_0", "large_1", "tool_search"]
        assert "first search for its name.\nlarge_2: " in text(result)
        await rig.turn(call("large_1"))
        await rig.turn(call("tool_search", query="large_2"))
        assert offers(rig.model)[-1] == ["large_1", "large_2", "tool_search"]
        await rig.turn([call("tool_search", query="large_3"), call("tool_search", query="large_4")])
        assert offers(rig.model)[-1] == ["large_1", "large_3", "large_4", "tool_search"]


async def test_a_typed_answer_counts_as_a_tool():
    async with open_rig(*many(128)) as rig:
        rig.model.script[:] = [call("final_answer", value=1), "Done."]
        await rig.agent.run("Count.", output=int)
        await rig.agent.run("Go.")
    typed, plain = offers(rig.model)
    assert (typed, len(plain)) == (["tool_search", "final_answer"], 128)


async def test_a_forced_tool_and_a_typed_answer_take_the_place_of_older_finds():
    async with open_rig(*many(20), tool_search={"max_tools": 4, "results": 1}) as rig:
        await rig.turn(*(call("tool_search", query=f"ledger{n}") for n in (1, 2, 3)))
        rig.model.script[:] = [call("table_9"), call("final_answer", value=1)]
        await rig.agent.run("Go.", output=int, settings=ModelSettings(tool_choice="table_9"))
    assert offers(rig.model)[-2:] == [["table_3", "table_9", "tool_search", "final_answer"]] * 2
    assert text(rig.model.requests[-1].messages[-1]) == "table_9"


INDEX = Index(
    [
        ToolSchema("a", "查询指定城市的实时天气", {}),
        ToolSchema("b", "给客户发送电子邮件", {}),
        ToolSchema("c", "查询订单的物流状态，支持SKU编号", {}),
        ToolSchema("d", "会議室を予約します", {}),
        ToolSchema("listPullRequests", "", {}),
        ToolSchema("e", "Books a café table.", {"properties": {"cuisine": {"enum": ["thai", 1]}}}),
        ToolSchema("github_merge", "Not for listPullRequests, pull or requests.", {}),
    ]
)


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("北京今天天气怎么样", "a"),
        ("邮件", "b"),
        ("我的订单到哪了", "c"),
        ("sku", "c"),
        ("予約", "d"),
        ("list pull request", "listPullRequests"),
        ("listPullRequests", "listPullRequests"),
        ("booking cafe", "e"),
        ("Thai", "e"),
        ('merge" NOT (x* name: NEAR', "github_merge"),
        ("merge " + "word " * 100_000, "github_merge"),
        ("?!", None),
        ("", None),
    ],
    ids=range(13),
)
def test_the_index_finds_the_tool(query, best):
    assert [each.name for each in INDEX.search(query, 1)] == ([best] if best else [])


SERVER = """
from mcp.server import MCPServer

server = MCPServer("big")
for n in range(150):
    server.add_tool(lambda: "other", name=f"other_{n}", description="读取账本")

@server.tool(description="计算两个数的和")
def add(numbers: list[int], start: int = 10) -> int:
    return sum(numbers, start)

server.run()
"""


async def test_a_tool_of_an_mcp_server_is_found_and_its_arguments_are_converted():
    async with connected({"big": {"command": sys.executable, "args": ["-c", SERVER]}}) as rig:
        adding = call("mcp__big__add", numbers='[1, "2"]', start=None)
        _, result = await rig.turn(call("tool_search", query="求和计算"), adding)
        assert offers(rig.model)[:2] == [["tool_search"], ["mcp__big__add", "tool_search"]]
        assert (result.is_error, "13" in text(result)) == (False, True)
