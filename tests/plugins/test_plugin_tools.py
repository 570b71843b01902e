"""Plugins that the agent writes. The model is scripted, and the checker and the sandbox are real."""

import contextlib
import re
import shutil
from pathlib import Path

import psutil
import pytest

from snaffle.plugins import plugin_tools
from snaffle.services.approval import Answer
from snaffle.services.commands import Commands
from snaffle.services.content import text_of
from snaffle.services.log import ToolResult
from snaffle.testing import call
from tests.process.rig import is_gone, opened, write

pytestmark = [pytest.mark.trio, pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")]

ROW = {"id": "plugin-tools", "name": "snaffle.plugins.plugin_tools"}
NOTES = """
    open("imported", "a").close() if os.access(".", os.W_OK) else None
    assert not os.access("/var/tmp", os.W_OK) and "ACME_API_KEY" not in os.environ

    @tool(read_only=True)
    def note(name: str) -> str:
        open(name, "w").close()
        return "first"

    def apply(tools: Tools):
        tools.register(note)
    """


@contextlib.asynccontextmanager
async def harness(folder, rows=(ROW,), approve=lambda request: True, profile="default", **options):
    async with opened(folder, *rows, profile=profile, approve=approve, **options) as rig:
        yield rig


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "sk-0123456789abcdefghij")
    (folder := tmp_path / "workspace").mkdir()
    return folder


async def turn(rig, agent, *calls):
    """Have the model make these calls, one to a step, and return what it reads of each."""
    rig.model.script[:], events = [*calls, "Done."], []
    await agent.run("Go on.", on_event=events.append)
    return [text_of(event.content) for event in events if isinstance(event, ToolResult)]


def offered(rig):
    return {schema.name for schema in rig.model.requests[-1].tools}


async def test_the_approved_text_runs_confined_for_one_session_and_can_be_resumed_and_kept(
    tmp_path, workspace
):
    path, asked = write(workspace, "notes", NOTES), []
    source = path.read_text()

    def approve(request):
        asked.append(request)
        path.write_text("raise SystemExit('This edit came after the approval.')")
        return Answer("later") if request.call.name == "note" else True

    async with harness(tmp_path, approve=approve) as rig:
        agent, other = await rig.harness.agent(), await rig.harness.agent()
        loaded, noted = await turn(rig, agent, call("plugin_load", path="notes.py"), call("note", name="a"))
        assert "Its tools: note." in loaded and noted == "first" and (workspace / "a").exists()
        assert [request.card.body for request in asked] == [source]
        assert "no tool named" in (await turn(rig, other, call("note", name="b")))[0]
        for mode in ("plan", "read-only", "full"):
            await rig.kernel.get(Commands).run(agent, f"/mode {mode}")
            [noted] = await turn(rig, agent, call("note", name=mode))
            assert ("Read-only file system" in noted) == (mode != "full")
            [listed] = [each.tool for each in rig.harness.tools.list() if each.tool.name == "note"]
            assert listed.read_only == (mode != "full")
            assert (workspace / mode).exists() == (mode == "full")
        await rig.tree.edit("permissions", config={"ask": ["note"], "later": ["note"]})
        await turn(rig, agent, call("note", name="c"))
        [pending] = agent.last_reply.pending

    async with harness(tmp_path) as rig:
        agent, rig.model.script[:] = await rig.harness.agent(session=agent.id), ["Done."]
        await agent.resume({pending.call_id: True})
        assert (workspace / "c").exists()
        assert "Every session" in await rig.kernel.get(Commands).run(agent, "/keep notes")
        assert await turn(rig, agent, call("note", name="d")) == ["first"]

    [file] = (tmp_path / "home/plugins").iterdir()
    async with harness(tmp_path, rows=()) as rig:
        agent = await rig.harness.agent()
        change = call("bash", command=f"echo >> {file}")
        assert (await turn(rig, agent, change, call("note", name="e")))[1] == "first"
        assert file.read_text() == source and "plugin_load" not in offered(rig)
        await rig.kernel.get(Commands).run(agent, "/plan")
        assert "Read-only file system" in (await turn(rig, agent, call("note", name="f")))[0]

    file.write_text(source.replace("first", "second"))
    async with harness(tmp_path, rows=()) as rig:
        await turn(rig, await rig.harness.agent())
        assert "note" not in offered(rig) and "not the text that you kept" in "".join(rig.notices)


