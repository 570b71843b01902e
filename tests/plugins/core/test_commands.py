import pytest

from snaffle import open_harness
from snaffle.kernel import PluginError, SnaffleError
from snaffle.services.commands import Commands, is_command
from snaffle.testing import ScriptedModel


@pytest.mark.parametrize("line", ["/etc/hosts is wrong", " /help", "/", "/ 2", "help"])
def test_a_path_or_an_indented_line_is_a_message(line):
    assert not is_command(line)


async def test_a_command_gets_its_argument_and_goes_with_its_plugin():
    async def shout(agent, argument):
        return argument.upper()

    def plugin(commands: Commands):
        commands.register("shout", "Say it louder.", shout)

    model = ScriptedModel([])
    async with open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        agent, commands = await harness.agent(), harness.kernel.get(Commands)
        loaded = await harness.kernel.load(plugin)
        assert await commands.run(agent, "/shout  two\nlines ") == "TWO\nLINES"
        assert "Say it louder." in await commands.run(agent, "/help")
        with pytest.raises(PluginError, match="both register /shout"):
            await harness.kernel.load(plugin)
        await loaded.unload()
        with pytest.raises(SnaffleError, match="There is no command /shout"):
            await commands.run(agent, "/shout")


async def test_the_built_in_commands():
    model = ScriptedModel([])
    async with open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        agent, commands = await harness.agent(), harness.kernel.get(Commands)
        await commands.run(agent, "/model ollama/qwen3")
        with pytest.raises(SnaffleError, match="OPENAI_API_KEY"):
            await commands.run(agent, "/model openai")
        assert "The model is ollama/qwen3." in await commands.run(agent, "/model")
        states = dict(line.split() for line in (await commands.run(agent, "/plugins")).splitlines())
        assert (states["tools"], states["hot-reload"]) == ("active", "disabled")
