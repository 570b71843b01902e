"""The official SDK's client against the real `snaffle acp`."""

import asyncio
import base64
import contextlib
import os
import sys

import pytest

from tests.model_server import Hold, ModelServer, Reply, call, failure

acp = pytest.importorskip("acp")
schema = acp.schema

MCP_SERVER = """
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("editor")

@server.tool()
def colour() -> str:
    return os.environ["COLOUR"]

server.run()
"""


class Editor:
    """Gives `answers` in turn. With none left it never answers."""

    def __init__(self):
        self.updates, self.asked, self.answers = [], [], []

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append((tool_call, options))
        choice = self.answers.pop(0) if self.answers else await asyncio.Future()
        return schema.RequestPermissionResponse(outcome={"outcome": "selected", "optionId": choice})

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    def said(self, kind="agent_message"):
        return "".join(getattr(update.content, "text", "<image>") for update in self.of(f"{kind}_chunk"))

    async def prompt(self, session, text, *more):
        blocks = [schema.TextContentBlock(type="text", text=text), *more]
        return (await self.agent.prompt(session_id=session, prompt=blocks)).stop_reason


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def editing(server, *more):
    command = [sys.executable, "-m", "snaffle", "acp", "--model", "compatible/x", "--base-url", server.url]
    editor, streams = Editor(), {"stderr": None, "shutdown_timeout": 30}
    spawn = acp.spawn_agent_process(editor, *command, *more, env=os.environ, transport_kwargs=streams)
    async with spawn as (editor.agent, process):
        assert (await editor.agent.initialize(protocol_version=1)).agent_capabilities.load_session
        yield editor
    assert process.returncode == 0


def test_a_session_streams_shows_its_calls_and_loads_again(tmp_path):
    (file := tmp_path / "a.txt").write_text("one\ntwo")
    todos = [{"content": "Edit", "status": "in_progress"}]
    calls = [call("todo_write", todos=todos), call("read", file_path="a.txt")]
    script = [
        Reply(["Let ", "me."], calls, reasoning="Hm."),
        [
            call("edit", file_path="a.txt", old_string="two", new_string="2"),
            call("write", file_path="b.txt", content="new\n"),
        ],
        "Done.",
        failure(402, "Out of credit"),
        "Again.",
    ]
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
    image = schema.ImageContentBlock(type="image", mime_type="image/png", data=png)
    link = schema.ResourceContentBlock(type="resource_link", name="a.txt", uri=file.as_uri())

    async def main(server):
        async with editing(server) as live:
            session = (await live.agent.new_session(cwd=str(tmp_path), mcp_servers=[])).session_id
            await until(lambda: live.of("available_commands_update"))
            assert {"help", "undo"} <= {each.name for each in live.updates[0].available_commands}
            assert await live.prompt(session, "Edit", link, image) == "end_turn"
            assert (live.said(), live.said("agent_thought")) == ("Let me.Done.", "Hm.")
            assert [each.kind for each in live.of("tool_call")] == ["think", "read", "edit", "edit"]
            assert live.of("plan")[0].entries[0].content == "Edit"
            edited, made = [each.content[0] for each in live.of("tool_call_update") if each.content][-2:]
            assert (edited.path, edited.old_text, edited.new_text) == (str(file), "one\ntwo", "one\n2")
            assert (made.old_text, made.new_text) == (None, "new\n")
            await live.prompt(session, "/model")
            assert "The model is compatible/x" in live.said()
            with pytest.raises(acp.RequestError, match="Out of credit"):
                await live.prompt(session, "More")
            for command in ("/undo", "/undo", "/redo"):
                await live.prompt(session, command)
        async with editing(server) as later:
            with pytest.raises(acp.RequestError, match="no session"):
                await later.agent.load_session(cwd=str(tmp_path), session_id="missing", mcp_servers=[])
            with pytest.raises(acp.RequestError, match="not a folder"):
                await later.agent.new_session(cwd=str(file), mcp_servers=[])
            await later.agent.load_session(cwd=str(tmp_path), session_id=session, mcp_servers=[])
            assert (later.said(), later.said("user_message")) == ("Let me.Done.", f"Edit {file} <image>")
            assert later.of("tool_call") == live.of("tool_call")
            assert await later.prompt(session, "Go on") == "end_turn"
            assert "Done." in str(server.requests[-1].messages)

    with ModelServer(script) as server:
        asyncio.run(main(server))


