"""The scripted model and the pytest plugin, as a plugin's author meets them."""

import subprocess
import sys

import pytest

from snaffle import ModelError, open_harness
from snaffle.services.llm import TextDelta
from snaffle.testing import ScriptedModel

USERS_TESTS = '''
import anyio
import pytest
from snaffle import tool
from snaffle.testing import call

@tool
async def greet(name: str) -> str:
    """Greet someone."""
    await anyio.sleep(0)
    return f"Hello, {name}!"

@pytest.mark.trio
async def test_turn(snaffle_harness, snaffle_model):
    snaffle_harness.tools.register(greet)
    snaffle_model.script += [call("greet", name="Ada"), lambda request: request.messages[-1].content[0].text]
    agent = await snaffle_harness.agent()
    assert (await agent.run("Greet Ada.")).text == "Hello, Ada!"

@pytest.mark.trio
async def test_kernel(snaffle_kernel):
    assert (await snaffle_kernel.load(lambda: None)).active
'''


def run_pytest(folder, source, *options):
    (folder / "test_theirs.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize("runner, passed", [("trio", 2), ("asyncio", 2), ("anyio", 4)])
def test_the_fixtures_are_there_without_any_setup(tmp_path, runner, passed):
    source = USERS_TESTS.replace("mark.trio", f"mark.{runner}")
    # pytest-trio would take over the tests that anyio runs on trio.
    options = {"asyncio": ["-o", "asyncio_default_fixture_loop_scope=function"], "anyio": ["-p", "no:trio"]}
    quiet = [] if runner == "asyncio" else ["-p", "no:asyncio"]
    output = run_pytest(tmp_path, source, *options.get(runner, []), *quiet)
    assert f"\n{passed} passed in" in output, output


def test_a_project_that_does_not_use_them_loads_nothing_and_needs_no_extra(tmp_path):
    source = """
import sys
def test_light():
    assert "snaffle.testing.fixtures" in sys.modules
    assert not {"trio", "hypothesis", "psutil", "snaffle.kernel"} & set(sys.modules)
"""
    options = "--disable-plugin-autoload", "-p", "snaffle"
    assert "1 passed" in run_pytest(tmp_path, source, *options)


def test_the_checker_without_its_extra_gives_the_install_command(monkeypatch):
    import snaffle.testing

    monkeypatch.setitem(sys.modules, "psutil", None)
    with pytest.raises(Exception, match=r'pip install "\.\[testing\]"'):
        snaffle.testing.check_plugin  # noqa: B018


async def test_the_scripted_model_streams_raises_and_runs_out():
    model, events = ScriptedModel(["Two words.", ModelError("Down.")]), []
    async with open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        agent = await harness.agent()
        await agent.run("One.", on_event=events.append)
        with pytest.raises(ModelError, match="Down"):
            await agent.run("Two.")
        with pytest.raises(ModelError, match="no reply for request 3"):
            await agent.run("Three.")
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Two ", "words."]
    assert len(model.requests[0].messages) == 1
