"""The pytest plugin. pytest loads it wherever Snaffle is installed, so it imports nothing until used."""

from __future__ import annotations

from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from snaffle.harness import Harness
    from snaffle.kernel import Kernel
    from snaffle.testing.model import ScriptedModel


@pytest.fixture
def snaffle_model() -> ScriptedModel:
    """The model of `snaffle_harness`. Add replies to its `script`."""
    from snaffle.testing.model import ScriptedModel

    return ScriptedModel()


@pytest.fixture
async def snaffle_kernel() -> AsyncIterator[Kernel]:
    """An empty kernel. Needs pytest-trio."""
    from snaffle.kernel import open_kernel

    async with open_kernel() as kernel:
        yield kernel


@pytest.fixture
async def snaffle_harness(
    snaffle_model: ScriptedModel, tmp_path: Path, tmp_path_factory: pytest.TempPathFactory
) -> AsyncIterator[Harness]:
    """The minimal profile on `snaffle_model`, with a home of its own and `tmp_path` as its workspace."""
    from snaffle.harness import open_harness

    async with open_harness(
        profile="minimal",
        plugins=[snaffle_model],
        model=snaffle_model.name,
        home=tmp_path_factory.mktemp("snaffle-home"),
        workspace=tmp_path,
    ) as harness:
        yield harness