def test_approvals_questions_cancellation_and_modes(tmp_path):
    (work := tmp_path / "work").mkdir()
    outside, hold = tmp_path / "outside.txt", Hold()
    write = call("write", file_path=str(outside), content="x")
    script = [write, "Refused.", write, Reply("Half", hold=hold), write, "Written."]
    script += [call("ask_user", question="Size?", options=["S", "M"]), "Asked."]
    script += [call("write", file_path="in.txt", content="x"), "Planning."]
    script += [call("bash", command="echo started; sleep 600")]

    async def main(server):
        async with editing(server) as editor:
            new = await editor.agent.new_session(cwd=str(work), mcp_servers=[])
            session = new.session_id

            async def cancelled_once(condition):
                turn = asyncio.create_task(editor.prompt(session, "Go"))
                await until(condition)
                await editor.agent.cancel(session_id=session)
                return await turn == "cancelled"

            editor.answers = ["reject"]
            await editor.prompt(session, "Write")
            shown, options = editor.asked[0]
            assert (shown.tool_call_id, shown.content[0].new_text) == (
                editor.of("tool_call")[0].tool_call_id,
                "x",
            )
            assert {"allow_once", "allow_always", "reject_once"} == {option.kind for option in options}
            assert await cancelled_once(lambda: editor.asked[1:])
            assert [each.status for each in editor.of("tool_call_update")] == ["failed", "failed"]
            assert await cancelled_once(lambda: "Half" in editor.said())
            assert not outside.exists()
            editor.answers = ["once", "1"]
            await editor.prompt(session, "Write")
            await editor.prompt(session, "Ask")
            assert (outside.read_text(), server.requests[-1].tool_results[-1]) == ("x", "M")

            assert new.modes.current_mode_id == "workspace-write"
            await editor.agent.set_session_mode(session_id=session, mode_id="plan")
            await editor.prompt(session, "Write")
            assert not (work / "in.txt").exists()
            await editor.prompt(session, "/mode full")
            assert [each.current_mode_id for each in editor.of("current_mode_update")] == ["plan", "full"]
            with pytest.raises(acp.RequestError, match="plam"):
                await editor.agent.set_session_mode(session_id=session, mode_id="plam")
            assert await cancelled_once(lambda: "```\\nstarted" in str(editor.updates[-1]))

    with ModelServer(script) as server:
        asyncio.run(main(server))


def test_the_editors_mcp_servers_belong_to_one_session(tmp_path):
    (noisy := tmp_path / "noisy.py").write_text("def apply():\n    print('not JSON', end='', flush=True)")
    (patch := tmp_path / "patch.yml").write_text(f"- insert: [{{id: noisy, name: {noisy}}}]")
    env = [schema.EnvVariable(name="COLOUR", value="${red}")]
    mcp = schema.McpServerStdio(name="paint", command=sys.executable, args=["-c", MCP_SERVER], env=env)

    async def main(server):
        async with editing(server, "--profile", "minimal", "--patch", str(patch)) as editor:
            editor.answers = ["once"]
            for servers in ([mcp], []):
                new = await editor.agent.new_session(cwd=str(tmp_path), mcp_servers=servers)
                await editor.prompt(new.session_id, "Colour?")
            await editor.agent.close_session(session_id=new.session_id)
            with pytest.raises(acp.RequestError, match="not open"):
                await editor.prompt(new.session_id, "Hello?")

    with ModelServer([lambda request: call(request.tools[0]), "Red.", "No idea."]) as server:
        asyncio.run(main(server))
        assert ("${red}" in server.requests[1].tool_results[0], server.requests[2].tools) == (True, [])
