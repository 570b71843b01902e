"""What crosses to a plugin's process, and what is refused."""

import os
import re
import sys

import pytest

from snaffle import ConfigError, Image, NotReady, PluginError, Text, tool
from snaffle.kernel.tree import Program
from snaffle.services.cards import GenericCard
from snaffle.services.commands import Commands
from snaffle.services.log import ToolResult
from snaffle.services.processes import Processes
from snaffle.services.prompt import Prompt
from snaffle.services.tools import PostExecute, PreExecute, Progress, Replace
from snaffle.support.tracebacks import describe
from snaffle.testing import call
from tests.process.rig import opened, row, until, write

pytestmark = pytest.mark.trio

KIT = """
import attrs, pathlib, snaffle.services.cards as cards
from snaffle.services.commands import Commands

@attrs.frozen
class Config:
    greeting: str
    file: pathlib.Path
    times: int

def apply(tools: Tools, prompt: Prompt, commands: Commands, host: Host, config: Config):
    @tool(
        parallel=True,
        timeout=lambda arguments: 30,
        render=lambda arguments, value: f"<{value['text']}>",
        present_call=lambda arguments: cards.GenericCard(f"Greeting {arguments['name']}"),
        present_result=lambda arguments, value: cards.GenericCard("Greeted"),
    )
    async def greet(name: str, call: Call) -> dict[str, str]:
        "Greet someone."
        call.progress("one ")
        return {"text": f"{config.greeting * config.times}, {name}"}

    @tool
    def picture(call: Call):
        call.progress("two")
        return [Text(str(config.file)), Image("image/png", b"\\x89PNG")]

    @tool
    async def numbers() -> list[float | int]:
        return [10**30, float("inf"), os.getpid()]

    @tool
    async def nothing() -> None: ...

    @tool
    async def broken():
        print("about to break")
        raise KeyError("oops")

    async def where(agent, line):
        return f"{line} {agent.workspace == host.workspace}"

    for each in (greet, picture, numbers, nothing, broken):
        tools.register(each)
    prompt.section("fixed", "Be brief.")
    prompt.section("made", lambda agent: f"You are {agent.id}.")
    commands.register("where", "Say where.", where)
"""


@pytest.mark.parametrize("runtime", ["trio", "asyncio"])
async def test_tools_sections_commands_and_config_cross(tmp_path, monkeypatch, runtime):
    path = write(tmp_path, "kit", f"runtime = {runtime!r}\n{KIT}")
    monkeypatch.setenv("TIMES", "2")
    (patch := tmp_path / "patch.yml").write_text(
        "- insert: [{id: kit, name: ./kit.py, process: true,"
        " config: {greeting: Hi, file: ./a.png, times: '${TIMES}'}}]"
    )
    async with opened(tmp_path, patches=[patch]) as rig:
        assert not any(getattr(each, "__file__", None) == str(path) for each in [*sys.modules.values()])
        progress, cards, events = [], [], []
        rig.kernel.on(Progress, lambda event: progress.append(event.text))
        rig.kernel.on(PreExecute, lambda event: cards.append(event.call.card))
        rig.model.script[:] = [call("greet", name="Ada"), "Done."]
        agent = await rig.harness.agent()
        await agent.run("Go.", on_event=events.append)
        [result] = [event for event in events if isinstance(event, ToolResult)]
        assert (result.content, result.value) == ((Text("<HiHi, Ada>"),), {"text": "HiHi, Ada"})
        assert (cards, result.card) == ([GenericCard("Greeting Ada")], GenericCard("Greeted"))
        assert (await rig.call("picture")).content == (
            Text(f"{tmp_path}/a.png"),
            Image("image/png", b"\x89PNG"),
        )
        assert "".join(progress) == "one two"
        large, infinite, pid = (await rig.call("numbers")).value
        assert (large, infinite) == (10**30, float("inf")) and pid != os.getpid()
        assert not (await rig.call("nothing")).is_error
        assert "name" in await rig.text("greet", name=[])
        [schema] = [each for each in rig.harness.tools.schemas() if each.name == "greet"]
        assert (schema.description, schema.parameters["required"]) == ("Greet someone.", ["name"])

        assert await rig.text("broken") == "KeyError: 'oops'"
        line = path.read_text().splitlines().index('        raise KeyError("oops")') + 1
        assert any(f"{path}:{line}: raise KeyError" in notice for notice in rig.notices)
        await until(lambda: "kit: about to break" in rig.notices)

        rig.model.script[:] = ["Done."]
        await agent.run("Take a step.")
        sections = {section.name: section.text for section in rig.kernel.get(Prompt).sections(agent)}
        assert (sections["fixed"], sections["made"]) == ("Be brief.", f"You are {agent.id}.")
        assert await rig.kernel.get(Commands).run(agent, "/where here") == "here True"

        rig.kernel.on(PostExecute, lambda event: Replace({"text": "hidden"}))
        assert await rig.text("greet", name="Ada") == '{"text": "hidden"}'


