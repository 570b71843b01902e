import pytest
import trio

from snaffle import ModelError, Tools, open_harness, tool
from snaffle.services.approval import Answer
from snaffle.services.content import text_of
from snaffle.services.log import ToolResult
from snaffle.testing import ScriptedModel, call
from tests.plugins.workspace.rig import needs_sandbox


def by_task(**scripts):
    """Give each agent the script that its prompt names."""

    async def reply(request):
        task = next(text_of(message.content) for message in request.messages if message.source == "user")
        step = scripts[task].pop(0)
        return await step(request) if callable(step) else step

    return ScriptedModel(reply)


def harness_on(model, *definitions, **config):
    def plugin(tools: Tools):
        for definition in definitions:
            tools.register(definition)

    row = {"id": "subagent", "name": "snaffle.plugins.context.subagent", "config": config}
    return open_harness(
        profile="minimal", plugins=[model, plugin], model=model.name, overrides=[{"insert": [row]}]
    )


def results(events):
    return [event for event in events if isinstance(event, ToolResult)]


def recorder(name, ran):
    @tool(name=name)
    async def record() -> str:
        """Note that it ran."""
        ran.append(name)
        return name

    return record


async def test_subagents_run_together_and_each_has_a_linked_log():
    arrived, both = [], trio.Event()

    async def meet(request):
        arrived.append(mine := f"report {len(arrived)}")
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return mine

    model = by_task(
        top=[[call("subagent", prompt="a"), call("subagent", prompt="b")], "Done."], a=[meet], b=[meet]
    )
    async with harness_on(model) as harness:
        agent = await harness.agent()
        await agent.run("top")
        reports = results(agent.session.events)
        assert sorted(text_of(report.content) for report in reports) == ["report 0", "report 1"]
        for report in reports:
            header, *events = await harness.sessions.read(report.value["session"])
            assert (header.parent, events[-1].reason) == (agent.id, "completed")
        assert [plugin.name for plugin in harness.kernel.plugins() if agent.id in plugin.parent.name] == []


async def test_a_subagent_has_no_tool_that_its_parent_lacks_or_withholds():
    ran = []
    tries = [call("allowed"), call("withheld"), call("forbidden")]
    model = by_task(
        top=[
            call("subagent", prompt="a", tools=["forbidden"]),
            call("subagent", prompt="a", tools=["allowed"]),
            call("subagent", prompt="b"),
            "Done.",
        ],
        a=[tries, "Tried."],
        b=[tries, "Tried."],
    )
    async with harness_on(
        model, *(recorder(name, ran) for name in ["allowed", "withheld", "forbidden"])
    ) as harness:
        agent = await harness.agent()
        harness.tools.restrict(agent, ["subagent", "allowed", "withheld"])
        await agent.run("top")
    assert ran == ["allowed", "allowed", "withheld"]
    assert 'no tool named "forbidden"' in text_of(results(agent.session.events)[0].content)


async def test_depth_is_limited():
    model = by_task(
        top=[call("subagent", prompt="a"), "Done."], a=[call("subagent", prompt="b"), "Did it myself."]
    )
    async with harness_on(model, max_depth=1) as harness:
        await (await harness.agent()).run("top")
    assert "at most 1 deep" in text_of(model.requests[2].messages[-1].content)


@pytest.mark.parametrize(
    ("script", "cause"), [([ModelError("no luck")], "no luck"), ([call("absent")], "limit of 1 steps")]
)
async def test_a_subagent_that_does_not_finish_is_an_error_result(script, cause):
    async with harness_on(
        by_task(top=[call("subagent", prompt="a"), "Done."], a=script), max_steps=1
    ) as harness:
        agent = await harness.agent()
        assert (await agent.run("top")).text == "Done."
    (result,) = results(agent.session.events)
    assert result.is_error
    assert cause in text_of(result.content)


async def test_stopping_the_parent_stops_the_subagents_tool():
    seen = []

    @tool
    async def linger() -> None:
        """Stop the top agent, and wait."""
        agent.stop()
        try:
            await trio.sleep_forever()
        finally:
            seen.append("cancelled")

    async with harness_on(by_task(top=[call("subagent", prompt="a")], a=[call("linger")]), linger) as harness:
        agent = await harness.agent()
        assert (await agent.run("top")).reason == "stopped"
        await harness.kernel.settle()
        assert seen == ["cancelled"]
        (child,) = [info.id for info in await harness.sessions.list() if info.parent == agent.id]
        *_, result, end = await harness.sessions.read(child)
    assert (result.is_error, end.reason) == (True, "stopped")


async def test_session_approvals_reach_a_subagent_and_its_own_reach_nobody_else(tmp_path):
    (work := tmp_path / "work").mkdir()
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    first, second = (call("read", file_path=f"../{name}/file") for name in ("first", "second"))
    model = by_task(
        top=[first, call("subagent", prompt="a"), call("subagent", prompt="b"), second, "Done."],
        a=[first, second, second, "A."],
        b=[second, "B."],
    )
    asked = []

    async def approve(request):
        asked.append((request.call.agent.session.title, request.call.arguments["file_path"].split("/")[1]))
        return Answer("session")

    async with open_harness(plugins=[model], model=model.name, workspace=work, approve=approve) as harness:
        await (await harness.agent()).run("top")
    assert asked == [("top", "first"), ("a", "second"), ("b", "second"), ("top", "second")]


@needs_sandbox
@pytest.mark.parametrize(("mode", "made"), [("read-only", []), ("workspace-write", ["by-bash", "by-write"])])
async def test_a_subagent_works_in_its_parents_sandbox(tmp_path, mode, made):
    (work := tmp_path / "work").mkdir()
    tries = [call("write", file_path=f"{folder}/by-write", content="x") for folder in (work, tmp_path)]
    tries += [call("bash", command=f"touch {folder}/by-bash") for folder in (work, tmp_path)]
    tries += [call("bash", command=f"touch {tmp_path}/unsandboxed", unsandboxed=True)]
    model = by_task(top=[call("subagent", prompt="a"), "Done."], a=[tries, "Tried."])
    row = {"id": "sandbox", "config": {"mode": mode}}
    async with open_harness(
        plugins=[model], model=model.name, overrides=[row], workspace=tmp_path
    ) as harness:
        await (await harness.agent(workspace=work)).run("top")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [*made, "work"]
