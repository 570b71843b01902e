"""Budgets, commands, code mode and the agent's own plugins, by way of the HTTP API and the pages."""

import base64
import re

from snaffle.plugins.web import timeline
from snaffle.plugins.web.logs import Log
from snaffle.services.log import SessionFormat, ToolCalled, ToolResult, TurnEnd, TurnStart
from snaffle.testing import call
from tests.plugins.web.rig import NO_LOCAL, open_rig
from tests.plugins.workspace.rig import needs_sandbox

PLUGIN = """
from snaffle import Tools, tool

@tool
def twice(number: int) -> int:
    "Double it."
    return 2 * number

def apply(tools: Tools):
    tools.register(twice)
"""


def rows(*plugins):
    return [NO_LOCAL, {"insert": [{"id": name, "name": f"snaffle.plugins.{name}"} for name in plugins]}]


async def test_a_turn_and_a_session_keep_their_budgets():
    async with open_rig(
        lambda request: call("greet", name=str(len(request.messages))), idle_seconds=0
    ) as rig:
        path = f"/api/sessions/{(id := await rig.session())}"
        reply = await rig.say(id, "Go.", wait=True, budget={"tool_calls": 1})
        assert (reply["reason"], reply["steps"]) == ("budget", 2)
        await rig.ok("PUT", f"{path}/budget", tool_calls=3)
        assert (await rig.say(id, "Go.", wait=True))["steps"] == 3
        assert (await rig.ok("GET", path))["budget"] == {"tool_calls": 3}
        assert "unknown field `token`" in await rig.refused("PUT", f"{path}/budget", token=5)
        assert "from 0 up" in await rig.refused("POST", f"{path}/turns", text="Go.", budget={"cost": -1})
        assert "steer" in await rig.refused("POST", f"{path}/turns", text="Go.", budget={}, steer=True)
        await rig.ok("PUT", f"{path}/budget")
        assert (await rig.ok("GET", path))["budget"] == {}


async def test_a_turn_is_shown_with_its_secrets_masked_and_undone(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", key := "sk-0123456789abcdefghij")
    (workspace := tmp_path / "workspace").mkdir()
    (file := workspace / "a.txt").write_text(f"{key}\none\n")
    edit = call("edit", file_path="a.txt", old_string="one", new_string="two")
    script = [call("read", file_path="a.txt"), edit, "Done."]
    async with open_rig(script, profile="default", enable=["undo"], workspace=workspace) as rig:
        path = f"/api/sessions/{(id := await rig.session('Go.'))}/commands"
        assert " [secret]\n-one\n+two" in (await rig.ok("POST", path, text="/diff"))["output"]
        assert key not in (await rig.ok("POST", f"/ui/sessions/{id}/say", text="/diff"))["output"]
        assert "undone" in (await rig.ok("POST", path, text="/undo"))["output"]
        assert file.read_text() == f"{key}\none\n"
        assert "slash" in await rig.refused("POST", path, text="undo")


async def test_a_long_scripts_card_shows_its_last_calls_and_those_that_failed():
    code = "try: await greet()\nexcept RuntimeError: pass\nfor n in range(30): await greet(name=str(n))"
    async with open_rig([call("run_code", code=code), "Done."], overrides=rows("code_mode")) as rig:
        page = await rig.html(f"/sessions/{await rig.session('Go.')}")
    assert re.findall(r'class="tool (\w+)"', page) == ["done", "failed", *["done"] * 10]
    assert "20 of its 31 calls" in page


def test_a_change_of_format_takes_no_time_out_of_the_timeline():
    called = ToolCalled("a", "run_code", {}, seq=2, time=1.0)
    result = ToolResult("a", "run_code", False, (), timings={"execute": 4.0}, seq=4, time=5.0)
    events = [
        TurnStart(1, seq=1, time=1.0),
        called,
        SessionFormat(2, seq=3, time=4.0, source="session"),
        result,
    ]
    (log := Log("s")).merge([*events, TurnEnd("interrupted", seq=5, time=900.0, source="session")])
    assert timeline.draw(log.events, log).seconds == 4


@needs_sandbox
async def test_a_plugin_is_approved_shown_as_confined_and_kept(tmp_path):
    (workspace := tmp_path / "workspace").mkdir()
    (workspace / "double.py").write_text(PLUGIN)
    script = [call("plugin_load", path="double.py"), *[call("twice", number=21), "Done."] * 2]
    async with open_rig(
        script, profile="default", overrides=rows("plugin_tools"), workspace=workspace
    ) as rig:
        path = f"/api/sessions/{(id := await rig.session())}"
        async with rig.stream(f"{path}/stream") as stream:
            await rig.say(id, "Go.")
            asked = await stream.until("approval/request")
            assert asked["card"]["body"] == PLUGIN
            await rig.ok("POST", f"/api/approvals/{asked['id']}", choice="once")
            used = await stream.until("tool/call", name="twice")
            await stream.until("turn/end")
        assert "run again" not in (await rig.ok("GET", f"/ui/sessions/{id}/events/{used['seq']}"))["html"]
        page = await rig.html((await rig.http.get(f"/plugins/{used['owner']}")).headers["location"])
        assert "<dd>In a sandboxed process of its own" in page
        assert "Every session" in (await rig.ok("POST", f"{path}/commands", text="/keep double"))["output"]
        [result] = await rig.events(await rig.session("Again."), "tool/result")
        assert result["content"][0]["text"] == "42"


async def test_a_page_names_its_images_and_does_not_hold_them():
    data = b"\x89PNG\r\n\x1a\n" + bytes(300_000)
    async with open_rig(["Seen."]) as rig:
        id = await rig.session()
        await rig.say(id, "Look.", wait=True, files=[{"name": "a", "data": base64.b64encode(data).decode()}])
        [step] = await rig.events(id, "step/start")
        inspector = (await rig.ok("GET", f"/ui/sessions/{id}/events/{step['seq']}"))["html"]
        for page in await rig.html(f"/sessions/{id}"), inspector:
            [address] = re.findall(r'class="picture" src="(.*?)"', page)
            served = await rig.http.get(address)
            assert len(page) < len(data) and (served.content, served.headers["content-type"]) == (
                data,
                "image/png",
            )
        await rig.refused("GET", f"{address[:-1]}0", 404)
