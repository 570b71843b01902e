"""What the contracts for the loop and the prompt share: a harness in which one row is the user's plugin."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from snaffle.harness import Harness, open_harness
from snaffle.testing.model import ScriptedModel


@asynccontextmanager
async def open_with_row(
    row: str, plugin: str | Path, config: Mapping[str, object] | None, model: ScriptedModel
) -> AsyncIterator[Harness]:
    """Open the minimal profile in a scratch folder, with `plugin` as `row` and sessions kept in memory."""
    name = str(plugin.resolve()) if isinstance(plugin, Path) else plugin
    overrides: list[Mapping[str, object]] = [
        {"id": row, "name": name, "config": config} if config else {"id": row, "name": name},
        {"id": "session-store", "name": "snaffle.plugins.memory_store"},
    ]
    with TemporaryDirectory(prefix="snaffle-contract-") as home:
        async with open_harness(
            profile="minimal",
            home=home,
            workspace=home,
            overrides=overrides,
            plugins=[model],
            model=model.name,
        ) as harness:
            yield harness
