"""Harnesses with MCP servers on them."""

import contextlib
import sys
from pathlib import Path

import hypercorn
import hypercorn.trio
import psutil
import trio

from tests.plugins.core.tools.rig import open_rig

PLUGIN = "snaffle.plugins.mcp"


def unruly(folder, mode="", **more):
    script = str(Path(__file__).with_name("unruly.py"))
    return {"command": sys.executable, "args": ["-S", script, mode], "cwd": folder, **more}


@contextlib.asynccontextmanager
async def connected(servers, approve=lambda request: True, **configs):
    from snaffle.plugins import mcp

    async with open_rig(approve=approve, **configs) as rig:
        rig.plugin = await rig.kernel.load(mcp, {"mcpServers": servers}, name="mcp")
        yield rig


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.01)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.asynccontextmanager
async def hosting(app):
    """Serve an ASGI app on loopback, and yield its URL."""
    config = hypercorn.Config.from_mapping(bind=["127.0.0.1:0"], errorlog=None, graceful_timeout=0)
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(hypercorn.trio.serve, app, config)
        yield url
        nursery.cancel_scope.cancel()
