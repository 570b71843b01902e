import pytest
import trio

from snaffle import Context, ModelError, open_harness
from snaffle.cluster.turn import Turn, TurnFailed
from snaffle.services.agents import AgentOpened
from snaffle.testing import ScriptedModel


async def test_a_cleanup_that_hangs_does_not_change_how_a_turn_ended(autojump_clock):
    def hanging(ctx: Context):
        ctx.on(AgentOpened, lambda event: event.agent.ctx.defer(trio.sleep_forever))

    notices, model = [], ScriptedModel(["Done.", ModelError("No credit.")])
    memory = {"id": "session-store", "name": "snaffle.plugins.memory_store"}
    options = {"profile": "minimal", "model": model.name, "overrides": [memory], "on_notice": notices.append}
    async with open_harness(plugins=[model, hanging], **options) as harness:
        assert (await Turn("a", "first", "Go.").take(harness)).text == "Done."
        assert "sleep_forever" in notices[0].text
        with pytest.raises(TurnFailed, match="No credit"):
            await Turn("a", "second", "Go.").take(harness)
