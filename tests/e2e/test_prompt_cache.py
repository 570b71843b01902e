"""Providers charge less for the part of a request that they have seen before."""

import itertools
import json

from snaffle import open_harness
from tests.model_server import ModelServer, call


async def test_each_request_starts_with_the_whole_of_the_one_before(tmp_path):
    (tmp_path / "notes.txt").write_text("Buy tea.\n")
    read = call("read", path="notes.txt")
    script = [read, [read, call("read", path="missing.txt")], "Tea.", "Welcome.", read, "Still tea."]
    with ModelServer(script) as server:
        options = {"model": "compatible/x", "base_url": server.url, "workspace": tmp_path}
        async with open_harness(**options) as harness, harness.agent() as agent:
            await agent.run("What do my notes say?")
            await agent.run("Thanks.")
        async with open_harness(**options) as harness, harness.agent(session=agent.id) as agent:
            await agent.run("And now?")
    assert len(server.requests) == len(script)
    for earlier, later in itertools.pairwise(request.body for request in server.requests):
        start = later | {"messages": later["messages"][: len(earlier["messages"])]}
        assert json.dumps(start) == json.dumps(earlier)
