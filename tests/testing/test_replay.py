import pytest
import trio

from snaffle import Call, Context, SnaffleError, Tools, tool
from snaffle.plugins.context import subagent
from snaffle.services.agents import PreStep
from snaffle.testing import call, replay
from tests.agent_rig import scripted


def greeter(greeting):
    @tool
    async def greet(name: str) -> str:
        """Greet."""
        return f"{greeting}, {name}!" if name != "Eve" else "No."

    def apply(tools: Tools):
        tools.register(greet)

    return apply


async def record(script, *tools, turns=1, **options):
    async with scripted(script, *tools, **options) as (harness, _):
        agent = await harness.agent(session="s", create=True)
        for _ in range(turns):
            await agent.run("Go.")
        return agent.session.events


async def test_a_recording_passes_until_a_result_changes_and_no_session_is_kept(home):
    script = [
        [call("greet", name="Ada"), call("greet", name="Eve")],
        "One.",
        call("greet", name="Bo"),
        "Two.",
    ]
    await record(script, turns=2, plugins=[greeter("Hello")])
    path = home / "sessions/s.jsonl"
    same = await replay(path, profile="minimal", plugins=[greeter("Hello")])
    assert (same.calls, same.differences) == (3, [])
    with pytest.raises(AssertionError, match=r"(?s)2 of 3 .*-Hello, Ada!\n\+Hi, Ada!.*\+Hi, Bo!"):
        (await replay(path, profile="minimal", plugins=[greeter("Hi")])).check()
    assert list(path.parent.iterdir()) == [path]


async def test_absolute_paths_move_with_the_workspace(tmp_path):
    @tool
    async def touch(call: Call, path: str) -> str:
        """Make a file."""
        await trio.Path(path).touch()
        return f"Made {path} in {call.agent.workspace}."

    def apply(tools: Tools):
        tools.register(touch)

    made = tmp_path / "made"
    events = await record([call("touch", path=str(made)), "Done."], touch, workspace=tmp_path)
    made.unlink()
    found = await replay(events, profile="minimal", plugins=[apply])
    assert (found.calls, found.differences, made.exists()) == (1, [], False)


async def test_a_subagent_gives_its_recorded_report():
    events = await record([call("subagent", prompt="Look."), "Found it.", "Done."], plugins=[subagent])
    found = await replay(events, profile="minimal", plugins=[subagent])
    assert (found.calls, found.differences) == (1, [])


async def test_a_call_that_was_stopped_is_not_run_again():
    runs = []

    @tool
    async def stop(call: Call) -> str:
        """Stop the turn."""
        runs.append(call.agent.stop())
        await trio.sleep_forever()

    def apply(tools: Tools):
        tools.register(stop)

    script = [[call("greet", name="Ada"), call("stop")], call("greet", name="Bo"), "Done."]
    events = await record(script, stop, turns=2, plugins=[greeter("Hello")])
    found = await replay(events, profile="minimal", plugins=[apply, greeter("Hello")])
    assert (found.calls, found.differences, len(runs)) == (2, [], 1)


async def test_a_call_that_is_no_longer_reached_differs():
    def budget(ctx: Context):
        ctx.on(PreStep, lambda event: "Over budget.")

    events = await record([call("greet", name="Ada"), "Done."], plugins=[greeter("Hello")])
    with pytest.raises(AssertionError, match="not reached"):
        (await replay(events, profile="minimal", plugins=[greeter("Hello"), budget])).check()


async def test_a_file_that_is_missing_or_no_log_is_named(tmp_path):
    with pytest.raises(SnaffleError, match=r"Cannot read .*notes\.jsonl"):
        await replay(tmp_path / "notes.jsonl")
    (tmp_path / "notes.jsonl").write_text("my notes")
    with pytest.raises(SnaffleError, match="notes is damaged at line 1"):
        await replay(tmp_path / "notes.jsonl")
