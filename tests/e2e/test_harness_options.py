import pytest

from snaffle import ConfigError, NotReady, PluginError, open_harness


@pytest.mark.parametrize(("option", "value"), [("plugins", print), ("approve", True), ("on_notice", "quiet")])
async def test_an_option_of_the_wrong_kind_is_refused_at_once(option, value):
    with pytest.raises(ConfigError, match=f"{option} takes a"):
        async with open_harness(profile="minimal", **{option: value}):
            pass


OLD_LOOP = """
from snaffle import Agents, Context

class Drafter:
    async def run(self, prompt): ...

class Drafters:
    async def open(self, **options): return Drafter()
    def find(self, session): ...

def apply(ctx: Context):
    ctx.provide(Agents, Drafters())
"""


async def test_an_agent_that_lacks_members_is_refused_with_the_fix(tmp_path):
    (path := tmp_path / "old.py").write_text(OLD_LOOP)
    async with open_harness(profile="minimal", overrides=[{"id": "agents", "name": str(path)}]) as harness:
        with pytest.raises(PluginError, match=r"agents: the Drafter .* lacks .*resume\(\).*provide a Loop"):
            await harness.agent()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": "snaffle.plugins.core.tools:Config.nothing"}, ConfigError, 'there is no "nothing"'),
        ({"name": "os:sep"}, ConfigError, "is a str, and a plugin is a module or a function"),
        ({"name": "time:time"}, PluginError, "is not a plugin"),
        ({"name": "builtins:dict"}, PluginError, "is not a plugin"),
        ({"name": "snaffle.plugins.core.watchdog"}, NotReady, "options replaces snaffle.plugins.core.loop"),
        ({"disabled": True}, NotReady, 'options disables snaffle.plugins.core.loop, on the row "agent-loop"'),
    ],
)
async def test_a_row_with_the_wrong_plugin_is_named(change, error, message):
    with pytest.raises(error, match=message):
        async with open_harness(profile="minimal", overrides=[{"id": "agent-loop", **change}]):
            pass
