"""The official conformance suite's client scenarios.

The suite starts a command for each scenario. That command only hands the scenario to this process, which
has imported everything already, and so the whole suite takes seconds.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import urllib.request
import webbrowser

import pytest
import trio
from mcp.client.oauth import BrowserAuth

from snaffle import open_harness
from snaffle.plugins import mcp
from snaffle.plugins.mcp.asking import ACCEPT, SKIP
from snaffle.plugins.mcp.dialects import read_entry
from snaffle.plugins.mcp.login import login
from snaffle.plugins.mcp.oauth import TokenStore
from snaffle.services.commands import Commands
from snaffle.services.credentials import Credentials
from snaffle.services.questions import Question
from snaffle.testing import ScriptedModel

HAND_OVER = """
import os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as link:
    context = os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")
    words = [sys.argv[2], os.environ["MCP_CONFORMANCE_SCENARIO"], context]
    link.sendall("\\n".join(words).encode())
    link.shutdown(socket.SHUT_WR)
    sys.exit(link.makefile().read() or 0)
"""
METADATA_URL = "https://conformance-test.local/client-metadata.json"
"""The client id that the suite expects. Nothing fetches it."""
UNSUPPORTED = {"dpop", "dpop-nonce", "enterprise-managed-authorization"}
"""Extensions that no revision requires."""


def calls_for(context, schemas):
    """Return the calls that a scenario expects, given its tools' input schemas by name."""
    if "toolCalls" in context:
        return [(each["name"], each["arguments"]) for each in context["toolCalls"]]
    if echo := next((name for name in schemas if name.endswith("_echo")), None):
        return [(echo, {"schema": next(iter(schemas.values()))})]
    samples = {"number": 2, "integer": 2, "boolean": True}
    return [
        (
            name,
            {
                key: samples.get(schema["properties"][key].get("type"), "x")
                for key in schema.get("required", ())
            },
        )
        for name, schema in schemas.items()
    ]


async def oauth_for(url, scenario, context, home):
    """Return the entry's `oauth`, from what the scenario says that the user has been given."""
    names = {"client_id": "clientId", "client_secret": "clientSecret"}
    names |= {"private_key_pem": "privateKey", "signing_algorithm": "signingAlgorithm"}
    oauth = {name: context[key] for key, name in names.items() if key in context}
    if "cimd" in scenario:
        oauth["clientMetadataUrl"] = METADATA_URL
    if "client-credentials" in scenario:
        oauth["grant"] = "client_credentials"
    if "valid_jwt" in context:
        (file := home / "assertion").write_text(context["valid_jwt"])
        oauth |= {"grant": "jwt_bearer", "assertionFile": file}
    if "grant" in oauth:
        oauth["issuer"] = (await BrowserAuth("test").for_server(url).discover()).authorization_server.issuer
    return oauth


def agree(question):
    return next(option for option in (ACCEPT, SKIP, "Yes") if option in question.options)


async def use_server(url, scenario, context, home):
    """Do what a user would: start, sign in if told to, and use all that the server offers."""
    home.mkdir(parents=True)
    entry = {"url": url, "oauth": await oauth_for(url, scenario, context, home), "trust": True}
    notices, model = [], ScriptedModel()
    async with open_harness(
        profile="minimal",
        home=home,
        plugins=[model],
        model=model.name,
        overrides=[{"id": "watchdog", "disabled": True}],
        on_notice=lambda notice: notices.append(notice.text),
    ) as harness:
        harness.kernel.on(Question, agree)
        plugin = await harness.kernel.load(mcp, entry, name="s")
        if any("snaffle mcp login s" in notice for notice in notices):
            await plugin.unload()
            await login(read_entry(entry), TokenStore(home, harness.kernel.get(Credentials)))
            await harness.kernel.load(mcp, entry, name="s")
        schemas = {it.name.removeprefix("mcp__s__"): it.parameters for it in harness.tools.schemas()}
        for name, arguments in calls_for(context, schemas):
            await harness.tools.call(f"mcp__s__{name}", arguments)
        commands = harness.kernel.get(Commands)
        for command in commands.list():
            if command.name.startswith("mcp__"):
                await commands.run(await harness.agent(), f"/{command.name}")


async def run_suite(revision, folder):
    """Return the failed checks of each scenario that the revision requires."""

    async def serve(stream):
        url, scenario, context = b"".join([chunk async for chunk in stream]).decode().split("\n")
        try:
            async with turns:
                await use_server(url, scenario, json.loads(context), folder / "homes" / scenario)
        except Exception as error:  # Several scenarios expect a refusal, and the suite judges that.
            await stream.send_all(repr(error).encode())

    turns = trio.CapacityLimiter(4)
    (folder / "client.py").write_text(HAND_OVER)
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(
            lambda task_status: trio.serve_tcp(serve, 0, host="127.0.0.1", task_status=task_status)
        )
        command = f"{sys.executable} -S client.py {listener.socket.getsockname()[1]}"
        done = await trio.run_process(
            [
                "conformance",
                "client",
                "--command",
                command,
                "--requirements",
                revision,
                "--timeout=240000",
                "-o",
                "out",
            ],
            cwd=folder,
            check=False,
            capture_stdout=True,
            stderr=subprocess.STDOUT,
        )
        nursery.cancel_scope.cancel()
    (folder / "log").write_bytes(done.stdout)
    return {
        file.parent.name.rsplit("-", 6)[0]: [
            f"{check['id']}: {check.get('errorMessage') or check['description']}"
            for check in json.loads(file.read_text())
            if check["status"] in ("FAILURE", "WARNING")
        ]
        for file in folder.glob("out/**/checks.json")
    }


@pytest.fixture(autouse=True)
def suite(monkeypatch):
    if not shutil.which("conformance"):
        pytest.skip("needs the npm package @modelcontextprotocol/conformance on the PATH")
    if subprocess.run(["conformance", "--version"], capture_output=True).returncode:
        pytest.skip("the conformance suite needs Node.js 22")

    def browse(url):
        with contextlib.suppress(OSError):
            urllib.request.urlopen(url).close()

    monkeypatch.setattr(webbrowser, "open", browse)


@pytest.mark.parametrize(("revision", "scenarios"), [("2026-07-28", 39), ("2025-11-25", 25)])
async def test_snaffle_passes_the_client_scenarios(tmp_path, revision, scenarios):
    results = await run_suite(revision, tmp_path)
    failed = {name: checks for name, checks in results.items() if checks}
    assert len(results) == scenarios and failed.keys() == UNSUPPORTED, failed
