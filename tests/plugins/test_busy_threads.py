"""Nothing that a session needs waits for a thread that users' code holds."""

import threading

import pytest
import trio

from snaffle import tool
from snaffle.services.content import text_of
from snaffle.services.tools import Ask, PreExecute
from snaffle.testing import ScriptedModel, call
from tests.agent_rig import scripted

THREADS = 40
"""As many as trio's default limiter allows."""


async def assert_a_bystander_goes_on(busy, row):
    """While forty agents are stuck in the tool `busy`, another does all that a store can."""
    released, stuck = threading.Event(), []

    def block(*_):
        stuck.append(1)
        return released.wait(120)

    @tool
    async def threads() -> bool:
        """Block one of trio's threads."""
        return await trio.to_thread.run_sync(block)

    @tool
    async def approvals() -> str:
        """Wait for a sync approver."""
        return "Done."

    def reply(request):
        return call(busy) if text_of(request.messages[-1].content) == "Work." else "Hi."

    on = {PreExecute: lambda event: Ask("May it?") if event.call.name == "approvals" else None}
    rig = scripted(ScriptedModel(reply), threads, approvals, on=on, approve=block, overrides=[row])
    async with rig as (harness, _), trio.open_nursery() as nursery:
        rescue = threading.Timer(60, released.set)  # A write that waits for a thread cannot be cancelled.
        rescue.start()
        try:
            for _ in range(THREADS):
                nursery.start_soon((await harness.agent()).run, "Work.")
            while len(stuck) < THREADS:
                await trio.sleep(0.01)
            agent = await harness.agent()
            assert (await agent.run("Hello.")).text == "Hi."
            await agent.aclose()
            await harness.sessions.rename(agent.id, "A bystander")
            assert len(await harness.sessions.search("bystander")) == 1
            await harness.sessions.delete(agent.id)
            assert not released.is_set()
        finally:
            rescue.cancel()
            released.set()


@pytest.mark.parametrize("store", ["jsonl_store", "sqlite_store"])
@pytest.mark.parametrize("busy", ["threads", "approvals"])
async def test_forty_blocked_threads_stall_no_other_session(busy, store):
    await assert_a_bystander_goes_on(busy, {"id": "session-store", "name": f"snaffle.plugins.{store}"})