async def test_each_policy_event_crosses(tmp_path):
    path = write(
        tmp_path,
        "rules",
        """
        def apply(ctx: Context, tools: Tools):
            seen = []

            async def wrap(event, next):
                if event.call.arguments.get("word") == "cached":
                    return "from the cache"
                with trio.move_on_after(0.05 if event.call.arguments.get("word") == "slow" else 60):
                    return await next(event)
                return Outcome.error("too slow")

            def before(event):
                return {"deny": Deny("no"), "ask": Ask("sure?")}.get(event.call.arguments.get("word"))

            ctx.on(PreExecute, before)
            tools.guard(lambda call: "guarded" if call.arguments.get("word") == "guard" else None)
            ctx.on(Execute, wrap)
            ctx.on(PostExecute, lambda event: AddContext("!") if event.outcome.value == "add" else None)
            ctx.on(Finished, lambda event: seen.append(event.result.is_error))
            tools.register(tool(name="seen")(lambda: seen))
        """,
    )

    @tool
    async def echo(word: str) -> str:
        if word == "slow":
            await until(lambda: False)
        return word

    async with opened(tmp_path, row(path), approve=lambda request: request.reason == "sure?") as rig:
        rig.harness.tools.register(echo)
        expected = {
            "deny": "Denied by rules: no",
            "guard": "Denied by rules: guarded",
            "ask": "ask",
            "add": "add\n\n!",
            "cached": "from the cache",
            "slow": "too slow",
        }
        assert {word: await rig.text("echo", word=word) for word in expected} == expected
        assert (await rig.call("seen")).value == [True, True, False, False, False, True]


@pytest.mark.parametrize(("provider", "user"), [(True, False), (False, True), (True, True)])
async def test_a_service_crosses_either_way_and_between_two_processes(tmp_path, provider, user):
    write(
        tmp_path,
        "contract",
        """
        import dataclasses, typing

        @dataclasses.dataclass
        class Order:
            id: int
            data: bytes

        class Missing(LookupError): ...

        class Orders(typing.Protocol):
            async def find(self, id: int, *, data: bytes = b"") -> Order: ...
        """,
    )
    shop = write(
        tmp_path,
        "shop",
        """
        from contract import Missing, Order, Orders

        class Shop:
            async def find(self, number, *, data=b""):
                if number < 0:
                    raise Missing(number)
                return Order(number, data)

        def apply(ctx: Context):
            ctx.provide(Orders, Shop())
        """,
    )
    desk = write(
        tmp_path,
        "desk",
        """
        from contract import Missing, Order, Orders

        def apply(tools: Tools, orders: Orders):
            @tool
            async def look(id: int | str) -> str:
                try:
                    return str(await orders.find(id=id, data=b"x") == Order(id, b"x"))
                except Missing as error:
                    return f"missing {error}"

            tools.register(look)
        """,
    )
    async with opened(tmp_path, row(desk, user), row(shop, provider)) as rig:
        assert [await rig.text("look", id=id) for id in (7, -1)] == ["True", "missing -1"]
        assert 'The argument "id" of Orders.find is not' in await rig.text("look", id="seven")
        await rig.tree.plugins["shop"].unload()
        assert "no tool named" in await rig.text("look", id=7)
        with pytest.raises(NotReady, match="desk waits for Orders"):
            await rig.tree.ready()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def apply(agents: Agents): ...", "The service Agents cannot cross"),
        (
            "def apply(ctx: Context): ctx.on(Progress, print)",
            r"The event Progress cannot cross(?s:.*)bad.py:4",
        ),
        ("class Saved(Emit): ...\ndef apply(): ...", "The event Saved cannot cross"),
        ("def apply(tools: Tools): tools.schemas()", "Tools.schemas cannot cross"),
        (
            "import typing\nclass Db(typing.Protocol):\n  def get(self): ...\ndef apply(db: Db): ...",
            "Db.get, which is not an async method, cannot cross",
        ),
        ("def apply(:", r"SyntaxError(?s:.*)bad.py:4"),
        ("os._exit(3)", "The process of bad exited with status 3"),
    ],
)
async def test_what_cannot_cross_or_load_is_refused_by_name(tmp_path, source, message):
    with pytest.raises(Exception) as caught:
        async with opened(tmp_path, row(write(tmp_path, "bad", source))):
            pass
    assert re.search(message, describe(caught.value))


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("process: {memory: lots}", "patch.yml:2: process.memory: write a size with its unit"),
        ("process: {sandbx: true}", 'Did you mean "sandbox"'),
        ("process: {python: ./none}", "patch.yml:2: there is no program at"),
        ("process: true,\n  config: {size: big}", "patch.yml:3: plain: config.size: expected a whole number"),
    ],
)
async def test_a_wrong_option_or_config_is_shown_with_its_line(tmp_path, rest, message):
    write(tmp_path, "plain", "def apply(config: dict[str, int]): ...")
    (patch := tmp_path / "patch.yml").write_text(f"- insert: [{{id: plain, name: ./plain.py,\n  {rest}}}]")
    with pytest.raises(ConfigError, match=message):
        async with opened(tmp_path, patches=[patch]):
            pass


async def test_a_host_can_run_a_fixed_text_with_tools_alone_for_one_agent(tmp_path):
    path = tmp_path / "not" / "there.py"
    source = (
        b"from snaffle import *\ndef apply(tools: Tools):\n  tools.register(tool(name='one')(lambda: 1))\n"
    )
    async with opened(tmp_path) as rig:
        agent, other = await rig.harness.agent(), await rig.harness.agent()

        def mount(text):
            program = Program(path, texts={path: text})
            target = rig.kernel.get(Processes).stand_in(program, kinds=["tool"], agent=agent)
            return agent.ctx.plugin(target, name="mine")

        await (plugin := mount(source)).ready()
        assert (await rig.harness.tools.call("one", {}, agent)).value == 1
        assert (await rig.harness.tools.call("one", {}, other)).is_error
        await plugin.unload()
        with pytest.raises(PluginError, match="mine may not add the listener tools/guard"):
            await mount(source + b"  tools.guard(print)\n").ready()
        assert "no tool named" in await rig.text("one")
