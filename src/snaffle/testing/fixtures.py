"""The pytest plugin. pytest loads it wherever Snaffle is installed, so it imports nothing until used.

The fixtures work under pytest-trio, pytest-asyncio and anyio. On asyncio they are those of `snaffle.aio`.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from snaffle.testing.model import ScriptedModel


@pytest.fixture
def snaffle_model() -> ScriptedModel:
    """The model of `snaffle_harness`. Add replies to its `script`."""
    from snaffle.testing.model import ScriptedModel

    return ScriptedModel()


@pytest.fixture
def snaffle_kernel(request: pytest.FixtureRequest) -> Any:
    """An empty kernel."""
    return _from_the_tests_runner(request, "kernel")


@pytest.fixture
def snaffle_harness(request: pytest.FixtureRequest, snaffle_model: ScriptedModel, tmp_path: Path) -> Any:
    """The minimal profile on `snaffle_model`, with a home of its own and `tmp_path` as its workspace."""
    return _from_the_tests_runner(request, "harness")


def _from_the_tests_runner(request: pytest.FixtureRequest, what: str) -> Any:
    """pytest-asyncio runs only the fixtures that are declared to it, and the other two run only the rest."""
    on_pytest_asyncio = request.node.get_closest_marker("asyncio") and "pytest_asyncio" in sys.modules
    return request.getfixturevalue(f"_snaffle_{what}_{'asyncio' if on_pytest_asyncio else 'any'}")


def _front_door() -> ModuleType:
    import trio

    return import_module("snaffle" if trio.lowlevel.in_trio_task() else "snaffle.aio")


def _async_fixtures(declare: Callable[..., Any], suffix: str) -> ModuleType:
    """Return a pytest plugin with the fixtures that do the work, each declared by `declare`."""

    async def kernel() -> AsyncIterator[object]:
        async with _front_door().open_kernel() as kernel:
            yield kernel

    async def harness(
        snaffle_model: ScriptedModel, tmp_path: Path, tmp_path_factory: pytest.TempPathFactory
    ) -> AsyncIterator[object]:
        async with _front_door().open_harness(
            profile="minimal",
            plugins=[snaffle_model],
            model=snaffle_model.name,
            home=tmp_path_factory.mktemp("snaffle-home"),
            workspace=tmp_path,
        ) as harness:
            yield harness

    plugin = ModuleType(f"snaffle_fixtures_{suffix}")
    for fixture in (kernel, harness):
        setattr(plugin, name := f"_snaffle_{fixture.__name__}_{suffix}", declare(name=name)(fixture))
    return plugin


def pytest_configure(config: pytest.Config) -> None:
    """Declare the async fixtures, also to pytest-asyncio if that is in use."""
    config.pluginmanager.register(_async_fixtures(pytest.fixture, "any"))
    if pytest_asyncio := sys.modules.get("pytest_asyncio"):
        config.pluginmanager.register(_async_fixtures(pytest_asyncio.fixture, "asyncio"))
