import pytest

from snaffle.services.content import ToolCall
from tests.plugins.mcp.rig import unruly


def check_options(request):
    pytest.importorskip("mcp", reason='needs the "mcp" extra')
    server = unruly(request.getfixturevalue("tmp_path"), autoApprove=["spawn"])
    yield {
        "config": {"mcpServers": {"s": server}},
        "calls": [ToolCall("call", "mcp__s__spawn")],
        "sequences": 2,
    }
