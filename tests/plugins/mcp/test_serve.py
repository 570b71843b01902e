"""`snaffle mcp serve`, as a process, under the SDK's client."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
import trio
from mcp import Client, StdioServerParameters, stdio_client, types

from tests import forks
from tests.plugins.mcp.rig import PLUGIN, connected, until

KIT = '''
import os
from pathlib import Path

import trio

from snaffle import Call, Tools, tool
from snaffle.services.content import Image

print("printed on import")


@tool
def add(a: int, b: int) -> dict[str, int]:
    """Add."""
    print("printed in a call", end="")
    os.system("echo printed by a child; cat")
    return {"sum": a + b}


@tool
async def picture() -> Image:
    return Image("image/png", b"png")


@tool
async def leak() -> dict[str, str]:
    return {"key": os.environ["MY_API_KEY"]}


@tool
async def touch(name: str) -> str:
    Path(name).touch()
    return "touched"


@tool
async def wait(call: Call) -> None:
    call.progress(os.environ["MY_API_KEY"])
    try:
        await trio.sleep_forever()
    finally:
        Path("cancelled").touch()


def apply(tools: Tools) -> None:
    for each in (add, picture, leak, touch, wait):
        tools.register(each)
'''
PATCH = """
- insert: [{id: kit, name: ./kit.py}]
- id: permissions
  config: {ask: [touch], deny: [touch(forbidden)]}
"""
SERVE = ["-m", "snaffle", "mcp", "serve", "--patch", "patch.yml"]
both_protocols = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", forks.Popen)  # The SDK starts the server.
    (tmp_path / "kit.py").write_text(KIT)
    (tmp_path / "patch.yml").write_text(PATCH)

    @contextlib.asynccontextmanager
    async def connect(mode="legacy", **options):
        env = os.environ | {"MY_API_KEY": "sk-1234567890"}
        server = StdioServerParameters(command=sys.executable, args=SERVE, cwd=tmp_path, env=env)
        with open(tmp_path / "stderr", "w") as errors:
            async with Client(stdio_client(server, errors), mode=mode, **options) as opened:
                yield opened

    return connect


async def says(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


@both_protocols
async def test_tools_run_behind_their_policies(client, mode, tmp_path):
    async with client(mode) as c:
        tools = {each.name: each for each in (await c.list_tools()).tools}
        assert tools["add"].input_schema["required"] == ["a", "b"] and "subagent" not in tools
        assert (await c.call_tool("add", {"a": 1, "b": 2})).structured_content == {"sum": 3}
        assert (await c.call_tool("picture")).content[0].data == "cG5n"
        leaked = (await c.call_tool("leak")).model_dump_json()
        assert "[secret]" in leaked and "sk-1234567890" not in leaked
        assert (await c.call_tool("add", {"a": "1"})).is_error
        assert 'Did you mean "add"' in await says(c, "ad")
        assert "denies" in await says(c, "touch", name="forbidden")
        assert "nobody to ask" in await says(c, "touch", name="asks")
        assert "def add" in await says(c, "read", file_path="kit.py")
    assert not (tmp_path / "forbidden").exists() and not (tmp_path / "asks").exists()


@both_protocols
async def test_the_clients_user_is_asked(client, mode, tmp_path):
    answers, asked = [], []

    async def on_form(context, form):
        asked.append(form.message)
        action, content = answers.pop()
        return types.ElicitResult(action=action, content=content)

    async with client(mode, elicitation_callback=on_form) as c:
        for answer in [("decline", {"allow": True}), ("accept", {"allow": False}), ("accept", {})]:
            answers.append(answer)
            assert (await c.call_tool("touch", {"name": "made"})).is_error
        assert not (tmp_path / "made").exists() and '"name": "made"' in asked[0]
        answers.append(("accept", {"allow": True}))
        assert await says(c, "touch", name="made") == "touched"
        answers.append(("accept", {"answer": "Blue."}))
        assert await says(c, "ask_user", question="Which colour?") == "Blue."


@both_protocols
async def test_a_long_call_shows_life_but_not_its_output_and_can_be_cancelled(client, mode, tmp_path):
    reports = []

    async def on_progress(*report):
        reports.append(report)
        scope.cancel()

    async with client(mode) as c:
        with trio.CancelScope() as scope:
            await c.call_tool("wait", progress_callback=on_progress)
        await until((tmp_path / "cancelled").exists)
        assert reports[0] == (1, None, None)


@both_protocols
async def test_a_reloaded_tool_is_announced(client, mode, tmp_path):
    changed = trio.Event()

    async def on_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    async with client(mode, message_handler=on_message) as c:
        await c.list_tools()
        async with (
            contextlib.nullcontext() if mode == "legacy" else c.listen(tools_list_changed=True) as events
        ):
            (tmp_path / "kit.py").write_text(KIT.replace("add", "plus"))
            await (anext(events) if events else changed.wait())
        names = {each.name for each in (await c.list_tools()).tools}
        assert "plus" in names and "add" not in names
        assert await says(c, "plus", a=1, b=1) == '{"sum":2}'


@pytest.mark.parametrize("ending", ["input closes", "SIGTERM"])
def test_stdout_holds_only_messages(client, tmp_path, ending):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with forks.Popen([sys.executable, *SERVE], cwd=tmp_path, text=True, **pipes) as process:

        def ask(**message):
            print(
                "not json",
                json.dumps({"jsonrpc": "2.0", "id": 1, **message}),
                sep="\n",
                file=process.stdin,
                flush=True,
            )
            return json.loads(process.stdout.readline())

        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "", "version": ""},
        }
        assert ask(method="initialize", params=hello)["result"]["capabilities"]["tools"]["listChanged"]
        assert ask(method=7)["error"]["code"] == -32600
        added = ask(method="tools/call", params={"name": "add", "arguments": {"a": 1, "b": 2}})
        assert added["result"]["structuredContent"] == {"sum": 3}
        process.send_signal(signal.SIGTERM) if ending == "SIGTERM" else process.stdin.close()
        assert (process.wait(), process.stdout.read()) == (130 if ending == "SIGTERM" else 0, "")
        assert process.stderr.read().count("printed") == 3


async def test_snaffle_in_its_own_home_patch_does_not_start_itself_forever(home, tmp_path):
    itself = {"command": sys.executable, "args": ["-m", "snaffle", "mcp", "serve"], "startupTimeout": 50}
    async with connected({}) as rig:
        # A second level could only come from here, and must not start a third.
        row = {"id": "me", "name": PLUGIN, "config": itself}
        (home / "patch.yml").write_text(json.dumps([{"insert": [row]}]))
        await rig.harness.tree.apply()
        assert "mcp__me__read" in rig.offered()
        assert not any(name.startswith("mcp__me__mcp__") for name in rig.offered())
