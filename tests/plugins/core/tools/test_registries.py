import runpy
from pathlib import Path

import pytest

from snaffle import open_harness, tool
from snaffle.plugins.core.tool_registry import Registry
from snaffle.services.content import text_of
from snaffle.testing.registries import ToolRegistryContract

EXAMPLE = Path(__file__).parents[4] / "examples" / "tool_registry"


class TestDefaultRegistry(ToolRegistryContract):
    @pytest.fixture
    def registry(self):
        return Registry()


class TestBriefRegistry(ToolRegistryContract):
    @pytest.fixture
    def registry(self):
        return runpy.run_path(str(EXAMPLE / "brief_registry.py"))["BriefRegistry"]()


async def test_one_line_swaps_the_registry_and_keeps_the_policies():
    @tool
    async def wipe() -> None:
        """Wipe the disk. It takes a while."""

    rules = {"id": "permissions", "config": {"deny": ["wipe"]}}
    async with open_harness(profile="minimal", patches=[EXAMPLE / "patch.yml"], overrides=[rules]) as harness:
        harness.tools.register(wipe)
        assert [schema.description for schema in harness.tools.schemas()] == ["Wipe the disk."]
        assert "Denied by permissions" in text_of((await harness.tools.call("wipe", {})).content)
