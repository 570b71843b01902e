"""Deleting a session that was typed in chat, by the command and through the web UI."""

import json

from tests.e2e.test_chat import CTRL_C, CTRL_D, counting
from tests.e2e.test_chat import chat as chat
from tests.model_server import ModelServer
from tests.plugins.core.test_deleting import holding, remembered
from tests.plugins.web.rig import open_rig


async def test_what_was_typed_goes_with_its_session(chat, snaffle, home):
    with ModelServer(counting) as server, chat(server, "--profile", "minimal") as tty:
        for animal in ("zebra", "okapi"):
            tty.send(f"an unsent {animal}{CTRL_C}The {animal}", f"The {animal}.*Answer 1")
            tty.send("/new", f"The {animal}.*session: ")
        tty.type(CTRL_D)
        assert tty.status() == 0
    zebra, okapi = [
        json.loads(snaffle("sessions", "search", "--json", word).stdout) for word in ("zebra", "okapi")
    ]

    assert snaffle("sessions", "delete", zebra["info"]["id"]).returncode == 0
    assert holding(home, "zebra") == []
    assert remembered(home) == ["an unsent okapi", "The okapi", "/new"]

    async with open_rig() as rig:
        await rig.ok("DELETE", f"/api/sessions/{okapi['info']['id']}")
    assert holding(home, "okapi") == []
