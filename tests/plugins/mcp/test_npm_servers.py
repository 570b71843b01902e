"""The protocol's reference servers, over each transport."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from snaffle.services.content import Image
from snaffle.services.tools import Progress
from tests.plugins.core.tools.rig import text
from tests.plugins.mcp.rig import connected, until

EVERYTHING, FILESYSTEM = shutil.which("mcp-server-everything"), shutil.which("mcp-server-filesystem")
pytestmark = pytest.mark.skipif(
    not (EVERYTHING and FILESYSTEM),
    reason="needs the npm packages @modelcontextprotocol/server-everything and server-filesystem on PATH",
)

# The server would listen on every interface, and does not say which port it got.
ON_LOOPBACK = """
const { Server } = require("net"), listen = Server.prototype.listen;
Server.prototype.listen = function (port) {
  return listen.call(this, Number(port), "127.0.0.1", () => console.log("port", this.address().port));
};
"""
PATHS = {"streamableHttp": "mcp", "sse": "sse"}


@contextlib.contextmanager
def listening(folder, transport, port=0):
    (preload := folder / "loopback.cjs").write_text(ON_LOOPBACK)
    command = ["node", "--require", preload, EVERYTHING, transport]
    env = os.environ | {"PORT": str(port)}
    with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.port = next(line for line in process.stdout if line.startswith("port")).split()[1]
            process.entry = {"url": f"http://127.0.0.1:{process.port}/{PATHS[transport]}"}
            yield process
        finally:
            process.kill()


@pytest.fixture(params=["stdio", *PATHS])
def everything(request, tmp_path):
    if request.param == "stdio":
        yield {"command": EVERYTHING}
    else:
        with listening(tmp_path, request.param) as server:
            yield server.entry


async def test_each_kind_of_result(everything):
    async with connected({"e": everything}) as rig:
        long = "é😀" * 400_000 if "command" in everything else "é😀"
        assert text(await rig.tools.call("mcp__e__echo", {"message": long})) == f"Echo: {long}"
        assert "Invalid arguments" in await rig.says("mcp__e__get-sum", a="one", b=2)
        [image] = [b for b in (await rig.call("mcp__e__get-tiny-image")).content if isinstance(b, Image)]
        assert image.media_type == "image/png"
        weather = await rig.call("mcp__e__get-structured-content", location="Chicago")
        assert set(weather.value) == {"temperature", "conditions", "humidity"}
        assert (await rig.says("mcp__e__get-resource-links", count=2)).count("demo://") == 2
        assert "plaintext resource" in await rig.says("mcp__e__get-resource-reference")
        assert (await rig.call("mcp__e__get-resource-reference", resourceId=-1)).is_error
        reports = []
        await rig.listen(Progress, lambda event: reports.append(event.text))
        await rig.call("mcp__e__trigger-long-running-operation", duration=0.6, steps=3)
        assert reports[:2] == ["1/3\n", "2/3\n"]
        assert "mcp__e__simulate-research-query" not in rig.offered()
        assert rig.notices == []


@pytest.mark.parametrize("transport", PATHS)
async def test_a_restart_between_calls_costs_no_call_and_an_outage_is_named(tmp_path, transport, monkeypatch):
    # This server changes its list as it connects. Listing it again would be a request that the restart cuts.
    monkeypatch.setattr("snaffle.plugins.mcp.connection.LIST_PAUSE", 3600)
    with listening(tmp_path, transport) as first:
        async with connected({"e": first.entry}) as rig:
            first.kill()
            first.wait()
            with listening(tmp_path, transport, first.port):
                await until(lambda: transport != "sse" or rig.notices)
                assert await rig.says("mcp__e__echo", message="back") == "Echo: back"
            result = await rig.call("mcp__e__echo", message="gone")
            assert result.is_error and 'The MCP server "e"' in text(result)
            with listening(tmp_path, transport, first.port):
                await until(lambda: rig.notices[-1].endswith("is connected."))
                assert await rig.says("mcp__e__echo", message="again") == "Echo: again"


@pytest.mark.parametrize("transport", PATHS)
async def test_a_frozen_server_holds_up_neither_a_call_nor_an_unload(tmp_path, transport):
    with listening(tmp_path, transport) as server:
        async with connected({"e": server.entry | {"timeout": 0.2}}) as rig:
            server.send_signal(signal.SIGSTOP)
            for _ in range(2):
                assert "timed out" in await rig.says("mcp__e__echo", message="?")
            await rig.plugin.unload()
            assert rig.kernel.errors == ()


async def test_the_filesystem_server(tmp_path, monkeypatch):
    (inside := tmp_path / "inside").mkdir()
    (tmp_path / "outside").write_text("private")
    monkeypatch.chdir(inside)
    async with connected({"fs": {"command": FILESYSTEM, "args": ["."]}}) as rig:
        await rig.call("mcp__fs__write_file", path=str(inside / "a.txt"), content="héllo\n")
        assert (inside / "a.txt").read_text() == "héllo\n"
        assert await rig.says("mcp__fs__read_text_file", path=str(inside / "a.txt")) == "héllo\n"
        refused = await rig.call("mcp__fs__read_text_file", path=str(tmp_path / "outside"))
        assert refused.is_error and "Access denied" in text(refused)
