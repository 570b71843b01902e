import contextlib
import shutil

import pytest

from snaffle import open_harness
from snaffle.cli import approve as terminal
from snaffle.kernel import SnaffleError
from snaffle.services.approval import Answer
from snaffle.services.commands import Commands
from snaffle.services.content import text_of
from snaffle.services.log import ToolResult
from snaffle.services.modes import Modes
from snaffle.services.tools import tool
from snaffle.testing import ScriptedModel, call

WRITE = call("write", file_path="x", content="x")


@contextlib.asynccontextmanager
async def opened(tmp_path, script, session=None, folder="work", **options):
    (tmp_path / folder).mkdir(exist_ok=True)
    model = ScriptedModel(script)
    async with open_harness(
        plugins=[model], model=model.name, home=tmp_path / "home", workspace=tmp_path / folder, **options
    ) as harness:
        agent = await harness.agent(session=session)
        yield harness, agent, lambda line: harness.kernel.get(Commands).run(agent, line)


def results(agent):
    return [text_of(event.content) for event in agent.session.events if isinstance(event, ToolResult)]


async def test_plan_mode_outlasts_a_restart_and_holds_for_subagents_and_unknown_tools(tmp_path):
    @tool
    async def deploy() -> str:
        """Deploy."""
        return "deployed"

    async with opened(tmp_path, []) as (_, agent, type_):
        await type_("/plan")
    outside = call("bash", command="touch x", unsandboxed=True)
    script = [WRITE, call("deploy"), outside, call("bash", command="touch x")]
    script += [call("subagent", prompt="Write."), WRITE, "I could not.", "Done."]
    async with opened(tmp_path, script, agent.id, sandbox="full", approve=lambda _: True) as (
        harness,
        agent,
        _,
    ):
        harness.tools.register(deploy)
        await agent.run("Go.")
    assert all("In plan mode" in text for text in results(agent)[:3])
    assert results(agent)[4] == "I could not."
    assert not (tmp_path / "work/x").exists()


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_a_plan_may_run_commands_that_read(tmp_path):
    async with opened(tmp_path, [call("bash", command="echo seen; touch x"), "Done."]) as (_, agent, type_):
        await type_("/plan")
        await agent.run("Go.")
    assert "seen" in results(agent)[0]
    assert "Read-only file system" in results(agent)[0]


@pytest.mark.parametrize("accepted", [True, False])
async def test_only_an_accepted_plan_ends_plan_mode(tmp_path, accepted):
    script = [call("propose_plan", plan="Write x."), WRITE, "Done."]
    async with opened(tmp_path, script, approve=lambda _: accepted) as (harness, agent, type_):
        await type_("/plan")
        await agent.run("Go.")
        assert harness.kernel.get(Modes).current(agent) == ("workspace-write" if accepted else "plan")
    assert (tmp_path / "work/x").exists() == accepted


async def test_a_mode_is_for_one_session_and_gives_way_to_a_stricter_config(tmp_path):
    async with opened(tmp_path, [WRITE, "Done."]) as (harness, agent, type_):
        await type_("/mode read-only")
        await agent.run("Go.")
        assert "read-only" in results(agent)[0]
        assert harness.kernel.get(Modes).current(await harness.agent()) == "workspace-write"
        with pytest.raises(SnaffleError, match='no mode "ful"'):
            await type_("/mode ful")
        assert await type_("/mode full") == "The mode is now full."
    async with opened(tmp_path, [], agent.id, sandbox="read-only") as (_, _, type_):
        assert (await type_("/mode")).startswith("The mode is read-only.")


async def test_always_saves_a_narrow_rule_for_one_workspace(tmp_path):
    async def offered(commands, folder="work"):
        rules = []

        async def approve(request):
            rules.append(request.rule)
            return Answer("always")

        script = [*(call("bash", command=command) for command in commands), "Done."]
        async with opened(tmp_path, script, folder=folder, approve=approve, sandbox="full") as (_, agent, _):
            await agent.run("Go.")
        assert not [text for text in results(agent) if "Denied" in text]
        return rules

    (tmp_path / "home").mkdir()
    (tmp_path / "home/patch.yml").write_text('- id: permissions\n  config: {ask: [bash, "bash(ls -R *)"]}\n')
    assert await offered(["ls -l", "ls -a", "sh -c true"]) == ["bash(ls *)", "bash(sh -c true)"]
    assert await offered(["ls", "sh -c true", "ls; true", "ls $(true)", "ls -R ."]) == [None] * 3
    assert await offered(["ls"], "other") == ["bash(ls *)"]


async def test_the_terminal_shows_the_rule_and_takes_a_for_always(tmp_path):
    async def put(text, prompt, read):
        assert "always allow in this workspace: web_fetch(http://127.0.0.1:1)" in text
        assert read("a\n") == Answer("always")
        return read("n Seen.\n")

    async def approve(request):
        return await terminal.ask(request, put)

    script = [call("web_fetch", url="http://127.0.0.1:1/a?b"), "Done."]
    async with opened(tmp_path, script, approve=approve) as (_, agent, _):
        await agent.run("Go.")
    assert results(agent) == ["Denied by user: Seen."]
