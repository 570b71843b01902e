"""The web UI closes an agent that is idle, and the session's shell goes on as it was."""

from pathlib import Path

from snaffle.services.agents import Agents
from snaffle.services.shell import PrivateTmp
from snaffle.testing import call
from tests.plugins.web.rig import eventually, open_rig
from tests.plugins.workspace.rig import needs_sandbox


@needs_sandbox
async def test_the_folder_and_tmp_last_until_the_session_is_deleted(tmp_path):
    first, second = "mkdir sub; cd sub; echo kept > /tmp/note", "cat /tmp/note"
    script = [call("bash", command=first), "Done.", call("bash", command=second), "Done."]
    (work := tmp_path / "work").mkdir()
    async with open_rig(script, idle_seconds=0, profile="default", workspace=work) as rig:
        id, kernel = await rig.session("Go."), rig.harness.kernel
        await eventually(lambda: not kernel.get(Agents).find(id))
        await rig.say(id, "Again.", wait=True)
        result = (await rig.events(id, "tool/result"))[1]
        assert result["content"][0]["text"] == "kept\n[The shell is in sub.]"
        assert "in sub\n" in await rig.html(f"/sessions/{id}")
        note = kernel.get(PrivateTmp).locate(id, Path("/tmp/note"), work)
        assert note.exists()
        await rig.ok("DELETE", f"/api/sessions/{id}")
        await eventually(lambda: not note.exists())
