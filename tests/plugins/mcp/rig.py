"""Harnesses with MCP servers on them."""

import contextlib
import sys
from pathlib import Path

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
