import pytest

from snaffle import Agents, Context, PluginError, Tools, Unloaded, tool
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, text


def named(name, says=None):
    @tool(name=name)
    async def fn() -> str:
        return says or name

    return fn


async def test_the_order_is_stable_and_the_list_is_one_object_until_it_changes():
    async with open_rig(named("b"), named("a")) as rig:
        await rig.offer(named("c"), name="other")
        before = rig.tools.schemas(rig.agent)
        assert rig.tools.schemas(await rig.harness.agent()) is before
        await rig.kit.reload()
        assert rig.tools.schemas(rig.agent) == before
        assert rig.offered() == ["a", "b", "c"]


async def test_a_tool_for_one_agent():
    async with open_rig(named("shared")) as rig:
        other, child = await rig.harness.agent(), await rig.kernel.get(Agents).open(parent=rig.agent)
        rig.tools.register(named("own", "first"), agent=rig.agent)
        assert [rig.offered(each) for each in (rig.agent, other, child)] == [
            ["own", "shared"],
            ["shared"],
            ["shared"],
        ]
        assert "no tool named" in text((await rig.turn(call("own"), agent=other))[0])
        rig.tools.register(named("own", "second"), agent=other)
        assert [await rig.says("own"), text(await rig.tools.call("own", {}, other))] == ["first", "second"]
        for name, agent in [("shared", other), ("own", None)]:
            with pytest.raises(PluginError, match="already registered"):
                rig.tools.register(named(name), agent=agent)


async def test_restrictions_intersect_and_bind_descendants():
    async with open_rig(named("a"), named("b"), named("c")) as rig:
        child = await rig.kernel.get(Agents).open(parent=rig.agent)
        rig.tools.restrict(child, ["b", "c", "own"])
        rig.tools.register(named("own"), agent=child)
        assert rig.offered(child) == ["b", "c", "own"]
        handle = rig.tools.restrict(rig.agent, ["a", "b"])
        assert (rig.offered(), rig.offered(child)) == (["a", "b"], ["b"])
        [result] = await rig.turn(call("c"), agent=child)
        assert text(result) == 'There is no tool named "c". Expected one of: b.'
        assert [schema.name for schema in rig.model.requests[-1].tools] == ["b"]
        [hidden] = [each.hidden for each in rig.tools.list(child) if each.tool.name == "c"]
        assert "host has restricted" in hidden
        handle.undo()
        assert rig.offered(child) == ["b", "c", "own"]


@pytest.mark.parametrize("first", ["agent", "plugin"])
async def test_scoped_registrations_end_with_the_agent_or_the_plugin(first):
    async with open_rig(named("shared")) as rig:
        before = rig.tools.list()

        def apply(tools: Tools):
            tools.register(named("own"), agent=rig.agent)
            tools.restrict(rig.agent, ["own"])

        plugin = await rig.kernel.load(apply)
        assert rig.offered() == ["own"]
        await (rig.agent.aclose() if first == "agent" else plugin.unload())
        assert (rig.tools.list(), plugin.holdings(), rig.offered()) == (before, [], ["shared"])
        await rig.agent.aclose()
        with pytest.raises(Unloaded):
            rig.tools.register(named("late"), agent=rig.agent)
        assert (rig.tools.list(), rig.kernel.errors) == (before, ())


async def test_law_21_a_crash_does_not_lift_a_restriction():
    async with open_rig(named("a")) as rig:

        def apply(ctx: Context, tools: Tools):
            tools.restrict(rig.agent, [])

        plugin = await rig.kernel.load(apply, name="jailer")
        plugin.ctx.fail(RuntimeError("Crashed."), "task")
        await rig.kernel.settle()
        assert "jailer has failed" in await rig.says("a")
