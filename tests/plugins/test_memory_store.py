import pytest

from snaffle import open_harness
from snaffle.plugins.memory_store import MemoryStore
from snaffle.testing import ScriptedModel
from snaffle.testing.stores import StoreContract


class TestContract(StoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore()


async def test_as_the_store_it_resumes_sessions_and_writes_no_file(home):
    model = ScriptedModel(["One.", "Two."])
    swap = [{"id": "session-store", "name": "snaffle.plugins.memory_store"}]
    async with open_harness(profile="minimal", plugins=[model], model=model.name, overrides=swap) as harness:
        agent = await harness.agent()
        await agent.run("First")
        await agent.aclose()
        await (await harness.agent(session=agent.id)).run("Second")
    assert len(model.requests[1].messages) == 3
    assert not list(home.rglob("*.jsonl"))
