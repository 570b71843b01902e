"""The web UI shows a session that a program made."""

from snaffle import Role
from snaffle.testing import call
from tests.plugins.core.test_opening import HISTORY
from tests.plugins.web.rig import open_rig


async def test_every_view_shows_an_imported_history_a_hand_off_and_a_typed_answer():
    async with open_rig([call("transfer_to_billing"), call("final_answer", value=7)]) as rig:
        async with rig.harness.agent(history=HISTORY, handoffs=[Role("billing")]) as agent:
            await agent.run("Count.", output=int)
        chat = await rig.html(f"/sessions/{agent.id}")
        assert "PDF: a.pdf" in chat
        assert "transfer_to_billing" in chat
        for part in ("rows", "timeline"):
            assert "transfer_to_billing" in (await rig.ok("GET", f"/ui/sessions/{agent.id}/{part}"))["html"]
        for event in agent.session.events:
            assert event.type in (await rig.ok("GET", f"/ui/sessions/{agent.id}/events/{event.seq}"))["html"]
