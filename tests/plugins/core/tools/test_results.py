import asyncio
import math
import sys
from typing import Any

import pydantic
import pytest
import trio

from snaffle import Call, Image, PluginError, Text, ToolError, define_tool, tool
from snaffle.services.cards import DiffCard, GenericCard, TerminalCard
from snaffle.services.log import ToolCalled
from snaffle.services.tools import Progress
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text

PICTURE = Image("image/png", b"\x89PNG")


def giving(value, **options):
    @tool(**options)
    async def give():
        return value

    return give


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (PICTURE, (PICTURE,)),
        ([Text("a"), PICTURE], (Text("a"), PICTURE)),
        ([], (Text("[]"),)),
        ("a\ud800", (Text("a\ufffd"),)),
        ({"k\udfff": ["\ud800"]}, (Text('{"k\ufffd":["\ufffd"]}'),)),
        (Text("\ud800"), (Text("\ufffd"),)),
    ],
    ids=range(6),
)
async def test_what_the_model_gets(value, content):
    async with open_rig(giving(value)) as rig:
        [result] = await rig.turn(call("give"))
        assert (result.is_error, result.content) == (False, content)


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("definition", "complaint"),
    [
        (giving(object()), "no form in JSON"),
        (giving(circular()), "breaks its output schema"),
        (giving(Image("image/png", "text")), "bytes of the file"),
        (giving(1, render=lambda arguments, value: 1 / 0), "ran, but its result could not be rendered"),
        (giving(1, render=lambda arguments, value: None), "not NoneType"),
    ],
)
async def test_a_value_that_cannot_be_shown_is_an_error(definition, complaint):
    async with open_rig(definition) as rig:
        [result] = await rig.turn(call("give"))
        assert result.is_error and complaint in text(result)


async def test_a_value_of_the_wrong_type_is_an_error():
    @tool
    async def count() -> list[int]:
        return [1, "two"]

    async with open_rig(count) as rig:
        assert '[1]: "two" is not of type "integer"' in await rig.says("count")


@pytest.mark.parametrize(("value", "logged"), [([1], [1]), ("text", None), (list(range(2000)), None)])
async def test_the_log_has_the_value_only_when_it_is_small_and_says_more(value, logged):
    async with open_rig(giving(value)) as rig:
        assert (await rig.turn(call("give")))[0].value == logged
        assert (await rig.call("give")).value == value


async def test_the_user_gets_the_line_of_an_exception_and_the_model_its_message():
    @tool
    async def fail(politely: bool):
        raise ToolError("No such city.") if politely else KeyError("\ud800")

    async with open_rig(fail) as rig:
        assert (await rig.says("fail", politely=True), rig.notices) == ("No such city.", [])
        [result] = await rig.turn(call("fail", politely=False))
        assert text(result).startswith("KeyError") and __file__ not in text(result)
        [notice] = rig.notices
        assert f"{__file__}:" in notice and "services" + "/tools/pipeline" not in notice


async def test_sys_exit_in_a_tool_ends_only_the_call():
    async with open_rig(tool(name="leave")(lambda: sys.exit(3))) as rig:
        assert "SystemExit(3)" in await rig.says("leave")


async def test_a_tool_that_awaits_asyncio_is_told_what_to_do():
    @tool
    async def nap(seconds: float):
        await asyncio.sleep(seconds)

    async with open_rig(nap) as rig:
        assert "snaffle.aio" in await rig.says("nap", seconds=0)
        assert "snaffle.aio" in await rig.says("nap", seconds=1)


async def test_cards_are_in_the_log_after_their_plugin_is_gone():
    act, _ = recorder(
        present_call=lambda arguments: TerminalCard(arguments["what"] + "\ud800"),
        present_result=lambda arguments, value: DiffCard("a.txt", value),
    )
    async with open_rig(act) as rig:
        await rig.turn(call("act", what="ls"))
        await rig.kit.unload()
        events = await rig.harness.sessions.read(rig.agent.id)
    cards = [event.card for event in events if hasattr(event, "card")]
    assert cards == [TerminalCard("ls\ufffd"), DiffCard("a.txt", "did ls")]


@pytest.mark.parametrize("presenter", [lambda *_: 1 / 0, lambda *_: "junk", lambda *_: GenericCard(7)])
async def test_a_broken_presenter_is_reported_and_the_call_has_no_card(presenter):
    async with open_rig(recorder(present_call=presenter, present_result=presenter)[0]) as rig:
        [result] = await rig.turn(call("act"))
        [called] = [event for event in rig.agent.session.events if isinstance(event, ToolCalled)]
        assert (text(result), result.card, called.card) == ("did", None, None)
        assert [error.during for error in rig.kernel.errors] == ["presenter for act"] * 2


async def test_progress_from_a_thread_is_emitted_in_trio():
    @tool
    def work(call: Call) -> None:
        call.progress("one\n")
        call.progress("two\n")

    heard = []
    async with open_rig(work) as rig:
        await rig.listen(Progress, lambda event: heard.append((event.text, trio.lowlevel.in_trio_run())))
        await rig.call("work")
        await trio.testing.wait_all_tasks_blocked()
    assert heard == [("one\n", True), ("two\n", True)]


async def test_a_plain_function_may_return_a_coroutine():
    async def fetch(city):
        await trio.lowlevel.checkpoint()
        return f"sunny in {city}"

    weather = define_tool(name="weather", description="", parameters={}, execute=lambda a: fetch(a["city"]))
    async with open_rig(weather) as rig:
        assert await rig.says("weather", city="Oslo") == "sunny in Oslo"


async def test_a_method_is_a_tool_once_it_is_bound():
    class Counter:
        def add(self, n: int) -> int:
            return n + 1

    async with open_rig(tool(Counter().add)) as rig:
        assert await rig.says("add", n=1) == "2"
        with pytest.raises(PluginError, match=r"register tool\(instance\.method\)"):
            await rig.offer(tool(name="unbound")(Counter.add))


async def test_nan_and_infinities_are_spelled_out():
    class Figures(pydantic.BaseModel):
        mean: float

    @tool
    async def stats() -> dict[str, float | None]:
        return {"mean": math.nan, "max": math.inf, "min": -math.inf, "none": None}

    @tool
    async def model() -> Figures:
        return Figures(mean=math.inf)

    @tool
    async def count() -> int:
        return math.nan

    async with open_rig(stats, model, count) as rig:
        [result] = await rig.turn(call("stats"))
        assert text(result) == '{"mean":NaN,"max":Infinity,"min":-Infinity,"none":null}'
        assert result.value == {"mean": "NaN", "max": "Infinity", "min": "-Infinity", "none": None}
        assert (await rig.call("stats")).value["max"] == math.inf
        assert await rig.says("model") == '{"mean":Infinity}'
        assert "breaks its output schema" in await rig.says("count")
        assert "NaN or an infinity" in await rig.says("stats", limit=math.inf)


@pytest.mark.parametrize("hint", [float, float | None, Any, list[float], dict[str, Any]])
async def test_pydantic_does_not_hide_an_infinity(hint):
    inner = {list[float]: [math.inf], dict[str, Any]: {"a": math.inf}}.get(hint, math.inf)
    async with open_rig(giving(pydantic.create_model("Figure", x=(hint, ...))(x=inner))) as rig:
        assert "Infinity" in await rig.says("give")
