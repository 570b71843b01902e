import pytest

pytest.importorskip("mcp", reason='needs the "mcp" extra')
