"""The tests that every `Prompt` must pass. They need pytest and pytest-trio."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import pytest

from snaffle.harness import Harness
from snaffle.services.agents import Agent
from snaffle.services.history import request_at
from snaffle.services.llm import Request
from snaffle.services.prompt import Prompt
from snaffle.services.tools import Tools, tool
from snaffle.testing.model import ScriptedModel
from snaffle.testing.rows import open_with_row


@attrs.define
class _Bench:
    plugin: str | Path
    config: Mapping[str, object] | None
    model: ScriptedModel = attrs.Factory(lambda: ScriptedModel(lambda _: "Yes."))

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Harness, Prompt, Agent]]:
        async with open_with_row("prompt", self.plugin, self.config, self.model) as harness:
            yield harness, harness.kernel.get(Prompt), await harness.agent()

    async def sent(self, agent: Agent) -> Request:
        await agent.run("Go.")
        return self.model.requests[-1]


@pytest.mark.trio
class PromptContract:
    """Checks what a model is sent when a plugin takes the place of the row `prompt`.

    class TestMyPrompt(PromptContract):
        @pytest.fixture
        def plugin(self):
            return "my_package.prompt"  # or the Path of its file
    """

    @pytest.fixture
    def config(self) -> Mapping[str, object] | None:
        """The row's config. Override this if the plugin needs any."""
        return None

    @pytest.fixture
    def bench(self, plugin: str | Path, config: Mapping[str, object] | None) -> _Bench:
        """Opens a harness with the prompt, and keeps what its model is sent."""
        return _Bench(plugin, config)

    async def test_sections_are_sorted_by_order_and_then_by_name(self, bench: _Bench) -> None:
        async with bench.open() as (_, prompt, agent):
            for name, order in [("b", 0), ("last", 5), ("a", 0), ("z", -5)]:
                prompt.section(name, f"Text of {name}.", order=order)
            system = (await bench.sent(agent)).system
        places = [system.index(f"Text of {name}.") for name in ("z", "a", "b", "last")]
        assert places == sorted(places)

    async def test_a_function_is_asked_about_each_agent_at_each_step(self, bench: _Bench) -> None:
        async with bench.open() as (harness, prompt, agent):
            prompt.section("who", lambda each: f"{each.id} is in turn {each.session.history.turn}.")
            for each, turn in [(agent, 1), (await harness.agent(), 1), (agent, 2)]:
                assert f"{each.id} is in turn {turn}." in (await bench.sent(each)).system

    async def test_a_section_with_no_text_leaves_no_trace(self, bench: _Bench) -> None:
        async with bench.open() as (_, prompt, agent):
            before = prompt.sections(agent)
            prompt.section("none", lambda _: None)
            prompt.section("empty", "")
            assert prompt.sections(agent) == before

    async def test_undoing_one_of_two_equal_sections_leaves_the_other(self, bench: _Bench) -> None:
        async with bench.open() as (_, prompt, agent):
            for left, handle in [(left, prompt.section("twin", "Be brief.")) for left in (1, 0)]:
                handle.undo()
                assert (await bench.sent(agent)).system.count("Be brief.") == left

    async def test_a_section_belongs_to_the_plugin_that_added_it(self, bench: _Bench) -> None:
        def guest(prompt: Prompt) -> None:
            prompt.section("guest", "Be kind.")

        async with bench.open() as (harness, prompt, agent):
            loaded = await harness.kernel.load(guest)
            assert [part.owner for part in prompt.sections(agent) if "Be kind." in part.text] == [loaded.name]
            await loaded.unload()
            assert "Be kind." not in (await bench.sent(agent)).system

    async def test_a_plugin_can_narrow_the_offer_while_it_is_loaded(self, bench: _Bench) -> None:
        def greet() -> None: ...

        def guest(tools: Tools) -> None:
            tools.narrow(lambda _, offered: tuple(each for each in offered if each.name != "greet"))

        async with bench.open() as (harness, _, agent):
            harness.tools.register(tool(greet))
            loaded = await harness.kernel.load(guest)
            assert "greet" not in [each.name for each in (await bench.sent(agent)).tools]
            await loaded.unload()
            assert "greet" in [each.name for each in (await bench.sent(agent)).tools]

    async def test_choices_of_tools_are_made_by_their_order(self, bench: _Bench) -> None:
        def greet() -> None: ...

        def guest(tools: Tools) -> None:
            tools.narrow(lambda _, offered: (), order=1)
            tools.narrow(lambda agent, offered: tools.schemas(agent))

        async with bench.open() as (harness, _, agent):
            harness.tools.register(tool(greet))
            await harness.kernel.load(guest)
            assert not (await bench.sent(agent)).tools

    async def test_tools_are_offered_only_while_the_agent_can_see_them(self, bench: _Bench) -> None:
        @tool
        def greet() -> str:
            """Greet."""
            return "Hello."

        async with bench.open() as (harness, _, agent):
            handle = harness.tools.register(greet, agent=agent)
            assert "greet" in [schema.name for schema in (await bench.sent(agent)).tools]
            assert "greet" not in [schema.name for schema in (await bench.sent(await harness.agent())).tools]
            handle.undo()
            assert "greet" not in [schema.name for schema in (await bench.sent(agent)).tools]

    async def test_law_19_an_unchanged_prompt_is_logged_once(self, bench: _Bench) -> None:
        async with bench.open() as (harness, prompt, agent):
            prompt.section("style", "Be brief.")
            requests = [await bench.sent(agent), await bench.sent(agent)]
            events = await harness.sessions.read(agent.id)
        assert [request_at(events, 1), request_at(events, 2)] == requests
        assert [event.type for event in events].count("prompt/snapshot") == 1
