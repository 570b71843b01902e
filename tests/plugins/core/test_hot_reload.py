import pytest
import trio

from snaffle import open_harness
from snaffle.testing import ScriptedModel, call

MEMORY = {"id": "session-store", "name": "snaffle.plugins.memory_store"}
PLUGIN = """\
import trio
from snaffle import Tools, tool

@tool
async def {name}() -> str:
    "Say the word."
    return "{name}"

async def apply(tools: Tools):
    {setup}
    tools.register({name})
"""


class Bench:
    def __init__(self, folder):
        self.plugin, self.patch, self.notices = folder / "word.py", folder / "patch.yml", []
        self.patch.write_text("- insert: [{id: word, name: ./word.py}]")
        self.save("one")

    def save(self, name, setup="pass"):
        """As editors do: a new file takes the old one's place."""
        (draft := self.plugin.with_suffix(".tmp")).write_text(PLUGIN.format(name=name, setup=setup))
        draft.replace(self.plugin)

    def open(self, **options):
        return open_harness(
            profile="minimal", patches=[self.patch], hot_reload=True, on_notice=self.notices.append, **options
        )

    async def news(self):
        await trio.sleep(0.3)
        texts, self.notices[:] = [notice.text for notice in self.notices], []
        return "\n".join(texts)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def names(schemas):
    return [schema.name for schema in schemas]


async def test_a_save_is_applied_within_a_third_of_a_second(bench, autojump_clock, home):
    async with bench.open() as harness:
        assert await bench.news() == ""
        bench.save("two")
        assert await bench.news() == "Reloaded word."
        assert names(harness.tools.schemas()) == ["two"]
        (home / "patch.yml").write_text("- {id: retry, disabled: true}")
        assert await bench.news() == "Unloaded retry."
        (home / "patch.yml").unlink()
        assert await bench.news() == "Loaded retry."


@pytest.mark.parametrize("setup", ["1 / 0", "1 /"])
async def test_a_broken_edit_is_shown_once_and_the_old_version_stays(bench, autojump_clock, setup):
    async with bench.open() as harness:
        bench.save("two", setup)
        news = await bench.news()
        assert (news.count("word.py"), "10" in news, "the old version stays" in news) == (1, True, True)
        assert await bench.news() == ""
        assert (await harness.tools.call("one", {})).content[0].text == "one"
        bench.save("one")
        assert await bench.news() == "The files are back to what is running."


async def test_a_patch_that_is_empty_for_a_moment_unloads_nothing(bench, autojump_clock):
    async with bench.open():
        text = bench.patch.read_text()
        await trio.sleep(0.05)
        bench.patch.write_text("")
        await trio.sleep(0.09)
        bench.patch.write_text(text)
        assert await bench.news() == ""


async def test_a_turn_goes_on_with_the_new_tools_at_its_next_step(bench, autojump_clock):
    async def edit(request):
        bench.save("two", "await trio.sleep(5)")
        await trio.sleep(0.3)  # The reload is now under way, and neither tool is there.
        return call("one")

    model = ScriptedModel([edit, call("two"), "Done."])
    async with bench.open(plugins=[model], model=model.name, overrides=[MEMORY]) as harness:
        reply = await (await harness.agent()).run("Go.")
    assert [names(request.tools) for request in model.requests] == [["one"], ["two"], ["two"]]
    assert (reply.text, model.requests[-1].messages[-1].content[0].text) == ("Done.", "two")


async def test_a_patch_can_turn_it_off(bench, autojump_clock):
    async with bench.open():
        bench.patch.write_text(bench.patch.read_text() + "\n- {id: hot-reload, disabled: true}")
        await bench.news()
        bench.save("two")
        assert await bench.news() == ""


@pytest.mark.parametrize(
    "name, broken", [("other.py", "def apply(:"), ("other.py", "def apply(): 1 / 0"), ("patch.yml", "- [")]
)
async def test_a_broken_file_does_not_hold_back_later_saves(bench, autojump_clock, tmp_path, name, broken):
    (tmp_path / "other.py").write_text("def apply(): pass")
    bench.patch.write_text("- insert: [{id: word, name: ./word.py}, {id: other, name: ./other.py}]")
    sound = (tmp_path / name).read_text()
    async with bench.open() as harness:
        (tmp_path / name).write_text(broken)
        assert "not applied" in await bench.news()
        for word in ("two", "three"):
            bench.save(word)
            assert (await bench.news()).endswith("Reloaded word.")
            assert names(harness.tools.schemas()) == [word]
        assert harness.tree.failure
        assert harness.tree.plugins["other"].active
        (tmp_path / name).write_text(sound)
        assert await bench.news() == "The files are back to what is running."


async def test_a_save_that_mends_an_earlier_one_applies_both(bench, autojump_clock, tmp_path):
    async with bench.open() as harness:
        bench.save("two", "import helper")
        assert "No module named 'helper'" in await bench.news()
        (tmp_path / "helper.py").write_text("")
        assert await bench.news() == "Reloaded word."
        assert names(harness.tools.schemas()) == ["two"]


async def test_saving_a_crashed_plugin_unchanged_restarts_it(bench, autojump_clock):
    async with bench.open() as harness:
        harness.tree.plugins["word"].ctx.fail(ValueError("lost its connection"), "task")
        assert "lost its connection" in await bench.news()
        bench.save("one")
        assert await bench.news() == "Reloaded word."
        assert names(harness.tools.schemas()) == ["one"]


async def test_a_new_row_with_a_slow_setup_does_not_hold_up_a_step(bench, autojump_clock, tmp_path):
    (tmp_path / "slow.py").write_text("import trio\nasync def apply(): await trio.sleep(50)")
    model = ScriptedModel(["Done."])
    async with bench.open(plugins=[model], model=model.name, overrides=[MEMORY]) as harness:
        bench.patch.write_text("- insert: [{id: word, name: ./word.py}, {id: slow, name: ./slow.py}]")
        assert await bench.news() == ""
        assert (await (await harness.agent()).run("Go.")).text == "Done."
        assert [plugin.name for plugin in harness.kernel.plugins() if not plugin.active] == ["slow"]