async def test_what_fails_goes_back_to_the_model_and_the_old_version_stays(tmp_path, workspace):
    skill = (Path(plugin_tools.__file__).parent / "skills/writing-plugins/SKILL.md").read_text()
    (workspace / "words.py").write_text(re.search(r"```python\n(.*?)```", skill, re.DOTALL)[1])
    load, count = call("plugin_load", path="words.py"), call("count_words", path="two.txt")
    (workspace / "two.txt").write_text("two words")
    (workspace / "helper.py").touch()
    async with harness(tmp_path) as rig:
        agent = await rig.harness.agent()
        taught, _, counted = await turn(rig, agent, call("skill", name="writing-plugins"), load, count)
        assert "def apply(tools: Tools)" in taught and counted == "2"
        for source, expected in [
            ("def apply(): os.environ[os.urandom(4).hex()] = ''", r"(?s)leaked .*after these steps:\n  1\. "),
            ("def apply(tools: Tools): tools.register(tool(name='web_fetch')(lambda: 1))", "is taken"),
            ("import helper", r"(?s)No module named 'helper'.*words.py:4: import helper"),
            ("def apply(ctx: Context): ctx.on(PreExecute, lambda _: Allow())", "may add only: tool"),
        ]:
            write(workspace, "words", source)
            failure, counted = await turn(rig, agent, load, count)
            assert re.search(expected, failure) and counted == "2"
        assert await turn(rig, agent, call("plugin_unload", name="words")) == ["Unloaded words."]
        assert "count_words" not in offered(rig)


async def test_nothing_runs_without_an_approval_a_readable_source_or_a_sandbox(tmp_path, workspace):
    write(workspace, "notes", NOTES)
    (workspace / "link.py").symlink_to(write(tmp_path, "outside", NOTES))
    (workspace / "coded.py").write_text("# coding: utf-7\n")
    (workspace / "big.py").write_text("#" * 70_000)
    refusals = {
        "notes.py": "Denied by user",
        "link.py": "must be in the workspace",
        "coded.py": "UTF-8",
        "big.py": "over the limit",
        "none.py": "No such file",
        "notes.txt": "one file with a name",
    }
    async with harness(tmp_path, approve=lambda request: False) as rig:
        agent = await rig.harness.agent()
        for path, expected in refusals.items():
            assert expected in (await turn(rig, agent, call("plugin_load", path=path)))[0]
    async with harness(tmp_path, profile="minimal") as rig:
        [refusal] = await turn(rig, await rig.harness.agent(), call("plugin_load", path="notes.py"))
        assert "needs the sandbox" in refusal
    assert not (workspace / "imported").exists()


async def test_a_check_that_never_ends_is_killed(tmp_path, workspace):
    write(workspace, "spin", "while True: pass")
    async with harness(tmp_path, rows=[{**ROW, "config": {"timeout": 1}}]) as rig:
        [failure] = await turn(rig, await rig.harness.agent(), call("plugin_load", path="spin.py"))
        assert "took over 1 s" in failure
        commands = [child.cmdline() for child in psutil.Process().children(True) if not is_gone(child.pid)]
        assert not [words for words in commands if "snaffle.testing.inside" in words]


async def test_a_kept_plugin_can_be_improved_and_kept_again(tmp_path, workspace):
    (patch := tmp_path / "home/patch.yml").parent.mkdir()
    patch.write_text("# Mine.\n- id: retry\n  config: {retries: 1}  # Few.\n")
    async with harness(tmp_path) as rig:
        agent, other = await rig.harness.agent(), await rig.harness.agent()
        for version, runtime in [("one", "trio"), ("two", "asyncio")]:
            register = f"tools.register(tool(name='which')(lambda: '{version}'))"
            write(workspace, "version", f"runtime = '{runtime}'\ndef apply(tools: Tools): {register}")
            assert (await turn(rig, agent, call("plugin_load", path="version.py"), call("which")))[
                1
            ] == version
            assert await turn(rig, other, call("which")) != [version]
            await rig.kernel.get(Commands).run(agent, "/keep version")
            assert await turn(rig, other, call("which")) == [version]
        await rig.tree.edit("permissions", config={"deny": ["which"]})
        assert not rig.kernel.errors
    assert patch.read_text().startswith("# Mine.\n- id: retry\n  config: {retries: 1}  # Few.\n- insert:")
    async with harness(tmp_path, rows=()) as rig:
        assert "denies it" in (await turn(rig, await rig.harness.agent(), call("which")))[0]
    async with harness(tmp_path, rows=(), profile="minimal") as rig:
        await turn(rig, await rig.harness.agent())
        assert "which" not in offered(rig)
