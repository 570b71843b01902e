"""The tests that every tool registry must pass. They need pytest and pytest-trio."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from snaffle.harness import Harness, open_harness
from snaffle.kernel import Context, PluginError
from snaffle.services.agents import Agent
from snaffle.services.content import text_of
from snaffle.services.log import ToolResult
from snaffle.services.tools import Tool, ToolRegistry, Tools, tool
from snaffle.testing.model import ScriptedModel, call


def _saying(name: str, answer: str = "ran") -> Tool:
    async def say(text: str = "") -> str:
        """Say something."""
        return answer + text

    return tool(name=name)(say)


@asynccontextmanager
async def _open(
    registry: ToolRegistry, home: Path, model: ScriptedModel | None = None
) -> AsyncIterator[Harness]:
    """Open a harness whose only tools are those that the test registers, in `registry`."""

    def provider(ctx: Context) -> None:
        ctx.provide(ToolRegistry, registry)

    model = model or ScriptedModel()
    off = [
        {"id": row, "disabled": True} for row in ("tool-registry", "job-tools", "result-limits", "watchdog")
    ]
    async with open_harness(
        profile="minimal", plugins=[provider, model], model=model.name, overrides=off, home=home
    ) as harness:
        yield harness


def _offered(harness: Harness, agent: Agent | None) -> list[str]:
    return [schema.name for schema in harness.tools.schemas(agent)]


async def _answer(harness: Harness, name: str, agent: Agent | None) -> str:
    return text_of((await harness.tools.call(name, {}, agent)).content)


@pytest.mark.trio
class ToolRegistryContract:
    """Tests a `ToolRegistry` under the real pipeline. Give it a `registry` fixture that starts empty.

        class TestMyRegistry(ToolRegistryContract):
            @pytest.fixture
            def registry(self):
                return MyRegistry()

    No test registers more than three tools for an agent, and the registry must offer that many.
    """

    async def test_tools_are_offered_and_listed_by_name(self, registry: ToolRegistry, tmp_path: Path) -> None:
        async with _open(registry, tmp_path) as harness:
            agent, names = await harness.agent(), list[str]()
            for name in ("b", "c", "a"):
                harness.tools.register(_saying(name))
                names = sorted([*names, name])
                assert _offered(harness, agent) == _offered(harness, None) == names
                assert [entry.tool.name for entry in registry.entries()] == names

    async def test_the_offer_stays_the_same_until_a_change(
        self, registry: ToolRegistry, tmp_path: Path
    ) -> None:
        async with _open(registry, tmp_path) as harness:
            harness.tools.register(_saying("a"))
            agent = await harness.agent()
            assert harness.tools.schemas(agent) is harness.tools.schemas(agent)
            copy = list(earlier := registry.offered(agent))
            harness.tools.register(_saying("b"))
            assert list(earlier) == copy

    async def test_a_tool_goes_with_its_plugin(self, registry: ToolRegistry, tmp_path: Path) -> None:
        def kit(tools: Tools) -> None:
            tools.register(_saying("a"))

        async with _open(registry, tmp_path) as harness:
            agent, plugin = await harness.agent(), await harness.kernel.load(kit)
            await plugin.reload()
            assert (_offered(harness, agent), await _answer(harness, "a", agent)) == (["a"], "ran")
            await plugin.unload()
            assert (_offered(harness, agent), list(registry.entries())) == ([], [])
            assert "no tool named" in await _answer(harness, "a", agent)

    async def test_agents_never_see_each_others_tools(self, registry: ToolRegistry, tmp_path: Path) -> None:
        async with _open(registry, tmp_path) as harness:
            first, second, third = [await harness.agent() for _ in range(3)]
            harness.tools.register(_saying("shared"))
            for agent in (first, second):
                assert _offered(harness, agent) == ["shared"]
                harness.tools.register(_saying("own", agent.id), agent=agent)
            for agent in (first, second):
                assert _offered(harness, agent) == ["own", "shared"]
                assert await _answer(harness, "own", agent) == agent.id
            for outsider in (third, None):
                assert _offered(harness, outsider) == ["shared"]
                assert registry.find("own", outsider) is None
            await first.aclose()
            assert [entry.agent for entry in registry.entries()] == [second, None]

    @pytest.mark.parametrize(
        ("first_own", "then_own"), [(False, False), (False, True), (True, False), (True, True)]
    )
    async def test_a_clash_is_refused_and_changes_nothing(
        self, registry: ToolRegistry, tmp_path: Path, first_own: bool, then_own: bool
    ) -> None:
        async with _open(registry, tmp_path) as harness:
            agent = await harness.agent()
            harness.tools.register(_saying("a", "first"), agent=agent if first_own else None)
            with pytest.raises(PluginError, match="already registered"):
                harness.tools.register(_saying("a", "second"), agent=agent if then_own else None)
            assert (len(registry.entries()), await _answer(harness, "a", agent)) == (1, "first")

    async def test_a_fallback_gives_way_and_returns(self, registry: ToolRegistry, tmp_path: Path) -> None:
        async with _open(registry, tmp_path) as harness:
            agent, other = await harness.agent(), await harness.agent()
            shared = harness.tools.register(_saying("a", "shared"))
            harness.tools.register(_saying("a", "fallback"), fallback=True)
            assert await _answer(harness, "a", agent) == "shared"
            shared.undo()
            own = harness.tools.register(_saying("a", "own"), agent=agent)
            with pytest.raises(PluginError, match="already registered"):
                harness.tools.register(_saying("a", "shared"))
            assert [await _answer(harness, "a", each) for each in (agent, other)] == ["own", "fallback"]
            assert [entry.agent for entry in registry.offered(agent)] == [agent]
            own.undo()
            assert await _answer(harness, "a", agent) == "fallback"

    async def test_restrictions_and_guards_hold(self, registry: ToolRegistry, tmp_path: Path) -> None:
        async with _open(registry, tmp_path) as harness:
            agent = await harness.agent()
            for name in ("a", "b", "c"):
                harness.tools.register(_saying(name))
            harness.tools.restrict(agent, ["a", "b"])
            harness.tools.guard(lambda call: "Not b." if call.name == "b" else None)
            assert _offered(harness, agent) == ["a", "b"]
            assert await _answer(harness, "a", agent) == "ran"
            assert "Not b." in await _answer(harness, "b", agent)
            assert "no tool named" in await _answer(harness, "c", agent)

    async def test_a_model_is_offered_a_tool_and_calls_it(
        self, registry: ToolRegistry, tmp_path: Path
    ) -> None:
        model = ScriptedModel([call("a", text=" well"), "Done."])
        async with _open(registry, tmp_path, model) as harness:
            harness.tools.register(_saying("a"))
            await (await harness.agent()).run("Go.")
        [schema], result = model.requests[0].tools, model.requests[1].messages[-1]
        assert (schema.name, list(schema.parameters["properties"])) == ("a", ["text"])
        assert isinstance(result, ToolResult) and text_of(result.content) == "ran well"
