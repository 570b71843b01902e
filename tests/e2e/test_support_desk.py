"""examples/support_desk, under uvicorn and against a scripted model server."""

import contextlib
import json
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx2

from tests.e2e.test_embedding_examples import server as server
from tests.model_server import Reply, call

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_desk"
ACME, GLOBEX = {"Tenant": "acme"}, {"Tenant": "globex"}


@contextlib.contextmanager
def desk(folder):
    """Yield a client of a new process, which then gets `kill -9`."""
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLE, "--port", "0", "app:app"]
    with subprocess.Popen(
        [*command, "--no-access-log"], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def say(client, tenant, text):
    lines = client.post("/chats/1", headers=tenant, json={"text": text}).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line]


def refunded(folder):
    with contextlib.closing(sqlite3.connect(folder / "orders.db")) as db:
        return [id for (id,) in db.execute("SELECT id FROM orders WHERE refunds")]


def test_it_is_short():
    assert len((EXAMPLE / "app.py").read_text().splitlines()) < 150


def test_tenants_streams_tickets_and_the_budget(server, tmp_path):
    with desk(tmp_path) as client:
        for tenant, mine, theirs in [(ACME, "anvil", "laser"), (GLOBEX, "laser", "anvil")]:
            server.script += [call("orders"), Reply(["One ", "order."])]
            *pieces, end = say(client, tenant, "My orders?")
            assert (pieces, end) == (
                [{"text": "One "}, {"text": "order."}],
                {"reason": "completed", "role": "triage"},
            )
            sent = json.dumps(server.requests[-1].body)
            assert mine in sent
            assert theirs not in sent

        server.script += [call("final_answer", summary="Asked.", priority=each) for each in ("none", "low")]
        ticket = client.post("/staff/tickets/1", headers=ACME).json()
        assert ticket == {"summary": "Asked.", "priority": "low", "order": None}

        server.script += [
            Reply("At length.", usage=(60_000, 1)),
            "Hello.",
        ]
        say(client, ACME, "Tell me more.")
        assert say(client, ACME, "And more.") == [{"reason": "budget", "role": "triage"}]
        assert say(client, GLOBEX, "Hello.")[-1]["reason"] == "completed"


def test_a_refund_is_approved_after_a_kill_and_a_restart(server, tmp_path):
    server.script += [
        call("transfer_to_billing"),
        call("refund", order=7),
        lambda sent: sent.tool_results[-1],
    ]
    with desk(tmp_path) as client:
        assert say(client, ACME, "Refund order 7.") == [{"reason": "paused", "role": "billing"}]
    assert refunded(tmp_path) == []

    with desk(tmp_path) as client:
        [waiting] = client.get("/staff/approvals", headers=ACME).json()
        assert (waiting["chat"], waiting["name"], waiting["order"]) == (1, "refund", 7)
        assert client.get("/staff/approvals", headers=GLOBEX).json() == []
        assert client.post("/staff/tickets/1", headers=ACME).status_code == 409
        other, first, again = (
            client.post("/staff/approvals/1", headers=tenant, json={waiting["call_id"]: True})
            for tenant in (GLOBEX, ACME, ACME)
        )
    assert first.json() == {"text": "Order 7 is refunded.", "reason": "completed"}
    assert other.json() == again.json() == {"error": "NotPending"}
    assert refunded(tmp_path) == [7]
    assert server.requests[-1].system == "You give refunds."
