"""A user's tool, command, row or config class keeps its name when Snaffle gains a feature of that name."""

import dataclasses

import pytest

from snaffle import Tools, open_harness, tool
from snaffle.kernel import ConfigError, convert
from snaffle.kernel.tree import Tree
from snaffle.services.commands import Commands
from snaffle.services.content import text_of
from snaffle.testing import ScriptedModel
from tests.model_server import ModelServer


def opened(tmp_path, *overrides):
    model = ScriptedModel([])
    return open_harness(plugins=[model], model=model.name, workspace=tmp_path, overrides=overrides)


@pytest.mark.parametrize("name, row", [("web_fetch", "web-fetch"), ("propose_plan", "modes")])
async def test_a_tool(tmp_path, name, row):
    def plugin(tools: Tools):
        tools.register(tool(name=name, description="Answer.")(lambda: "mine"))

    async with opened(tmp_path) as harness:
        agent, loaded = await harness.agent(), await harness.kernel.load(plugin)
        assert text_of((await harness.tools.call(name, {}, agent)).content) == "mine"
        await harness.kernel.get(Tree).reload(row)
        assert text_of((await harness.tools.call(name, {}, agent)).content) == "mine"
        await loaded.unload()
        assert [each.schema.owner for each in harness.tools.list() if each.tool.name == name] == [row]


async def test_one_agents_tool_leaves_the_built_in_one_to_the_others(tmp_path):
    def web_fetch() -> str:
        """Answer."""
        return "mine"

    async with opened(tmp_path) as harness:
        agent, other = await harness.agent(tools=[web_fetch]), await harness.agent()
        assert text_of((await harness.tools.call("web_fetch", {}, agent)).content) == "mine"
        assert "web-fetch" in [schema.owner for schema in harness.tools.schemas(other)]


async def test_a_command(tmp_path):
    names = ["cost", "jobs", "mode", "plan", "undo", "redo", "diff"]

    async def mine(agent, argument):
        return "mine"

    def plugin(commands: Commands):
        for name in names:
            commands.register(name, "Mine.", mine)

    async with opened(tmp_path, {"id": "undo", "disabled": False}) as harness:
        agent, commands = await harness.agent(), harness.kernel.get(Commands)
        before, loaded = commands.list(), await harness.kernel.load(plugin)
        assert {await commands.run(agent, f"/{name}") for name in names} == {"mine"}
        assert len(commands.list()) == len(before)
        await loaded.unload()
        assert commands.list() == before


def test_a_command_and_a_row_in_chat(tmp_path, snaffle):
    (tmp_path / "mine.py").write_text(
        "from snaffle.services.commands import Commands\n"
        "async def mine(agent, argument): return f'mine {argument}'\n"
        "def apply(commands: Commands):\n"
        "    for name in 'clear', 'resume', 'approve', 'reject', 'answer': commands.register(name, '', mine)"
    )
    (tmp_path / "mine.yml").write_text("- insert: [{id: undo, name: ./mine.py}]")
    with ModelServer([]) as server:
        done = snaffle("chat", "--patch", "mine.yml", server=server, input="/clear 1\n/resume 2\n")
    assert (done.returncode, done.stdout.split()) == (0, ["mine", "1", "mine", "2"]), done.stderr


@pytest.mark.parametrize(
    "patch, states",
    [
        ("- {id: undo, disabled: true}", {"undo": "disabled", "steering": "active"}),
        (
            "- insert: [{id: undo, name: ./mine.py, disabled: true}]",
            {"undo": "disabled", "builtin-undo": "active"},
        ),
    ],
)
def test_chat_leaves_off_a_row_that_a_patch_turned_off(tmp_path, snaffle, patch, states):
    (tmp_path / "mine.yml").write_text(patch)
    with ModelServer([]) as server:
        done = snaffle("chat", "--patch", "mine.yml", server=server, input="/plugins\n")
    shown = dict(line.rsplit(maxsplit=1) for line in done.stdout.splitlines() if line)
    assert states.items() <= {name.strip(): state for name, state in shown.items()}.items(), done.stderr


async def test_a_row(tmp_path):
    (plugin := tmp_path / "mine.py").write_text("def apply(config: dict): pass")
    insert = {"insert": [{"id": "budget", "name": str(plugin)}]}
    async with opened(tmp_path, insert, {"id": "budget", "config": {"mine": 1}}) as harness:
        rows = {row.id: row for row in harness.kernel.get(Tree).read()}
    ids = list(rows)
    assert (rows["budget"].config, rows["builtin-budget"].config) == ({"mine": 1}, {})
    assert (ids[ids.index("builtin-budget") + 1], ids[-1]) == ("compaction", "budget")
    with pytest.raises(ConfigError, match='"budget" is taken'):
        async with opened(tmp_path, {"insert": [{"id": "budget", "name": rows["builtin-budget"].name}]}):
            pass


def test_a_config_class_with_a_from_config_of_its_own():
    @dataclasses.dataclass
    class Config:
        size: int

        @classmethod
        def from_config(cls, path):
            return cls(int(path.read_text()))

    assert convert({"size": 3}, Config) == Config(3)


async def test_enabling_a_misspelt_row_is_refused():
    with pytest.raises(ConfigError, match='Did you mean "undo"'):
        async with open_harness(enable=["und"]):
            pass
